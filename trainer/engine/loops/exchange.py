"""Computes a stage's collectives on GPUs and CPUs, from every replica's tensors."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from tpu_trainer.devices import Channel, Placement, all_reduce
from tpu_trainer.engine.ir import collectives
from tpu_trainer.engine.ir.collectives import Collective
from tpu_trainer.engine.ir.program import Ref

Values = dict[Ref, tf.Tensor]

_REDUCERS = {"Mul": tf.multiply, "Min": tf.minimum, "Max": tf.maximum}


class Exchange:
    """Call `collect` as each replica finishes the stage, and then `deliver`.

    A sum over all the replicas, which is how gradients travel, is added up as they finish. So a
    device holds two sets of gradients, however many replicas it has. For any other collective the
    replicas' tensors are all gathered first.
    """

    def __init__(self, placement: Placement, wanted: Sequence[Collective]) -> None:
        self._placement = placement
        self._sums = [each for each in wanted if _is_a_global_sum(each)]
        self._others = [each for each in wanted if not _is_a_global_sum(each)]
        self._subtotals: dict[int, list[tf.Tensor]] = {}  # By device.

    def collect(self, device: int, values: Values) -> list[tf.Tensor]:
        """Returns the tensors after which that replica's terms are no longer held."""
        terms = [values[each.value] for each in self._sums]
        if self._placement.replicas_per_device > 1:
            terms = list(map(_widened, terms))
        if device in self._subtotals:
            terms = [tf.add_n(pair) for pair in zip(self._subtotals[device], terms, strict=True)]
        self._subtotals[device] = terms
        return terms

    def deliver(self, replicas: Sequence[Values]) -> list[tf.Tensor]:
        """Gives each replica its results. Returns the tensors after which all traffic is over."""
        placement, ends = self._placement, []
        if self._sums:
            by_device = all_reduce(placement, list(self._subtotals.values()))
            ends = by_device[0]
            for replica, values in enumerate(replicas):
                totals = by_device[replica // placement.replicas_per_device]
                for each, total in zip(self._sums, totals, strict=True):
                    rounded = tf.cast(total, values[each.value].dtype)
                    values.setdefault(each.result, rounded)  # It may have been fed.
        own = [[values[each.value] for values in replicas] for each in self._others]
        gathered = gather_from_workers(placement, own, after=ends)
        for each, tensors in zip(self._others, gathered, strict=True):
            results = _results(placement, each, tensors)[placement.first_replica :]
            for values, result in zip(replicas, results, strict=False):
                values.setdefault(each.result, result)
        return [*ends, *(tensors[0] for tensors in gathered)]


def gather_from_workers(
    placement: Placement, own: list[list[tf.Tensor]], after: Sequence[tf.Tensor | tf.Operation]
) -> list[list[tf.Tensor]]:
    """Takes lists with a tensor for each local replica, and returns them for all replicas."""
    if placement.workers.count == 1:
        return own
    with tf.device(placement.host):
        with tf.control_dependencies(after):  # Workers match their traffic by its order.
            stacked = [tf.stack(tensors) for tensors in own]
        gathered = placement.workers.all_gather(stacked, Channel.GRADIENTS)
        return [tf.unstack(each, placement.replicas) for each in gathered]


def _widened(term: tf.Tensor) -> tf.Tensor:
    """A sum of 16-bit floats is rounded once, however the replicas share devices."""
    return tf.cast(term, tf.float32) if term.dtype in (tf.float16, tf.bfloat16) else term


def _is_a_global_sum(collective: Collective) -> bool:
    return collective.is_the_same_for_all and collective.reduction == "Add"


def _results(
    placement: Placement, collective: Collective, tensors: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """What each replica receives, given what each contributes."""
    if collective.op == collectives.PERMUTE:
        sent = {target: tensors[source] for source, target in collective.groups}
        return [sent.get(replica, tf.zeros_like(own)) for replica, own in enumerate(tensors)]
    results: dict[int, tf.Tensor] = {}
    for group in collective.groups:
        local = (group[0] - placement.first_replica) % placement.local_replicas
        with tf.device(placement.device_of(local)):
            received = _within_group(collective, [tensors[member] for member in group])
        results.update(zip(group, received, strict=True))
    return [results[replica] for replica in range(len(tensors))]


def _within_group(collective: Collective, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    size = len(tensors)
    if collective.op == collectives.ALL_TO_ALL:
        pieces = [tf.split(each, size, collective.split_axis) for each in tensors]
        return [tf.concat(own, collective.concat_axis) for own in zip(*pieces, strict=True)]
    if collective.reduction in _REDUCERS:
        total = functools.reduce(_REDUCERS[collective.reduction], tensors)
    else:  # Unlike `add`, it refuses shapes that differ.
        total = tf.add_n(list(map(_widened, tensors)))
    if collective.reduction == "Mean":  # XLA rounds integers towards zero, as `Div` does.
        total = tf.raw_ops.Div(x=total, y=tf.constant(size, total.dtype))
    total = tf.cast(total, tensors[0].dtype)
    if collective.op == collectives.REDUCE_SCATTER:
        return list(tf.split(total, size, collective.split_axis))
    return [total] * size
