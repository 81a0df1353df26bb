"""The strategy under which a program for `train_distribute` or `TF_CONFIG` is traced.

One tensor stands for every replica's own value. So a merge call simply runs, and a reduction leaves
an all-reduce in the graph for the engine to carry out.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import keras
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.devices import Placement
from tpu_trainer.engine import keras_callers
from tpu_trainer.estimator.graph.distribute.collectives import Collectives
from tpu_trainer.estimator.graph.distribute.variables import (
    SyncOnRead,
    honour_aggregation,
    summing_initial_values,
)


class TracingStrategy(v1.distribute.Strategy):
    def __init__(self, placement: Placement, replica_id: tf.Tensor) -> None:
        self.collectives = Collectives(placement.replicas, replica_id, placement.is_tpu)
        self.loss_is_a_sum = True  # Whether the replicas' losses add up to the step's.
        self._reduced: list[Any] = []  # Results of `reduce`, which are not per-replica values.
        super().__init__(_Extended(self, placement))

    @contextlib.contextmanager
    def in_a_replica(self) -> Iterator[None]:
        """As under Estimator, a TF1 optimizer divides the loss, unless it is a sum."""
        context = tf.distribute.ReplicaContext(self, self.collectives.replica_id)
        with self.scope(), self._scale_loss_for_estimator_enabled(), context:
            yield
            if tf_internals.optimizer_divides_the_loss():
                self.loss_is_a_sum = False

    def synchronize(self, written: Collection[str]) -> tuple[list[Any], list[Any]]:
        """The ops to run before and after a step that writes those variables."""
        before, after = [], []
        for variable in self.extended.synchronized_on_read:
            if variable.op.name in written or variable.aggregation.name == "SUM":
                first, last = variable.around_a_step()
                before.append(first)
                after += last
        return before, after

    def experimental_local_results(self, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, tf.Tensor) or any(value is each for each in self._reduced):
            return tuple(super().experimental_local_results(value))
        replicas = range(self.num_replicas_in_sync)
        return tuple(self.collectives.of_replica(each, value) for each in replicas)

    unwrap = experimental_local_results

    def gather(self, value: Any, axis: int) -> Any:
        return tf.nest.map_structure(lambda each: self.collectives.gather(each, axis), value)

    def reduce(self, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
        is_sum = getattr(reduce_op, "name", reduce_op).upper() == "SUM"
        collectives = self.collectives

        def reduce_one(each: Any) -> Any:
            if axis is None:
                return collectives.sum(each) if is_sum else collectives.mean(each)
            total = collectives.sum(tf.reduce_sum(each, axis))
            count = collectives.sum(tf.shape(each)[axis])
            return total if is_sum else total / tf.cast(count, total.dtype)

        result = tf.nest.map_structure(reduce_one, value)
        self._reduced += tf.nest.flatten(result)
        return result


class _Extended(v1.distribute.StrategyExtended):
    experimental_between_graph = False
    experimental_should_init = should_checkpoint = should_save_summary = True

    def __init__(self, strategy: TracingStrategy, placement: Placement) -> None:
        super().__init__(strategy)
        self._collectives, self._placement = strategy.collectives, placement
        self.synchronized_on_read: list[SyncOnRead] = []
        self.is_updating = False  # An update works on each replica's own copy.

    @property
    def _num_replicas_in_sync(self) -> int:
        # A Keras 3 loss reads this to scale itself, so a TF1 optimizer must not scale it again.
        if any(isinstance(each, keras.losses.Loss) for each in keras_callers()):
            tf_internals.note_that_the_loss_is_a_sum()
        return self._placement.replicas

    @property
    def worker_devices(self) -> tuple[str, ...]:
        return tuple(self._placement.devices)

    parameter_devices = worker_devices

    def _in_multi_worker_mode(self) -> bool:
        return self._placement.workers.count > 1

    def _get_local_replica_id(self, replica_id: tf.Tensor) -> tf.Tensor:
        return replica_id

    # Variables

    def _create_variable(self, create: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        kwargs.pop("colocate_with", None)
        variable = create(**summing_initial_values(kwargs, self._collectives.replicas))
        honour_aggregation(variable, self._collectives)
        if isinstance(variable, SyncOnRead):
            self.synchronized_on_read.append(variable)
        return variable

    def _allow_variable_partition(self) -> bool:
        return True

    def variable_created_in_scope(self, variable: Any) -> bool:
        return True  # Every variable of the graph is on every replica.

    def value_container(self, value: Any) -> Any:
        return value

    def read_var(self, variable: tf.Variable) -> tf.Tensor:
        return tf.identity(variable)

    def non_slot_devices(self, var_list: Any) -> Any:
        return min(var_list, key=lambda variable: variable.name)

    def _update(self, var: Any, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        return self._update_non_slot(var, fn, (var, *args), kwargs, group)

    def _update_non_slot(self, _: Any, fn: Any, args: Any, kwargs: Any, group: bool) -> Any:
        was_updating, self.is_updating = self.is_updating, True
        try:
            result = fn(*args, **kwargs)
        finally:
            self.is_updating = was_updating
        return result if group else tf.nest.map_structure(lambda each: (each,), result)

    def _local_results(self, value: Any) -> tuple[Any, ...]:
        return (value,)

    # Collectives

    def _call_for_each_replica(self, fn: Any, args: Any, kwargs: Any) -> Any:
        with tf.distribute.ReplicaContext(self._container_strategy(), self._collectives.replica_id):
            return fn(*args, **kwargs)

    def _reduce_to(self, reduce_op: Any, value: Any, destinations: Any, options: Any) -> Any:
        if reduce_op == tf.distribute.ReduceOp.SUM:
            return self._collectives.sum(value)
        return self._collectives.mean(value)

    def _gather_to_implementation(self, value: Any, _: Any, axis: int, options: Any) -> tf.Tensor:
        return self._collectives.gather(value, axis)

    def _broadcast_to(self, tensor: Any, destinations: Any) -> Any:
        return tensor
