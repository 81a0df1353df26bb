"""Diverts the next `train`, `evaluate` or `predict`: its step is traced, and never run."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from tpu_trainer.devices import Placement
from tpu_trainer.engine import Trace
from tpu_trainer.estimator.graph.building import ModelGraph
from tpu_trainer.estimator.graph.calling import Model
from tpu_trainer.estimator.graph.layout import Layout
from tpu_trainer.estimator.graph.training_step import complete_training_step
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.running import evaluation, prediction


@dataclasses.dataclass(frozen=True)
class Call:
    """A call that was diverted."""

    mode: str
    model: Model
    input_fn: Callable[..., Any]
    batch_size: int
    layout_at: Callable[[int], Layout]  # For any global batch size.

    def trace(self, batch_size: int) -> ModelGraph:
        """The step that the call would have run at that batch size."""
        trace, layout = Trace(self.model.config.tf_random_seed), self.layout_at(batch_size)
        with trace.building():
            graph = ModelGraph(trace, self.model, self.input_fn, layout, self.mode)
            if self.mode == ModeKeys.TRAIN:
                complete_training_step(graph)
            elif self.mode == ModeKeys.EVAL:
                evaluation.complete_step(graph)
            else:
                prediction.complete_step(graph, keys=None)
        return graph


@dataclasses.dataclass(frozen=True)
class Rehearsal:
    placement: Callable[[], Placement]  # In place of whatever devices the program asks for.
    examine: Callable[[Call], NoReturn]


_current: Rehearsal | None = None


def current() -> Rehearsal | None:
    return _current


@contextlib.contextmanager
def diverting(rehearsal: Rehearsal) -> Iterator[None]:
    global _current
    previous, _current = _current, rehearsal
    try:
        yield
    finally:
        _current = previous
