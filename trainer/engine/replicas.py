"""Runs a plan's stages on every replica, with the strategy's sums between them."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.devices import Placement
from tpu_trainer.devices.workers import Workers
from tpu_trainer.engine.passes import randomness
from tpu_trainer.engine.passes.staging import Sum
from tpu_trainer.engine.planning import Plan
from tpu_trainer.engine.program.model import Ref

Values = dict[Ref, tf.Tensor]


def run_replicas(
    placement: Placement,
    plan: Plan,
    host_values: Mapping[Ref, tf.Tensor],
    clock: tuple[tf.Tensor, tf.Tensor],
    wanted: Sequence[Ref],
) -> list[Values]:
    """Adds one step to the `tf.function` being traced. Returns `wanted` from each replica.

    `clock` is the global step, and the number of earlier runs at that step.
    """
    strategy, slots = placement.strategy, range(placement.replicas_per_device)
    shared = {ref: host_values[ref] for ref, _ in plan.externals}
    used = {ref for stage in plan.stages for ref in stage.function.inputs}
    shapes = dict(plan.shapes)

    def batches_for_device(context: tf.distribute.experimental.ValueContext) -> list[list[Any]]:
        first = context.replica_id_in_sync_group * len(slots)
        return [[host_values[refs[first + slot]] for _, refs in plan.scattered] for slot in slots]

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def on_device(batches: list[list[tf.Tensor]]) -> list[list[tf.Tensor]]:
        context = tf.distribute.get_replica_context()
        first = placement.workers.index * placement.local_replicas
        numbers = [context.replica_id_in_sync_group * len(slots) + first + slot for slot in slots]
        replicas = []
        for slot, batch in enumerate(batches):
            values = shared | dict(zip((ref for ref, _ in plan.scattered), batch, strict=True))
            values |= {ref: v.handle_in_replica(slot) for ref, v in plan.variables if ref in used}
            if randomness.POSITION in used:
                position = randomness.position(*clock, numbers[slot], placement.replicas)
                values[randomness.POSITION] = position
            replicas.append(values)

        previous: list[list[tf.Operation]] = [[] for _ in slots]
        for stage in plan.stages:
            for slot, values in enumerate(replicas):
                with tf.control_dependencies(previous[slot]):
                    previous[slot] = [stage.function.add_call(values)]
                restore_shapes(values, stage.function.outputs, shapes)
            if stage.sums:
                _add_up(placement.workers, stage.sums, replicas, numbers)
        return [[values[ref] for ref in wanted] for values in replicas]

    batches = strategy.experimental_distribute_values_from_function(batches_for_device)
    results = strategy.run(on_device, (batches,))
    by_device = strategy.experimental_local_results(results)
    # The strategy returns just one of the devices' results if they are all the same tensors.
    by_device *= len(placement.devices) // len(by_device)
    return [dict(zip(wanted, values, strict=True)) for device in by_device for values in device]


def restore_shapes(
    values: Values, refs: Sequence[Ref], shapes: Mapping[Ref, tf.TensorSpec]
) -> None:
    """A call's outputs have no static shape, which a TPU and NCCL both want."""
    for ref in refs:
        if ref in shapes:
            values[ref].set_shape(shapes[ref].shape)


def _add_up(
    workers: Workers, sums: Sequence[Sum], replicas: list[Values], numbers: list[tf.Tensor]
) -> None:
    """Adds within this device, then across devices and workers. Each replica gets its totals."""
    partial = [
        tf.add_n([_share(each, values, n) for values, n in zip(replicas, numbers, strict=True)])
        for each in sums
    ]
    context = tf.distribute.get_replica_context()
    totals = context.all_reduce("SUM", partial)
    if workers.count > 1:

        def across_workers(strategy: tf.distribute.Strategy, own: Any) -> list[tf.Tensor]:
            return workers.add_up(strategy.experimental_local_results(own)[0])

        totals = context.merge_call(
            tf.autograph.experimental.do_not_convert(across_workers), (totals,)
        )
    for each, total in zip(sums, totals, strict=True):
        for values, number in zip(replicas, numbers, strict=True):
            values[each.total] = total if len(each.groups) == 1 else total[_group(each, number)]


def _share(each: Sum, values: Values, replica: tf.Tensor) -> tf.Tensor:
    """A replica's value; with several groups, in its group's row of a table of zeros."""
    value = values[each.value]
    if len(each.groups) == 1:
        return value
    rows = range(len(each.groups))
    group = _group(each, replica)
    return tf.stack([tf.where(tf.equal(group, row), value, tf.zeros_like(value)) for row in rows])


def _group(each: Sum, replica: tf.Tensor) -> tf.Tensor:
    group_of = {member: index for index, group in enumerate(each.groups) for member in group}
    return tf.gather([group_of[member] for member in sorted(group_of)], replica)
