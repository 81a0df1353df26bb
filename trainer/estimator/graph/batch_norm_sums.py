"""Makes Keras's `BatchNormalization(synchronized=True)` sum over our replicas."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import tensorflow as tf

from tpu_trainer.common import tf_internals

# In Keras 3 and in tf-keras. Their optimizers ask too, and must not sum a second time.
_ASKERS = ("_compute_moments_sync", "_sync_calculate_mean_and_var")


@contextlib.contextmanager
def summing_batch_norm(replicas: int) -> Iterator[None]:
    """While tracing there is no strategy, whose `all_reduce` would leave each replica alone."""
    all_reduce = tf.distribute.ReplicaContext.all_reduce

    def sum_if_batch_norm(self: Any, reduce_op: Any, value: Any, options: Any = None) -> Any:
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        if caller and caller.f_code.co_name.removeprefix("tf__") in _ASKERS:
            return tf_internals.tpu_ops.cross_replica_sum(value, [list(range(replicas))])
        return all_reduce(self, reduce_op, value, options)

    with mock.patch.object(tf.distribute.ReplicaContext, "all_reduce", sum_if_batch_norm):
        yield
