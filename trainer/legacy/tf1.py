"""What `import tensorflow` gives a module that was written for TensorFlow 1."""

import functools
import importlib
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.legacy import typos
from tpu_trainer.legacy.modules import LegacyModule, MissingName
from tpu_trainer.legacy.names.table import Namespace

VERSION = "1.15.5"
_SHARED_PACKAGES = ("compat", "contrib", "core", "python", "tools")


class _TensorFlow1(types.ModuleType):
    __version__ = VERSION
    __file__ = tf.__file__

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_")]
        if name in _SHARED_PACKAGES:
            return importlib.import_module(f"tensorflow.{name}")
        if hasattr(tf.compat.v1, name):
            return getattr(tf.compat.v1, name)
        if hasattr(tf.compat.v2, name):
            raise MissingName(
                f"tf.{name} is not in TensorFlow 1, for which this module seems to be written. "
                f"Use tf.compat.v2.{name}, or `tpu-trainer run --tensorflow=2`."
            )
        typo = typos.explain(f"tf.{name}", dir(self))
        raise MissingName(typo or f"Neither TensorFlow 1 nor 2 has tf.{name}.")

    def __dir__(self) -> list[str]:
        return sorted({*dir(tf.compat.v1), "contrib"})


tensorflow_1: Any = _TensorFlow1("tensorflow")
tensorflow_1.VERSION = VERSION
tensorflow_1.version = LegacyModule("tensorflow.version", Namespace(sources=(tf.version,)))
tensorflow_1.version.VERSION = VERSION


def import_as_tf1(
    name: str, fromlist: Sequence[str] | None, real_import: Callable[..., types.ModuleType]
) -> types.ModuleType:
    """Replaces `__import__` for `tensorflow` and its submodules, in a TF1 module."""
    _, *path = name.split(".")
    if path and path[0] in _SHARED_PACKAGES:
        module = real_import(name, fromlist=fromlist)
    else:
        try:
            module = functools.reduce(getattr, path, tensorflow_1)
        except AttributeError:
            module = real_import(name, fromlist=fromlist)
    return module if fromlist else tensorflow_1


def give_dimensions_to(is_tf1: Callable[[Mapping[str, Any]], bool]) -> None:
    """Makes `shape[i]` a `Dimension` in modules for TensorFlow 1. Others still get an integer."""
    index, iterate = tf.TensorShape.__getitem__, tf.TensorShape.__iter__

    def wants_dimensions() -> bool:
        frame = sys._getframe(2)  # noqa: SLF001
        # AutoGraph runs the loops and builtins of a function that it has converted.
        while frame.f_back and ".autograph." in frame.f_globals.get("__name__", ""):
            frame = frame.f_back
        return is_tf1(frame.f_globals)

    def get_item(shape: tf.TensorShape, key: Any) -> Any:
        item = index(shape, key)
        is_size = item is None or isinstance(item, int)
        return tf.compat.v1.Dimension(item) if is_size and wants_dimensions() else item

    def get_iterator(shape: tf.TensorShape) -> Any:
        sizes = iterate(shape)
        return iter(shape.dims) if wants_dimensions() else sizes

    tf.TensorShape.__getitem__, tf.TensorShape.__iter__ = get_item, get_iterator
