"""Runs a plan's step on every replica: under `TPUStrategy`, or elsewhere stage by stage."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.devices import Placement
from tpu_trainer.engine.ir.program import Ref
from tpu_trainer.engine.loops.exchange import Values, gather_from_workers
from tpu_trainer.engine.loops.lockstep import Lockstep, restore_shapes
from tpu_trainer.engine.passes import stateless_rng
from tpu_trainer.engine.passes.replica_id import REPLICA_ID
from tpu_trainer.engine.plan import Plan

# An int64[2]: the global step, and the number of earlier runs at that step.
CLOCK = Ref("<clock>")


def run_replicas(
    placement: Placement,
    plan: Plan,
    externals: Mapping[Ref, tf.Tensor],
    inputs: Sequence[Values],
    wanted: Sequence[Ref],
) -> list[Values]:
    """Adds one step to the `tf.function` being traced. Returns `wanted` from each replica.

    `inputs` has each replica's batch and `CLOCK`. If that is wanted, it is as of after the step.
    """
    shared = {ref: externals[ref] for ref, _ in plan.externals}
    run = _on_a_tpu if placement.is_tpu else _in_stages
    return run(placement, plan, [shared | own for own in inputs], wanted)


def tick(clock: Sequence[tf.Tensor], global_step: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The clock after a run that ended at `global_step`."""
    before, repeats = clock
    return global_step, (repeats + 1) * tf.cast(tf.equal(before, global_step), tf.int64)


def _on_a_tpu(
    placement: Placement, plan: Plan, replicas: Sequence[Values], wanted: Sequence[Ref]
) -> list[Values]:
    strategy, function = placement.strategy, plan.model.stages[0].each
    assert function is not None
    names = [CLOCK, *(ref for ref, _ in plan.scattered)]

    shapes = {ref: replicas[0][ref].shape for ref, _ in plan.partitioned}
    for replica, values in enumerate(replicas):
        with tf.device(placement.host_of(replica)):
            values |= {ref: _padded(values[ref], dims) for ref, dims in plan.partitioned}

    def inputs_of(context: tf.distribute.experimental.ValueContext) -> list[tf.Tensor]:
        return [replicas[context.replica_id_in_sync_group][name] for name in names]

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def on_replica(given: list[tf.Tensor]) -> list[tf.Tensor]:
        values = replicas[0] | dict(zip(names, given, strict=True))
        for ref, dims in plan.partitioned:
            tiled = tf_internals.split_over_cores(values[ref], dims)
            values[ref] = tf.slice(tiled, [0] * len(dims), shapes[ref])
        values |= {ref: v.handle_on_a_tpu for ref, v in plan.variables if ref in function.inputs}
        number = tf.distribute.get_replica_context().replica_id_in_sync_group
        _add_identity(placement, plan, values, number)
        with tf.control_dependencies([values[CLOCK]]):
            call = function.add_call(values)
        restore_shapes(values, function.outputs, dict(plan.shapes))
        if CLOCK in wanted:
            _advance_clock(values, plan.global_step.handle_on_a_tpu, after=[call])
        return [values[ref] for ref in wanted]

    distributed = strategy.experimental_distribute_values_from_function(inputs_of)
    results = strategy.run(on_replica, (distributed,))
    by_replica = strategy.experimental_local_results(results)
    # The strategy returns just one replica's results if they are all the same tensors.
    by_replica *= len(replicas) // len(by_replica)
    return [dict(zip(wanted, own, strict=True)) for own in by_replica]


def _padded(tensor: tf.Tensor, parts: Sequence[int]) -> tf.Tensor:
    """TensorFlow cuts an input only into equal tiles, and only if an op states its shape."""
    tensor = tf.ensure_shape(tensor, tensor.shape)
    padding = [(0, -size % count) for size, count in zip(tensor.shape, parts, strict=True)]
    return tf.pad(tensor, padding) if any(after for _, after in padding) else tensor


def _in_stages(
    placement: Placement, plan: Plan, replicas: Sequence[Values], wanted: Sequence[Ref]
) -> list[Values]:
    used = set(plan.model.arguments)
    for replica, values in enumerate(replicas):
        with tf.device(placement.device_of(replica)):
            values |= {ref: plan.handle(v, replica) for ref, v in plan.variables if ref in used}
            _add_identity(placement, plan, values, placement.first_replica + replica)
    lockstep = Lockstep(placement, [], dict(plan.shapes))
    for device, ends in enumerate(lockstep.ends):
        ends.append(replicas[device * placement.replicas_per_device][CLOCK])
    lockstep.run(plan.model, replicas)
    _update_mirrors(placement, plan, after=lockstep.all_ends)
    for replica, values in enumerate(replicas if CLOCK in wanted else ()):
        with tf.device(placement.device_of(replica)):
            ends = lockstep.ends[replica // placement.replicas_per_device]
            _advance_clock(values, plan.handle(plan.global_step, replica), ends)
    return [{ref: values[ref] for ref in wanted} for values in replicas]


def _add_identity(placement: Placement, plan: Plan, values: Values, number: Any) -> None:
    """Adds the arguments that say which replica this is, if the step takes them."""
    if REPLICA_ID in plan.model.arguments:
        values[REPLICA_ID] = tf.cast(number, tf.int32)
    if stateless_rng.POSITION in plan.model.arguments:
        global_step, repeats = tf.unstack(values[CLOCK], 2)
        values[stateless_rng.POSITION] = stateless_rng.position(
            global_step, repeats, number, placement.replicas
        )


def _advance_clock(values: Values, global_step_handle: tf.Tensor, after: Sequence[Any]) -> None:
    with tf.control_dependencies(after):
        global_step = tf.raw_ops.ReadVariableOp(resource=global_step_handle, dtype=tf.int64)
    values[CLOCK] = tf.stack(tick(tf.unstack(values[CLOCK], 2), global_step))


def _update_mirrors(placement: Placement, plan: Plan, after: Sequence[Any]) -> None:
    """Sends the per-replica variables to the other workers.

    It is done at every step because the chief saves alone, whenever it likes.
    """
    own = []
    for variable, _ in plan.mirrors:
        handles = [plan.handle(variable, n) for n in range(placement.local_replicas)]
        dtype = variable.spec.dtype
        with tf.control_dependencies(after):
            own.append([tf.raw_ops.ReadVariableOp(resource=h, dtype=dtype) for h in handles])
    gathered = gather_from_workers(placement, own, after)
    for (_, mirrors), values in zip(plan.mirrors, gathered, strict=True):
        for replica, mirror in mirrors:
            mirror.primary.assign(values[replica], read_value=False)
