"""Every collective operation, built from the only one that the engine has: a dense all-reduce."""

import dataclasses
from typing import Any

import tensorflow as tf

from tpu_trainer.common.errors import UnsupportedError

_SUMMABLE = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32)
# An int64 is all-reduced as four 16-bit parts, so that no int32 sum overflows.
_LIMB_SHIFTS = (0, 16, 32, 48)


@dataclasses.dataclass
class Collectives:
    replicas: int
    replica_id: tf.Tensor
    is_tpu: bool
    # Every one that has been added to the graph.
    all_reduces: list[tf.Tensor] = dataclasses.field(default_factory=list)

    def sum(self, value: Any) -> Any:
        if isinstance(value, tf.IndexedSlices) and not self.is_tpu:
            return self._sum_slices(value)
        tensor = tf.convert_to_tensor(value)
        dtype = tensor.dtype
        if dtype in _SUMMABLE:
            everyone = [list(range(self.replicas))]
            self.all_reduces.append(
                tf.raw_ops.CrossReplicaSum(input=tensor, group_assignment=everyone)
            )
            return self.all_reduces[-1]
        if dtype.is_complex:
            return tf.complex(self.sum(tf.math.real(tensor)), self.sum(tf.math.imag(tensor)))
        if not (dtype.is_integer or dtype.is_bool):
            raise UnsupportedError(
                f"Replicas can exchange only numbers; received {tensor.name}, of type "
                f"{dtype.name}. Turn it into numbers first."
            )
        shifts = tf.constant(_LIMB_SHIFTS, tf.int64)
        limbs = tf.bitwise.right_shift(tf.cast(tensor, tf.int64)[..., None], shifts)
        totals = self.sum(tf.cast(tf.bitwise.bitwise_and(limbs, 0xFFFF), tf.int32))
        whole = tf.reduce_sum(tf.bitwise.left_shift(tf.cast(totals, tf.int64), shifts), -1)
        return tf.cast(whole, dtype)

    def mean(self, value: Any) -> Any:
        total = self.sum(value)
        if isinstance(total, tf.IndexedSlices):
            return tf.IndexedSlices(total.values / self.replicas, total.indices, total.dense_shape)
        return total / self.replicas

    def of_replica(self, replica: int, value: Any) -> Any:
        """Broadcasts one replica's value to all of them."""
        is_it = tf.equal(self.replica_id, replica)
        if isinstance(value, tf.IndexedSlices):
            count = tf.shape(value.indices)[0] * tf.cast(is_it, tf.int32)
            kept = tf.IndexedSlices(value.values[:count], value.indices[:count], value.dense_shape)
            return self.sum(kept)
        tensor = tf.convert_to_tensor(value)
        return self.sum(tf.where(is_it, tensor, tf.zeros_like(tensor)))

    def gather(self, value: Any, axis: int) -> tf.Tensor:
        """Concatenates the replicas' values, whose sizes along `axis` may differ."""
        tensor = tf.convert_to_tensor(value)
        shape = tensor.shape.as_list()
        if shape[axis] is not None:  # Its shape stays static, as a TPU needs.
            return tf.concat([self.of_replica(each, tensor) for each in range(self.replicas)], axis)
        size = tf.shape(tensor)[axis]
        sizes = self.sum(tf.one_hot(self.replica_id, self.replicas, size, 0))
        paddings = [[0, 0]] * len(shape)
        paddings[axis] = [
            tf.reduce_sum(sizes[: self.replica_id]),
            tf.reduce_sum(sizes[self.replica_id + 1 :]),
        ]
        return tf.ensure_shape(self.sum(tf.pad(tensor, paddings)), shape)

    def _sum_slices(self, slices: tf.IndexedSlices) -> tf.IndexedSlices:
        """Keeps a sparse gradient sparse, since optimizers update only the rows that it names."""
        indices = self.gather(_of_any_length(slices.indices), 0)
        values = self.gather(_of_any_length(slices.values), 0)
        return tf.IndexedSlices(values, indices, slices.dense_shape)


def _of_any_length(tensor: tf.Tensor) -> tf.Tensor:
    """Hides the static length, so that `gather` takes one all-reduce and not one per replica."""
    if tensor.shape.rank is None:
        raise UnsupportedError(
            f"Replicas can exchange a sparse gradient only if its rank is known; received "
            f"{tensor.name}. Call set_shape on the indices that are looked up."
        )
    return tf.compat.v1.placeholder_with_default(tensor, [None, *tensor.shape.as_list()[1:]])
