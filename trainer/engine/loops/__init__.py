"""Builds the `tf.function`s that run many steps of a plan in one call."""

from tpu_trainer.devices import Placement
from tpu_trainer.engine.loops.interface import CompiledLoop, Counts, Limits, calling_thread
from tpu_trainer.engine.loops.pipelined import PipelinedLoop
from tpu_trainer.engine.loops.serial import SerialLoop
from tpu_trainer.engine.plan import Plan

__all__ = ["CompiledLoop", "Counts", "Limits", "calling_thread", "compile_loop"]


def compile_loop(placement: Placement, plan: Plan) -> CompiledLoop:
    return PipelinedLoop(placement, plan) if plan.overlap else SerialLoop(placement, plan)
