"""The all-reduce between the stages of a step, on GPUs and CPUs. A TPU has its own."""

from collections.abc import Sequence

import tensorflow as tf

from tpu_trainer.devices import collectives
from tpu_trainer.devices.placement import Placement


def all_reduce(
    placement: Placement, by_device: Sequence[Sequence[tf.Tensor]]
) -> list[list[tf.Tensor]]:
    """Takes tensors from each local device. Gives each their sums over all workers' devices."""
    workers, devices = placement.workers, placement.devices
    if workers.count > 1 and placement.kind == "GPU" and workers.have_own_gpus:
        gpus = workers.count * len(devices)
        return [
            collectives.all_reduce(tensors, gpu, gpus, collectives.Channel.GRADIENTS)
            for tensors, gpu in zip(by_device, devices, strict=True)
        ]
    if placement.kind == "GPU" and len(devices) > 1:
        totals = _among_gpus(placement, by_device)
    else:
        with tf.device(devices[0]):
            terms = zip(*by_device, strict=True)
            totals = [[each[0] if len(each) == 1 else tf.add_n(each) for each in terms]]
        totals *= len(devices)
    return totals if workers.count == 1 else [workers.all_reduce(totals[0])] * len(devices)


def _among_gpus(
    placement: Placement, by_device: Sequence[Sequence[tf.Tensor]]
) -> list[list[tf.Tensor]]:
    """NCCL takes one dtype at a time, and no bfloat16, so the tensors travel in packs."""
    strategy = placement.strategy
    packs = [
        collectives.Packs(tensors, gpu)
        for tensors, gpu in zip(by_device, placement.devices, strict=True)
    ]
    totals: Sequence[tf.Tensor] = ()
    for carrier in packs[0].carriers:
        vectors = [each.pack(carrier, after=totals) for each in packs]
        spread = strategy.experimental_distribute_values_from_function(
            lambda context: vectors[context.replica_id_in_sync_group]  # noqa: B023
        )
        (reduced,) = strategy.extended.batch_reduce_to("SUM", [(spread, spread)])
        totals = strategy.experimental_local_results(reduced)
        for each, total in zip(packs, totals, strict=True):
            each.unpack(carrier, total)
    return [each.tensors for each in packs]
