"""The metric by which one checkpoint is better than another."""

import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tpu_trainer.common.errors import UsageError
from tpu_trainer.experiment.config import ExperimentConfig

# The words of a metric's name that say which way is better.
_LOWER = {"loss", "error", "err", "mae", "mape", "mse", "rmse", "nll", "perplexity", "wer", "cer"}
_HIGHER = {"accuracy", "acc", "auc", "precision", "recall", "f1", "iou", "miou", "bleu", "ndcg"}
_REVERSING = {"neg", "negative", "minus", "inverse"}


class Metric(NamedTuple):
    name: str = "loss"
    higher_is_better: bool = False

    @classmethod
    def of(cls, config: ExperimentConfig) -> "Metric":
        name = config.best_metric or "loss"
        if config.higher_is_better is not None:
            return cls(name, config.higher_is_better)
        words = set(re.split(r"[^a-z0-9]+", name.lower()))
        if words.isdisjoint(_LOWER) == words.isdisjoint(_HIGHER) or words & _REVERSING:
            raise UsageError(
                f"The name of --best_metric={name} does not say which way is better. Pass "
                "--higher_is_better=true or --higher_is_better=false."
            )
        return cls(name, words.isdisjoint(_LOWER))

    def check_among(self, scores: Mapping[str, Any]) -> None:
        numeric = (name for name, value in scores.items() if isinstance(value, numbers.Real))
        names = [name for name in numeric if name != "global_step"]
        if self.name not in names:
            raise UsageError(
                f"--best_metric must be one of the numbers that evaluation gives, which are "
                f"{', '.join(names)}; received {self.name!r}. Pass one of those."
            )
