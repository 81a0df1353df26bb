"""Chooses the CPU optimizations for a step, and applies them.

The choice follows fixed rules and is never timed: on a busy machine a timed trial could choose
differently after a restart, and change the last bits of the result. Data parallelism over cores
would be 10 to 20% faster, and is left out because it changes batch norm's statistics.
"""

import dataclasses
import math
import os
from collections.abc import Collection

import tensorflow as tf

from tpu_trainer.bootstrap import options
from tpu_trainer.devices import Placement
from tpu_trainer.engine.cpu import (
    conv_padding,
    cost,
    hashed_dropout,
    slice_pushdown,
    unfuse_matmul_bias,
    xla_clustering,
)
from tpu_trainer.engine.ir.program import Program, Shape

# Steps of this many FLOPs run each op on one thread. TensorFlow already does so for smaller steps,
# and larger ones gain from intra-op threads.
_UNTHREADED_FLOPS = range(10**6, 5 * 10**7)
# XLA takes about 7 ms per op to compile. Fusion pays that back within a few hundred steps when the
# elementwise ops are large, and the step does few other FLOPs per element.
LEAST_ELEMENTS_PER_OP = 100_000
LEAST_FUSED_FLOPS = 10**8
LEAST_HASHED_ELEMENTS = 2**16
LEAST_SLICED_ELEMENTS = 2**15
_MOST_FUSED_OPS = 2000
_MOST_FLOPS_PER_ELEMENT = 150


@dataclasses.dataclass(frozen=True)
class Tuning:
    """The optimizations chosen for one step. The default is none."""

    unthreaded: bool = False  # Each op runs on one thread, though several ops may run at once.
    fused: frozenset[str] = frozenset()  # Ops marked for XLA clustering.
    hashed: frozenset[tuple[str, Shape]] = frozenset()  # Random ops replaced by a hash.
    apart: frozenset[str] = frozenset()  # Matmuls kept apart from their bias add.
    padded: frozenset[tuple[str, conv_padding.Padding]] = frozenset()  # Given explicit padding.
    narrowed: bool = False  # Whether slices are pushed down.

    def rewrite(self, program: Program, graph: tf.Graph) -> None:
        """Applies them to `program`, which was just read from `graph`."""
        joints = (
            slice_pushdown.narrow(program, graph, LEAST_SLICED_ELEMENTS) if self.narrowed else set()
        )
        # An op that was moved into an `If` leaves an IdentityN under its name.
        moved = {node.name for node in program.nodes if node.op == "IdentityN"}
        conv_padding.spell_out(program, {name: p for name, p in self.padded if name not in moved})
        unfuse_matmul_bias.keep_apart(program, self.apart)
        if self.fused:
            hashing = hashed_dropout.replace_with_hashes(program, dict(self.hashed))
            xla_clustering.mark(program, self.fused | joints | hashing)


def choose_tuning(placement: Placement, ops: Collection[tf.Operation], is_training: bool) -> Tuning:
    """Chooses for the `ops` of one replica's step. The user's environment variables win."""
    if placement.kind != "CPU" or options.current().deterministic:
        return Tuning()
    paddings = {op.name: conv_padding.padding_to_spell_out(op) for op in ops}
    padded = frozenset((name, padding) for name, padding in paddings.items() if padding)
    # Slice pushdown relies on static shapes, and in evaluation a declared shape may be wrong for
    # the last batch.
    return dataclasses.replace(
        _by_size(placement, ops, is_training), padded=padded, narrowed=is_training
    )


def _by_size(placement: Placement, ops: Collection[tf.Operation], is_training: bool) -> Tuning:
    flops = cost.flops(ops)
    if flops is None or flops < min(_UNTHREADED_FLOPS.start, LEAST_FUSED_FLOPS):
        return Tuning()
    apart = frozenset(op.name for op in ops if unfuse_matmul_bias.is_short_and_biased(op))
    if flops in _UNTHREADED_FLOPS and placement.replicas == 1:
        return Tuning(unthreaded="TF_NUM_INTRAOP_THREADS" not in os.environ, apart=apart)
    may_fuse = is_training and "TF_XLA_FLAGS" not in os.environ and flops >= LEAST_FUSED_FLOPS
    fused = _worth_fusing(ops, flops) if may_fuse else []
    # Without fusion there is no gain: `RandomUniform` runs in parallel with other ops.
    shapes = {op.name: hashed_dropout.replaceable_shape(op) for op in ops if fused}
    hashed = {name: s for name, s in shapes.items() if s and math.prod(s) >= LEAST_HASHED_ELEMENTS}
    return Tuning(False, frozenset(op.name for op in fused), frozenset(hashed.items()), apart)


def _worth_fusing(ops: Collection[tf.Operation], flops: int) -> list[tf.Operation]:
    """Every fusible op if fusion pays for its compile time, and otherwise none."""
    fusible = list(filter(xla_clustering.is_fusible, ops))
    least = max(len(fusible) * LEAST_ELEMENTS_PER_OP, flops / _MOST_FLOPS_PER_ELEMENT)
    pays = len(fusible) <= _MOST_FUSED_OPS and (cost.flops(fusible) or 0) >= least
    return fusible if pays else []
