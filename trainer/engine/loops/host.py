"""Adds the host's parts of a step to the `tf.function` being traced."""

import time
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.devices import Placement
from tpu_trainer.engine.loops.exchange import Values
from tpu_trainer.engine.loops.interface import Counts, Limits
from tpu_trainer.engine.loops.lockstep import restore_shapes
from tpu_trainer.engine.plan import Plan
from tpu_trainer.engine.workspace import ReplicatedVariable


def signature(plan: Plan) -> list[tf.TensorSpec]:
    return [spec for _, spec in plan.externals]


def bind(plan: Plan, externals: Sequence[tf.Tensor]) -> Values:
    return dict(zip((ref for ref, _ in plan.externals), externals, strict=True))


class NextBatch:
    """Requests a batch from every iterator. Run a step on them only if `are_there` is true.

    A plain `get_next` that fails would still let the ops that need no batch run, the global
    step's increment among them.
    """

    def __init__(self, placement: Placement, plan: Plan, values: Values, after: tf.Tensor) -> None:
        self._placement, self._plan = placement, plan
        self._optionals, present = [], []
        waiting = _note_waiting(plan, 1, after)
        for source in plan.sources:
            with tf.device(source.host), tf.control_dependencies([waiting]):
                optional = tf.raw_ops.IteratorGetNextAsOptional(
                    iterator=values[source.iterator], **source.structure
                )
                self._optionals.append(optional)
                present.append(tf.raw_ops.OptionalHasValue(optional=optional))
        answered = _note_waiting(plan, 0, *present)
        with tf.device(placement.host), tf.control_dependencies([answered]):
            self.are_there = tf.reduce_all(present)

    def unpack(self, values: Values) -> None:
        for source, optional in zip(self._plan.sources, self._optionals, strict=True):
            with tf.device(source.host):
                batch = tf.raw_ops.OptionalGetValue(optional=optional, **source.structure)
            values.update(zip((ref for ref, _ in source.outputs), batch, strict=True))


def prepare_batches(placement: Placement, plan: Plan, values: Values) -> list[tf.Operation]:
    """Adds the per-replica batches to `values`. Returns the ops that the replicas must follow."""
    if plan.input is None:
        return []
    values |= _primary_handles(plan)
    # With a device set, every host's batches would be routed through that device.
    with tf.device(placement.host if len(placement.hosts) == 1 else None):
        call = plan.input.add_call(values)
    restore_shapes(values, plan.input.outputs, dict(plan.shapes))
    return [call]


def finish_step(
    placement: Placement, plan: Plan, values: Values, replicas: Sequence[Values]
) -> list[tf.Operation]:
    """Runs `host_call` and the metrics on what the replicas sent, and adds the results to `values`.

    Returns the ops after which the step is over.
    """
    # A TPU's replicas write through packed handles, which TensorFlow does not relate to ours. So
    # only these edges keep a read of a variable from coming before the step.
    ends = [tensor.op for each in replicas for tensor in each.values()]
    if plan.host is None:
        return ends
    values |= _primary_handles(plan)
    with tf.device(placement.host):
        own = [tf.concat([each[ref] for each in replicas], 0) for _, ref in plan.gathered]
        joined = placement.workers.all_gather(own)
        values.update(zip((ref for ref, _ in plan.gathered), joined, strict=True))
        # Keep this alone in the block: TensorFlow drops control dependencies for an op if one of
        # its inputs was created in the same block.
        with tf.control_dependencies(ends):
            return [*ends, plan.host.add_call(values)]


def may_go_on(
    plan: Plan, limits: Limits, iterations: tf.Tensor, secs: tf.Tensor, stopped: tf.Tensor
) -> tf.Tensor:
    """Whether every limit except the global step allows another iteration."""
    in_time = tf.cast(secs * 1000, tf.int64) <= limits.milliseconds
    is_wanted = tf.equal(read(plan.interrupted), 0)
    return (iterations < limits.iterations) & in_time & is_wanted & ~stopped


def stack_counts(counts: Counts) -> tf.Tensor:
    return tf.stack([tf.cast(each, tf.int64) for each in counts])


def now(placement: Placement, plan: Plan, *after: Any) -> tf.Tensor:
    """A timestamp in seconds, taken once `after` have run."""
    with tf.device(placement.host), tf.control_dependencies(after):
        if not plan.is_deterministic:
            return tf.timestamp()
        # Op determinism forbids `tf.timestamp`. A remote host cannot call Python either, so there
        # loops have no deadline.
        if placement.is_remote:
            return tf.zeros([], tf.float64)
        return tf.ensure_shape(tf.numpy_function(time.time, [], tf.float64), [])


def read(counter: ReplicatedVariable) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=counter.primary.handle, dtype=tf.int64)


def blank(dtype: tf.DType) -> tf.Tensor:
    """A dummy value for a loop variable that has not been computed yet."""
    return tf.raw_ops.OptionalNone() if dtype == tf.variant else tf.zeros([], dtype)


def _primary_handles(plan: Plan) -> Values:
    return {ref: variable.primary.handle for ref, variable in plan.variables}


def _note_waiting(plan: Plan, is_waiting: int, *after: tf.Tensor) -> tf.Operation:
    with tf.control_dependencies(after):
        return plan.awaits_input.primary.assign(is_waiting, read_value=False)
