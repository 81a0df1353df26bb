"""What to do when the evaluation's metric stops improving.

Every decision follows from the scores in `results.jsonl`, so a restart makes the same ones.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator.sidecar.results import merit
from tpu_trainer.experiment.metric import Metric
from tpu_trainer.experiment.settings import Settings

RATE_CUT = 0.1


@dataclasses.dataclass(frozen=True)
class Standing:
    rate_factor: float = 1.0
    should_stop: bool = False


@dataclasses.dataclass(frozen=True)
class Plateau:
    """Each patience is a number of evaluations in a row without a gain. 0 is never to act."""

    keep_best: bool = False
    rate_patience: int = 0
    stop_patience: int = 0
    min_delta: float = 0.001
    metric: Metric = dataclasses.field(default_factory=Metric)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        config, has_rate = settings.config, settings.params.get("learning_rate") is not None
        is_on = config.early_stopping
        is_on = settings.recipe.defaults.early_stopping if is_on is None else is_on
        usual = cls(True, 2 if has_rate else 0, 5) if is_on else cls()
        names = ("keep_best", "rate_patience", "stop_patience", "min_delta")
        given = {name: getattr(config, name) for name in names if getattr(config, name) is not None}
        chosen = dataclasses.replace(usual, metric=Metric.of(config), **given)
        if chosen.stop_patience and config.keep_best is False:
            raise UsageError(
                "Stopping early goes back to the best, so --keep_best may not be false."
            )
        if chosen.rate_patience and not has_rate:
            raise UsageError(
                f"--rate_patience cuts params['learning_rate'], which {settings.source.short_name} "
                "lacks. Give its learning rate that name."
            )
        return dataclasses.replace(chosen, keep_best=chosen.keep_best or bool(chosen.stop_patience))

    def judge(self, scores_by_step: Mapping[int, Mapping[str, Any]]) -> Standing:
        best, stale, cuts, earlier_input = -math.inf, 0, 0, None
        for step in sorted(scores_by_step):
            scores = scores_by_step[step]
            if self.metric.name not in scores:  # The recipe gained that metric later.
                continue
            if earlier_input not in (None, scores.get("input")):  # Other data says nothing of this.
                best, stale = -math.inf, 0
            earlier_input = scores.get("input")
            value = merit(scores, self.metric.name, self.metric.higher_is_better)
            if value > best + self.min_delta:
                best, stale = value, 0
                continue
            stale += 1
            if stale == self.stop_patience:
                return Standing(RATE_CUT**cuts, should_stop=True)
            if self.rate_patience and stale % self.rate_patience == 0:
                cuts += 1
        return Standing(RATE_CUT**cuts)
