"""Chooses the CPU optimizations for a step, and applies them.

The choice follows fixed rules and is never timed: on a busy machine a timed trial could choose
differently after a restart, and change the last bits of the result. Data parallelism over cores
would be 10 to 20% faster, and is left out because it changes batch norm's statistics.
"""

import functools
import os
from collections.abc import Collection, Iterator

import tensorflow as tf

from tpu_trainer.bootstrap import options
from tpu_trainer.devices import Placement
from tpu_trainer.engine.cpu import barriers, conv_padding, cost, fusion, recurrence, slice_pushdown
from tpu_trainer.engine.ir.graph_reader import shape_in
from tpu_trainer.engine.ir.program import CONTROL_FLOW, Program, Ref, Shape

# Steps of this many FLOPs run each op on one thread. TensorFlow already does so for smaller steps,
# and larger ones gain from intra-op threads.
_UNTHREADED_FLOPS = range(10**6, 5 * 10**7)
# Writing an element takes as long as some 35 FLOPs of a matmul. Fusion must save a twentieth.
FLOPS_PER_FUSED_ELEMENT = 700
LEAST_SLICED_ELEMENTS = 2**15


class Tuning:
    """The optimizations for one step. This class has none, which is right for a TPU or a GPU."""

    # Whether each op should run on one thread, though several ops may run at once.
    unthreaded = False

    def rewrite(self, program: Program) -> None:
        """Rewrites `program`, which was just read from the graph."""

    def fuse(self, stage: Program) -> Program:
        """What to run for a piece of that program, once it has been ordered and split."""
        return stage


class _CpuTuning(Tuning):
    def __init__(
        self, graph: tf.Graph, ops: Collection[tf.Operation], replicas: int, is_training: bool
    ) -> None:
        self._graph, self._ops, self._is_training = graph, ops, is_training
        self._flops, is_complete = cost.cost_of(ops)
        self._narrowed: set[str] = set()
        is_small = is_complete and self._flops in _UNTHREADED_FLOPS and replicas == 1
        self.unthreaded = is_small and "TF_NUM_INTRAOP_THREADS" not in os.environ

    def rewrite(self, program: Program) -> None:
        # Slice pushdown relies on static shapes, and in evaluation a declared shape may be wrong
        # for the last batch.
        if self._is_training:
            self._narrowed = slice_pushdown.narrow(program, self._graph, LEAST_SLICED_ELEMENTS)
        conv_padding.spell_out(program, self._ops)
        for each in _with_bodies(program):
            recurrence.batch_weight_gradients(each)
            recurrence.transpose_weights(each, self._graph)
        for each in _with_bodies(program):
            barriers.insert(each)

    def fuse(self, stage: Program) -> Program:
        if not (self._is_training and not self.unthreaded and _may_use_xla()):
            return stage
        least_saving = self._flops // FLOPS_PER_FUSED_ELEMENT
        essential = {op.name for op in self._ops}
        here = {node.name for node in stage.nodes}
        elsewhere = {Ref.of(t) for op in self._ops if op.name not in here for t in op.inputs}
        handed_on = elsewhere.intersection(stage.results)
        shape_of = functools.cache(self._static_shape)
        return fusion.fuse(stage, shape_of, least_saving, essential, handed_on)

    def _static_shape(self, ref: Ref) -> Shape | None:
        shape = shape_in(self._graph, ref)
        is_known = shape.is_fully_defined() and ref.node not in self._narrowed
        return tuple(shape.as_list()) if is_known else None


def choose_tuning(
    placement: Placement, graph: tf.Graph, ops: Collection[tf.Operation], is_training: bool
) -> Tuning:
    """Chooses for the `ops` of one replica's step. The user's environment variables win."""
    if placement.kind != "CPU" or options.current().deterministic:
        return Tuning()
    return _CpuTuning(graph, ops, placement.replicas, is_training)


def _may_use_xla() -> bool:
    # The bfloat16 rewrite cannot see into a compiled function.
    is_declined = "TF_XLA_FLAGS" in os.environ or options.current().bfloat16_products
    return tf.test.is_built_with_xla() and not is_declined


def _with_bodies(program: Program) -> Iterator[Program]:
    """`program`, after the bodies of its control flow."""
    for node in program.nodes:
        for body in node.all_bodies() if node.op in CONTROL_FLOW else ():
            yield from _with_bodies(body)
    yield program
