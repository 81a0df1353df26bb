"""Runs TF1-style graphs on any device: trace once, rewrite, lift to functions, and loop.

See docs/architecture.md, and docs/glossary.md for the terms.
"""

from tpu_trainer.engine.collective_gradients import all_gather
from tpu_trainer.engine.fetches import Fetches, components, convert_feeds
from tpu_trainer.engine.input_state.pipelines import pipeline_of
from tpu_trainer.engine.input_state.positions import Positions
from tpu_trainer.engine.ir.graph_reader import needed_ops
from tpu_trainer.engine.loop import Loop, LoopResult
from tpu_trainer.engine.memory import check_variables as check_variables_fit
from tpu_trainer.engine.passes.device_placement import input_host
from tpu_trainer.engine.passes.tpu_only_ops import refuse_in_an_export
from tpu_trainer.engine.session import Session
from tpu_trainer.engine.step import Step
from tpu_trainer.engine.trace import Trace, is_collective, keras_callers, written_variables
from tpu_trainer.engine.workspace import CheckpointStamp, Workspace

__all__ = [
    "CheckpointStamp",
    "Fetches",
    "Loop",
    "LoopResult",
    "Positions",
    "Session",
    "Step",
    "Trace",
    "Workspace",
    "all_gather",
    "check_variables_fit",
    "components",
    "convert_feeds",
    "input_host",
    "is_collective",
    "keras_callers",
    "needed_ops",
    "pipeline_of",
    "refuse_in_an_export",
    "written_variables",
]
