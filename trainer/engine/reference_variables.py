"""Emulates TF1's reference variables with resource variables, which a function can take."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tpu_trainer.common import tf_internals

_optimizers = tf_internals.optimizer_module


class ReferenceVariable(tf_internals.ResourceVariable):
    def _ref(self) -> tf.Tensor:
        """Programs that copy a variable from device to device start from this."""
        return self.read_value()

    def _lazy_read(self, op: tf.Operation) -> tf.Variable:
        return _as_updated(super()._lazy_read(op))


class _Updated(tf_internals.UnreadVariable):
    """The result of an update. A scatter or gather on it uses its handle, and must run after it."""

    @property
    def handle(self) -> tf.Tensor:
        with tf.control_dependencies([self.op]):
            return tf.identity(super().handle)

    def _lazy_read(self, op: tf.Operation) -> tf.Variable:
        return _as_updated(super()._lazy_read(op))


def _as_updated(result: tf.Variable) -> tf.Variable:
    result.__class__ = _Updated
    return result


def stand_in(variable: tf.Variable) -> None:
    """Gives `variable` reference semantics, except under a strategy, which never had them."""
    if type(variable) is tf_internals.ResourceVariable and not tf.distribute.has_strategy():
        variable.__class__ = ReferenceVariable


@contextlib.contextmanager
def reaching_their_optimizers() -> Iterator[None]:
    """Lets a TF1 optimizer's `_apply_dense` and `_apply_sparse` get them, if it has only those."""
    usual = _optimizers._get_processor

    def processor_for(variable: tf.Variable) -> Any:
        return _Processor(variable) if isinstance(variable, ReferenceVariable) else usual(variable)

    _optimizers._get_processor = processor_for
    try:
        yield
    finally:
        _optimizers._get_processor = usual


class _Processor(_optimizers._DenseResourceVariableProcessor):  # type: ignore[name-defined]
    def update_op(self, optimizer: Any, gradient: Any) -> Any:
        kind = "_apply_sparse" if isinstance(gradient, tf.IndexedSlices) else "_apply_dense"
        if _overrides_only_for_references(optimizer, kind):
            return _optimizers._RefVariableProcessor(self._v).update_op(optimizer, gradient)
        return super().update_op(optimizer, gradient)


def _overrides_only_for_references(optimizer: Any, method: str) -> bool:
    """Whether it overrides `method` but not `_resource{method}`, which would silently win."""
    names = (method, f"{method}_duplicate_indices")
    for each in type(optimizer).mro():
        if any(f"_resource{name}" in vars(each) for name in names):
            break
        if any(name in vars(each) for name in names):
            return True
    return False
