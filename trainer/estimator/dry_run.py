"""Intercepts the next `train`, `evaluate` or `predict`, so that its step is traced but not run."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

from tpu_trainer.devices import Placement
from tpu_trainer.engine import Trace
from tpu_trainer.estimator.graph.model_fn import Model
from tpu_trainer.estimator.graph.model_graph import ModelGraph
from tpu_trainer.estimator.graph.replication import Replication
from tpu_trainer.estimator.graph.training_step import complete_training_step
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.running import evaluation, prediction


@dataclasses.dataclass(frozen=True)
class Call:
    """An intercepted call."""

    mode: str
    model: Model
    input_fn: Callable[..., Any]
    batch_size: int
    replication_at: Callable[[int], Replication]  # For any global batch size.

    def trace(self, batch_size: int) -> ModelGraph:
        """The step that the call would have run at that batch size."""
        trace, replication = (
            Trace(self.model.config.tf_random_seed),
            self.replication_at(batch_size),
        )
        with trace.building():
            graph = ModelGraph(trace, self.model, self.input_fn, replication, self.mode)
            if self.mode == ModeKeys.TRAIN:
                complete_training_step(graph)
            elif self.mode == ModeKeys.EVAL:
                evaluation.complete_step(graph)
            else:
                prediction.complete_step(graph, keys=None)
        return graph


@dataclasses.dataclass(frozen=True)
class DryRun:
    """Takes effect as `RuntimeOptions.dry_run`."""

    # Given the cores per replica, the devices to use in place of those that the program asks for.
    placement: Callable[[int], Placement]
    examine: Callable[[Call], NoReturn]
