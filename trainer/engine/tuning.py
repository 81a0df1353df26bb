"""Chooses how to execute a step. It goes by rule, so a rerun or a restart chooses the same."""

import dataclasses
from collections.abc import Collection

import tensorflow as tf

from tpu_trainer.devices import Placement
from tpu_trainer.engine import cost

# Below the first, TensorFlow shares no op among threads anyway. Above the second, sharing pays.
_UNTHREADED_FLOPS = range(10**6, 5 * 10**7)


@dataclasses.dataclass(frozen=True)
class Tuning:
    unthreaded: bool = False  # Each op runs on one thread, though several ops may run at once.


def choose(placement: Placement, ops: Collection[tf.Operation]) -> Tuning:
    """`ops` are those of one replica's step."""
    if placement.kind != "CPU" or placement.replicas > 1:
        return Tuning()
    flops = cost.flops(ops)
    return Tuning(unthreaded=flops is not None and flops in _UNTHREADED_FLOPS)
