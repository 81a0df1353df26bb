"""The gradients of the collectives.

TensorFlow has none for XLA's. Those that it has take their groups from the forward op's inputs,
which inside a loop or a conditional are no longer constants.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.engine.ir import collectives


def _sum(op: tf.Operation, gradient: tf.Tensor) -> list[Any]:
    return [tf.raw_ops.CrossReplicaSum(input=gradient, group_assignment=_groups(op)), None]


def _permute(op: tf.Operation, gradient: tf.Tensor) -> list[Any]:
    back = _constant(op, 1)[:, ::-1]
    return [tf.raw_ops.CollectivePermute(input=gradient, source_target_pairs=back), None]


def _all_to_all(op: tf.Operation, gradient: tf.Tensor) -> list[Any]:
    back = tf.raw_ops.AllToAll(
        input=gradient,
        group_assignment=_groups(op),
        concat_dimension=op.get_attr("split_dimension"),
        split_dimension=op.get_attr("concat_dimension"),
        split_count=op.get_attr("split_count"),
    )
    return [back, None]


def _all_reduce(op: tf.Operation, gradient: tf.Tensor) -> list[Any]:
    total = tf.raw_ops.CrossReplicaSum(input=gradient, group_assignment=_groups(op))
    return [total * _own_effect(op), None]


def _reduce_scatter(op: tf.Operation, gradient: tf.Tensor) -> list[Any]:
    return [all_gather(gradient, _constant(op, 2), _groups(op)) * _own_effect(op), None, None]


def all_gather(tensor: tf.Tensor, axis: int, groups: Any) -> tf.Tensor:
    """Concatenates `tensor` over each group. A TPU program has no op for it but an all-to-all."""
    size = groups.shape[1]
    return tf.raw_ops.AllToAll(
        input=tf.concat([tensor] * size, axis),
        group_assignment=groups,
        concat_dimension=int(axis),
        split_dimension=int(axis),
        split_count=size,
    )


def _own_effect(op: tf.Operation) -> Any:
    """The derivative of a group's reduction by this replica's term."""
    own, groups, reduction = op.inputs[0], _groups(op), op.get_attr("reduce_op").decode()
    if reduction in ("Add", "Mean"):
        return 1 if reduction == "Add" else 1 / groups.shape[1]

    def reduce(terms: tf.Tensor, how: str) -> tf.Tensor:
        return tf_internals.xla_ops.xla_all_reduce(terms, groups, how, "CrossReplica")

    if reduction == "Mul":  # The product of the others, with no division by zero.
        is_zero = tf.cast(tf.equal(own, 0), own.dtype)
        others_are_nonzero = tf.cast(tf.equal(reduce(is_zero, "Add"), is_zero), own.dtype)
        return reduce(own + is_zero, "Mul") / (own + is_zero) * others_are_nonzero
    is_chosen = tf.cast(tf.equal(own, reduce(own, reduction)), own.dtype)
    return is_chosen / reduce(is_chosen, "Add")  # Ties share it, as in `reduce_max`.


def _groups(op: tf.Operation) -> Any:
    groups = _constant(op, 1)
    if 0 in groups.shape:  # To XLA, no groups means one of all.
        return np.arange(tf_internals.current_shard_count() or 1, dtype=np.int32)[None]
    return groups


def _constant(op: tf.Operation, index: int) -> Any:
    """An input's value as an array, where that is known."""
    tensor = op.inputs[index]
    while tensor.op.type in ("Enter", "Switch"):  # It comes from outside a TF1 loop or branch.
        tensor = tensor.op.inputs[0]
    value = tf.get_static_value(tensor)
    return op.inputs[index] if value is None else value


GRADIENTS = {
    collectives.SUM: _sum,
    collectives.PERMUTE: _permute,
    collectives.ALL_TO_ALL: _all_to_all,
    collectives.ALL_REDUCE: _all_reduce,
    collectives.REDUCE_SCATTER: _reduce_scatter,
}
