"""An image recipe's classes, splits and preprocessing."""

import functools
from collections.abc import Sequence
from typing import Any

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.experiment.settings import Settings
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.record_index import RecordIndex
from tpu_trainer.input.sources import open_source
from tpu_trainer.input.sources.image_files import Rules
from tpu_trainer.input.splits import Splits
from tpu_trainer.models import backbones


class ImageSet:
    """A run that does not train takes its classes from `run.json`, and opens the data if asked."""

    def __init__(self, settings: Settings, trains: bool) -> None:
        self._config, self._earlier = config, earlier = settings.config, settings.earlier
        if not (trains or earlier):
            logger.warning(
                "%s has no run.json. Taking it to be of --config=%s and --image_size=%d.",
                *(config.model_dir, config.config, config.image_size),
            )
        self.record_index = RecordIndex(config.model_dir)
        first_rules = Rules.BY_SUFFIX if earlier else Rules.BY_CONTENT
        self.rules = Rules(earlier.get("data_rules", first_rules))
        self._backbone = earlier.get("backbone") or describe_backbone(settings)
        assert config.image_size is not None
        self.frame = Framing(config.image_size, (self._backbone or {}).get("crop"))
        if trains or not earlier:
            source = self.splits.source
            self.classes, self.labels_are_names = list(source.class_names), source.labels_are_names
        else:
            self.classes = earlier["classes"]
            self.labels_are_names = earlier.get("labels_are_names", False)

    @functools.cached_property
    def splits(self) -> Splits:
        config = self._config
        source = open_source(config.data_dir, config.dataset, self.record_index, self.rules)
        if self._earlier:
            check_same_classes(config.model_dir, self._earlier["classes"], source.class_names)
        return Splits(source, config.train_split, config.eval_split, config.test_split)

    def params(self) -> dict[str, Any]:
        """What it adds to the recipe's. A backbone's name becomes its description."""
        return {"backbone": self._backbone, "classes": len(self.classes)}

    def description(self) -> dict[str, Any]:
        """Its part of `run.json`."""
        return {
            "data_rules": self.rules.value,
            "classes": self.classes,
            "labels_are_names": self.labels_are_names,
            "backbone": self._backbone,
        }


def describe_backbone(settings: Settings) -> backbones.Description | None:
    name, images = settings.params.get("backbone"), settings.recipe.images
    return backbones.describe(name, images.architecture) if name and images else None


def check_same_classes(model_dir: str | None, earlier: Sequence[str], now: Sequence[str]) -> None:
    def are_named(classes: Sequence[str]) -> bool:
        return list(classes) != [str(label) for label in range(len(classes))]

    # Folders named 0 to 10 are numbered in order of name, which is not that of labels 0 to 10.
    are_comparable = set(earlier) == set(now) or (are_named(earlier) and are_named(now))
    if len(earlier) != len(now) or (are_comparable and list(earlier) != list(now)):
        differing = sorted(set(earlier) ^ set(now))[:5] or "their order"
        raise UsageError(
            f"{model_dir} holds a run on {len(earlier)} classes, and this data's {len(now)} are "
            f"not the same: they differ in {differing}. Use that data, or a new --model_dir."
        )
