"""The vocabulary of the tables. A target is spelt "module:attribute.path"."""

import dataclasses
from collections.abc import Mapping
from typing import Any

V1 = "tensorflow:compat.v1"
PRIVATE = "tpu_trainer.common.tf_internals:"

_REAL_PACKAGES = frozenset(
    {
        "ray",
        "ray.experimental",
        "ray.util",
        "tensorflow",
        "tensorflow.compat",
        "tensorflow.compat.v1",
        "tensorflow.compat.v2",
        "tensorflow.python",
        "tensorflow.python.keras",
        "tensorflow.python.tpu",
    }
)


@dataclasses.dataclass(frozen=True)
class Refusal:
    remedy: str


Names = dict[str, str | Refusal]


@dataclasses.dataclass(frozen=True)
class Namespace:
    names: Mapping[str, str | Refusal] = dataclasses.field(default_factory=dict)
    sources: tuple[Any, ...] = ()  # Modules, or their names, that have the remaining names.
    remedy: str = "Look for its successor in tf.compat.v1, or copy it into your program."


def taken(source: str, names: str) -> Names:
    """Each of the space-separated `names` means the thing of that name in `source`."""
    prefix = source if source.endswith(":") else source + ("." if ":" in source else ":")
    return {name: prefix + name for name in names.split()}


def refused(names: str, remedy: str) -> Names:
    return dict.fromkeys(names.split(), Refusal(remedy))


def with_parents(namespaces: Mapping[str, Namespace]) -> dict[str, Namespace]:
    """Adds the empty packages that lead to each module."""
    parents = {
        name[:index]: Namespace()
        for name in namespaces
        for index, character in enumerate(name)
        if character == "." and name[:index] not in _REAL_PACKAGES
    }
    return parents | dict(namespaces)
