"""Aliases that Python and NumPy have dropped since 2019. Each still means what it meant."""

import collections
import collections.abc
import sys
import time
from typing import Any

_ABSTRACT_COLLECTIONS = """Callable Container Hashable Iterable Iterator Mapping MutableMapping
    MutableSequence MutableSet Sequence Set Sized"""
_NUMPY_BUILTINS = {"complex": complex, "float": float, "int": int, "object": object, "str": str}
_NUMPY_RENAMED = {
    "Inf": "inf", "Infinity": "inf", "NAN": "nan", "NaN": "nan", "alltrue": "all",
    "float_": "float64", "product": "prod", "round_": "round", "sometrue": "any",
    "string_": "bytes_", "unicode_": "str_",
}  # fmt: skip


def restore_standard_library() -> None:
    names = _ABSTRACT_COLLECTIONS.split()
    _add(collections, {name: getattr(collections.abc, name) for name in names})
    _add(time, {"clock": time.process_time})


def restore_numpy() -> None:
    numpy = sys.modules["numpy"]
    renamed = {old: getattr(numpy, new) for old, new in _NUMPY_RENAMED.items()}
    _add(numpy, _NUMPY_BUILTINS | renamed | {"asscalar": lambda array: array.item()})


def _add(module: Any, names: dict[str, Any]) -> None:
    for name, value in names.items():
        vars(module).setdefault(name, value)
