"""Chooses how to execute a step. It goes by rule, so a rerun or a restart chooses the same."""

import dataclasses
import os
from collections.abc import Collection

import tensorflow as tf

from tpu_trainer.devices import Placement
from tpu_trainer.engine import cost
from tpu_trainer.engine.passes import fusing
from tpu_trainer.machine import kernels

# Below the first, TensorFlow shares no op among threads anyway. Above the second, sharing pays.
_UNTHREADED_FLOPS = range(10**6, 5 * 10**7)
# Fusing takes seconds to compile. It pays when a step has this many elements in cheap ops, and
# no more than this much other work for each.
LEAST_FUSED_ELEMENTS = 2 * 10**7
_MOST_FLOPS_PER_ELEMENT = 150


@dataclasses.dataclass(frozen=True)
class Tuning:
    unthreaded: bool = False  # Each op runs on one thread, though several ops may run at once.
    fused: frozenset[str] = frozenset()  # The ops that XLA is offered.


def choose(placement: Placement, ops: Collection[tf.Operation], is_training: bool) -> Tuning:
    """`ops` are those of one replica's step. A user's own variables win."""
    flops = cost.flops(ops) if placement.kind == "CPU" and not kernels.are_pinned() else None
    if flops is None:
        return Tuning()
    if flops in _UNTHREADED_FLOPS and placement.replicas == 1:
        return Tuning(unthreaded="TF_NUM_INTRAOP_THREADS" not in os.environ)
    if not is_training or "TF_XLA_FLAGS" in os.environ or flops < LEAST_FUSED_ELEMENTS:
        return Tuning()
    fusible = list(filter(fusing.is_fusible, ops))
    elements = cost.flops(fusible) or 0
    if elements >= max(LEAST_FUSED_ELEMENTS, flops / _MOST_FLOPS_PER_ELEMENT):
        return Tuning(fused=frozenset(op.name for op in fusible))
    return Tuning()
