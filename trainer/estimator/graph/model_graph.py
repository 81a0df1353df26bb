"""Traces a model for one mode, and divides its work between the replicas and the host."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import TpuRuleError, UsageError
from tpu_trainer.devices import joined
from tpu_trainer.engine import Step, Trace
from tpu_trainer.estimator import specs
from tpu_trainer.estimator.graph.context import TPUContext
from tpu_trainer.estimator.graph.distribute import TracingStrategy, as_a_tpu_replica
from tpu_trainer.estimator.graph.distribute.collectives import Collectives
from tpu_trainer.estimator.graph.model_fn import Model
from tpu_trainer.estimator.graph.partitioning import partitioned_inputs
from tpu_trainer.estimator.graph.replica_inputs import build_feed
from tpu_trainer.estimator.graph.replication import InputMode, Replication
from tpu_trainer.estimator.modes import ModeKeys


class ModelGraph:
    """A traced `input_fn` and `model_fn`. Make it, and add to it, within `trace.building()`."""

    def __init__(
        self,
        trace: Trace,
        model: Model,
        input_fn: Callable[..., Any],
        replication: Replication,
        mode: str,
    ) -> None:
        self.trace = trace
        self.model = model
        self.replication = replication
        self.mode = mode
        self.global_step = v1.train.create_global_step()
        tf_internals.create_global_step_read(trace.graph)
        with trace.on_host():
            workers, context = replication.placement.workers, None
            if workers.count > 1:
                context = tf.distribute.InputContext(
                    workers.count, workers.index, replication.replicas
                )
            call = functools.partial(model.call_input_fn, input_fn, mode, context)
            self.feed = build_feed(call, replication, mode)
        self.step = Step(self.global_step, replica_inputs=self.feed.replica_inputs)
        if dims := replication.partition_dims:
            self.step.partitioned_inputs = partitioned_inputs(
                self.feed.features, self.feed.labels, dims, replication.placement.cores_per_replica
            )
        if replication.input_mode is InputMode.BROADCAST and workers.count > 1:
            self._take_the_chiefs_batch()
        self.strategy: TracingStrategy | None = None
        if not replication.use_tpu and replication.input_mode is not InputMode.WHOLE:
            self.strategy = TracingStrategy(replication.placement, self._add_replica_id())
        first_model_op = len(trace.graph.get_operations())
        spec = self._call_model_fn()
        model_ops = trace.graph.get_operations()[first_model_op:]
        if replication.placement.is_tpu:  # A TPU's loop cannot take a variable from the host.
            trace.move_to_replicas(model_ops)
        if replication.use_tpu:
            trace.per_replica.add_from(model_ops, replication.placement)
        self.keras_updates = trace.take_keras_updates()
        self.run_on_replicas(self.keras_updates)
        self.spec = self._add_host_calls(spec)

    def run_on_replicas(self, fetches: Iterable[Any]) -> None:
        self.step.replica_ops += self._ops(fetches)

    def run_on_host(self, fetches: Iterable[Any]) -> None:
        """Runs after the replicas, in every step. `fetches` may use what `send_to_host` gave."""
        ops = self.step.replica_ops if self.step.is_unreplicated else self.step.host_ops
        ops += self._ops(fetches)

    def send_to_host(self, value: Any) -> Any:
        """Returns `value` concatenated over the replicas, without any padding of the last step.

        If every replica has the same batch, it is replica 0's value alone.
        """
        if self.step.is_unreplicated:
            return value
        tensor = tf.convert_to_tensor(value)
        if tensor.dtype == tf.string and self.replication.placement.is_tpu:
            raise TpuRuleError(
                f"A TPU holds no text, so none can go from it to the host; {tensor.name} is a "
                "string. Pass a number in its place, such as the row's index."
            )
        if self.replication.input_mode is InputMode.BROADCAST:
            return self._concatenated(tensor[None])[0]
        if not tensor.shape.rank:
            raise UsageError(
                "A tensor for host_call, eval_metrics or predictions is concatenated across "
                f"replicas, so it needs a first dimension; {tensor.name} has shape {tensor.shape}. "
                "Use tf.reshape(tensor, [1])."
            )
        if self.feed.real_rows_by_replica is not None:
            return self._real_rows(tensor, self.feed.real_rows_by_replica)
        whole = self._concatenated(tensor)
        if self.feed.real_replicas is None:
            return whole
        return whole[: tf.shape(whole)[0] // self.replication.replicas * self.feed.real_replicas]

    def combined_loss(self) -> tf.Tensor:
        """The loss of all the replicas, which is also what a hook that fetches it gets."""
        if self.step.is_unreplicated:
            return self.spec.loss
        own = tf.reshape(self.spec.loss, [1])
        if self.feed.real_rows_by_replica is not None:
            rows = tf.cast(self.feed.real_rows_by_replica, tf.float32)
            losses = tf.cast(self._concatenated(own), tf.float32)
            loss = tf.reduce_sum(losses * rows) / tf.reduce_sum(rows)
        elif self.strategy and self.strategy.loss_is_a_sum:
            loss = tf.reduce_sum(self.send_to_host(own))
        else:
            loss = tf.reduce_mean(self.send_to_host(own))
        self.step.aliases.append((self.spec.loss, loss))
        return loss

    def _real_rows(self, tensor: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
        rows = self.replication.model_params["batch_size"]
        first, *others = tensor.shape.as_list()
        if first == rows > 1 and others[:1] == [rows]:
            raise TpuRuleError(
                f"With batches of any size, it must be clear which dimension of {tensor.name}, of "
                f"shape {tensor.shape}, is the batch. Use another --eval_batch_size."
            )
        if first != rows:
            raise TpuRuleError(
                "With batches of any size, a tensor for eval_metrics must have a row for each of "
                f"a replica's {rows} examples; {tensor.name} has shape {tensor.shape}. Reduce it "
                "in the metric function."
            )
        is_real = tf.reshape(tf.sequence_mask(counts, rows), [-1])
        return tf.boolean_mask(self._concatenated(tensor), is_real)

    def _concatenated(self, tensor: tf.Tensor) -> tf.Tensor:
        rows, *rest = tensor.shape.as_list()
        shape = [rows and rows * self.replication.replicas, *rest]
        whole = v1.placeholder(tensor.dtype, shape, name="from_replicas")
        self.step.host_inputs.append((whole, tensor))
        return whole

    def _add_replica_id(self) -> tf.Tensor:
        placement = self.replication.placement
        first = placement.first_replica
        numbers = [tf.constant(first + each) for each in range(placement.local_replicas)]
        placeholder = v1.placeholder(tf.int32, [], name="replica_id")
        self.step.replica_inputs.append((placeholder, numbers))
        return placeholder

    def _take_the_chiefs_batch(self) -> None:
        """Each worker runs the input itself, and a shuffle would give each another batch."""
        collectives = Collectives(self.replication.replicas, self._add_replica_id(), is_tpu=False)
        self.feed.features, self.feed.labels = tf.nest.map_structure(
            lambda t: t if t is None or t.dtype == tf.string else collectives.of_replica(0, t),
            (self.feed.features, self.feed.labels),
        )

    def _call_model_fn(self) -> specs.EstimatorSpec | specs.TPUEstimatorSpec:
        replication, params = self.replication, dict(self.replication.model_params)
        labels = None if self.mode == ModeKeys.PREDICT else self.feed.labels
        with contextlib.ExitStack() as around:
            if replication.use_tpu:
                params["context"] = TPUContext(replication)
                around.enter_context(tf_internals.shard_count(replication.replicas))
            if replication.use_tpu and replication.replicas > 1:
                add = functools.partial(self.trace.per_replica.add, replicas=replication.replicas)
                around.enter_context(tf_internals.replicate_context(self.trace.graph, add))
            if self.strategy:
                around.enter_context(self.strategy.in_a_replica())
            elif replication.replicas > 1:
                around.enter_context(as_a_tpu_replica(replication.replicas))
            if replication.placement.is_tpu:
                around.enter_context(tf_internals.tracing_for_xla(self.trace.graph))
            return self.model.call_model_fn(self.feed.features, labels, self.mode, params)

    def _add_host_calls(
        self, spec: specs.EstimatorSpec | specs.TPUEstimatorSpec
    ) -> specs.EstimatorSpec:
        if isinstance(spec, specs.EstimatorSpec):
            if (
                self.mode == ModeKeys.EVAL
                and spec.eval_metric_ops
                and not self.step.is_unreplicated
            ):
                raise TpuRuleError(
                    "With use_tpu=True metrics are computed on the host; received an EstimatorSpec "
                    "with eval_metric_ops. Return a TPUEstimatorSpec with eval_metrics."
                )
            return spec
        metrics = None
        with self.trace.on_host():
            if spec.eval_metrics and self.mode == ModeKeys.EVAL:
                metrics = specs.call_on_host(self._received(spec.eval_metrics))
            if spec.host_call:
                received = self._received(spec.host_call)
                if joined().is_chief:
                    self.run_on_host([self._call_host_call(received)])
        self.run_on_host(self.trace.take_keras_updates())
        return specs.without_host_calls(spec, metrics)

    def _call_host_call(self, call: specs.HostCall) -> Any:
        every = self.replication.host_call_every_n_steps
        if every == 1 or self.mode != ModeKeys.TRAIN:
            return specs.call_on_host(call)
        is_due = tf.equal((self.global_step - 1) % every, 0)
        return tf.cond(is_due, lambda: tf.group(specs.call_on_host(call) or []), tf.no_op)

    def _received(self, call: specs.HostCall) -> specs.HostCall:
        function, tensors = call
        sent = tf.nest.map_structure(lambda t: None if t is None else self.send_to_host(t), tensors)
        return function, sent

    def _ops(self, fetches: Iterable[Any]) -> list[tf.Operation]:
        elements = [
            tf_internals.as_graph_element(self.trace.graph, fetch)
            for fetch in tf.nest.flatten(list(fetches), expand_composites=True)
            if fetch is not None
        ]
        return [each if isinstance(each, tf.Operation) else each.op for each in elements]
