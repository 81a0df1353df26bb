"""Makes `==` compare tensors' elements for Keras 3, as it would in a `tf.function`.

In a TF1 graph `==` asks whether two tensors are the same object, and programs rely on that. But
Keras 3 would silently get False: its optimizers would never apply their accumulated gradients.
"""

import functools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import tensorflow as tf

# Keras 3 calls these, which look tensors up in lists and dictionaries.
_COMPARE_OBJECTS = frozenset({"tensorflow", "tf_keras", "tpu_trainer", *sys.stdlib_module_names})


@functools.cache
def install() -> None:
    """It lasts for the process, since another thread may be tracing."""
    for kind in (tf.Tensor, tf.Variable):
        kind.__eq__ = _for_keras(kind.__eq__, tf.equal)
        kind.__ne__ = _for_keras(kind.__ne__, tf.not_equal)


def _for_keras(usual: Callable[[Any, Any], Any], elementwise: Callable[..., Any]) -> Any:
    def compare(tensor: Any, other: Any) -> Any:
        answer = usual(tensor, other)
        is_by_identity = isinstance(answer, bool) and other is not None
        if is_by_identity and _is_keras_code(sys._getframe(1)):  # noqa: SLF001 (it is documented)
            return elementwise(tensor, other)
        return answer

    return compare


def _is_keras_code(frame: FrameType) -> bool:
    """Keras 3's own, or a program's layer, loss or the like that it has called."""
    return _package_of(frame) not in _COMPARE_OBJECTS and any(
        _package_of(each) == "keras" for each, _ in traceback.walk_stack(frame)
    )


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
