"""The estimator that runs a recipe."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from tensorboard.plugins.hparams import summary_v2

from tpu_trainer.bootstrap import options
from tpu_trainer.common import json_text
from tpu_trainer.common.errors import TpuRuleError, UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.estimator import InputFn
from tpu_trainer.estimator.graph.replication import Replication
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.running.events import EventWriter
from tpu_trainer.estimator.running.training import Stages
from tpu_trainer.estimator.sidecar import results
from tpu_trainer.estimator.specs import Hook
from tpu_trainer.estimator.tpu_estimator import TPUEstimator

T = TypeVar("T")

_BESIDE_SCORES = {*results.MARKS, "workers", "model_dir", "eval_dir", "best_step"} - {"global_step"}
_NAMES = {ModeKeys.EVAL: "evaluation", ModeKeys.PREDICT: "prediction"}


class RecipeEstimator(TPUEstimator):
    """A `TPUEstimator` that asks less of its model than the original did.

    Batches may be of any size. A mode that breaks a TPU's rules, with sparse input say, or with an
    `EstimatorSpec`'s metrics, runs on one replica without them, where the result is the same.
    """

    def __init__(
        self,
        *args: Any,
        init_checkpoint: str | None = None,
        continues_input: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._model = dataclasses.replace(self._model, init_checkpoint=init_checkpoint)
        self._continues_input = continues_input
        self._plain_modes: set[str] = set()

    def join(self, first: "RecipeEstimator") -> None:
        """Takes the lease and the devices of another estimator of the same run."""
        self.lease, self._placements = first.lease, first._placements  # noqa: SLF001

    def train_in_stages(
        self, input_fn: InputFn, hooks: Sequence[Hook], max_steps: int, stages: Stages
    ) -> None:
        self._train(input_fn, hooks, None, max_steps, None, stages)

    def hparams_hook(self, values: Mapping[str, Any]) -> Hook:
        """Writes them for TensorBoard's table of runs, once training has begun."""
        return _HParams(self._events(self.model_dir), values)

    def _train(self, *args: Any, **kwargs: Any) -> Any:
        train = super()._train
        return self._falling_back(ModeKeys.TRAIN, lambda: train(*args, **kwargs))

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        evaluate = super().evaluate
        return _checked(self._falling_back(ModeKeys.EVAL, lambda: evaluate(*args, **kwargs)))

    def evaluate_together(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        evaluate = super().evaluate_together
        return _checked(self._falling_back(ModeKeys.EVAL, lambda: evaluate(*args, **kwargs)))

    def predict(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        predict = super().predict

        def start() -> tuple[list[Any], Iterator[Any]]:
            predictions = predict(*args, **kwargs)
            return list(itertools.islice(predictions, 1)), predictions

        first, rest = self._falling_back(ModeKeys.PREDICT, start)
        yield from first
        yield from rest

    def _replication(self, mode: str, input_fn: InputFn) -> Replication:
        if mode in self._plain_modes:
            return self._plain_replication(mode, input_fn)
        return super()._replication(mode, input_fn)

    def _plain_replication(self, mode: str, input_fn: InputFn) -> Replication:
        return self._for_a_recipe(super()._plain_replication(mode, input_fn))

    def _tpu_replication(self, *args: Any) -> Replication:
        return self._for_a_recipe(super()._tpu_replication(*args))

    def _for_a_recipe(self, replication: Replication) -> Replication:
        return dataclasses.replace(
            replication,
            fits_batches=True,
            continues_input=self._continues_input,
            logs_learning_rate=True,
        )

    def _falling_back(self, mode: str, call: Callable[[], T]) -> T:
        """The rules are checked before the first step, so a call that fails has done nothing."""
        try:
            return call()
        except TpuRuleError as error:
            if mode in self._plain_modes or not self._use_tpu or options.current().dry_run:
                raise
            placement = self._tpu_placement(mode)
            if placement.replicas > 1 or placement.is_tpu:
                if mode == ModeKeys.TRAIN:
                    raise
                logger.warning("Running %s on one replica, off any TPU. %s", _NAMES[mode], error)
        self._plain_modes.add(mode)
        return call()


def _checked(scores: dict[str, Any]) -> dict[str, Any]:
    for name in sorted(scores.keys() & _BESIDE_SCORES):
        raise UsageError(
            f"No metric may be named {name!r}, which the run's records use beside the scores. "
            "Rename it."
        )
    return scores


class _HParams(Hook):
    def __init__(self, events: EventWriter, values: Mapping[str, Any]) -> None:
        self._events = events
        self._scalars = {
            name: each if isinstance(each, bool | int | float | str) else json_text.dumps(each)
            for name, each in values.items()
        }

    def after_create_session(self, session: Any, coord: Any) -> None:
        if self._scalars:
            summary = summary_v2.hparams_pb(self._scalars)
            self._events.write_serialized(0, summary.SerializeToString())
        self._scalars = {}
