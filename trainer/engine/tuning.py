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
# Fusing costs about 7 ms an op to compile. It pays that back within a few hundred steps when the
# cheap ops are large, and the step has little other work for each of their elements.
LEAST_ELEMENTS_PER_OP = 100_000
LEAST_FUSED_FLOPS = 10**8
_MOST_FUSED_OPS = 2000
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
    if not is_training or "TF_XLA_FLAGS" in os.environ or flops < LEAST_FUSED_FLOPS:
        return Tuning()
    fusible = list(filter(fusing.is_fusible, ops))
    elements = cost.flops(fusible) or 0
    least = max(len(fusible) * LEAST_ELEMENTS_PER_OP, flops / _MOST_FLOPS_PER_ELEMENT)
    if elements >= least and len(fusible) <= _MOST_FUSED_OPS:
        return Tuning(fused=frozenset(op.name for op in fusible))
    return Tuning()
