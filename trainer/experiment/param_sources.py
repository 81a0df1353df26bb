"""Where a recipe's params come from, besides `--params`: flags of the same name, and `run.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.experiment import params as param_reader
from tpu_trainer.experiment.config import SETTINGS, ExperimentConfig
from tpu_trainer.experiment.recipe import Recipe
from tpu_trainer.experiment.recipe_loader import Source
from tpu_trainer.models.catalog import RECIPES

# Every recipe finds these in `params`. One that lists them there gives these settings' defaults.
_SETTINGS_IN_PARAMS = {
    "batch_size": "train_batch_size",
    "train_steps": "train_steps",
    "data_dir": "data_dir",
}
FLAGS = [name for name, setting in SETTINGS.items() if setting.is_param]


def with_settings_among(entries: dict[str, Any], config: ExperimentConfig) -> ExperimentConfig:
    """Takes `batch_size` and its like out of `--params`, and gives them as the settings."""
    for key, name in _SETTINGS_IN_PARAMS.items():
        if key in entries:
            if name in config.given:
                raise _twice(name, key)
            config = config.giving(**{name: entries.pop(key)})
    return config


def with_defaults_among(
    params: dict[str, Any], recipe: Recipe, config: ExperimentConfig
) -> tuple[Recipe, ExperimentConfig]:
    """Takes the same out of the recipe's own `params`, as defaults."""
    found = {
        key: SETTINGS[name].checked(name, params.pop(key, None) or None)
        for key, name in _SETTINGS_IN_PARAMS.items()
    }
    data_dir = found.pop("data_dir")
    defaults = dataclasses.replace(recipe.defaults, **{k: v for k, v in found.items() if v})
    return (
        dataclasses.replace(recipe, defaults=defaults),
        config.filled_in(data_dir=config.data_dir or data_dir),
    )


def from_flags(
    config: ExperimentConfig,
    entries: Mapping[str, Any],
    defaults: Mapping[str, Any],
    source: Source,
) -> dict[str, Any]:
    flags = {name: getattr(config, name) for name in FLAGS if name in config.given}
    for name in flags:
        if name not in defaults:
            example = next(each for each, alias in RECIPES.items() if name in alias.load().params)
            raise UsageError(
                f"--{name} is for recipes such as {example}, with params[{name!r}]. Those of "
                f"{source.short_name}, which --params sets, are: {', '.join(defaults) or 'none'}."
            )
        if name in entries:
            raise _twice(name, name)
    return dict(param_reader.typed(flags, defaults))


def _twice(flag: str, key: str) -> UsageError:
    return UsageError(f"Only one of --{flag} and --params={key}= may be given; received both.")


def recorded_in(earlier: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Before version 3, only our own recipes had params, and each was a flag."""
    flags = earlier.get("flags", {})
    stored = earlier.get("params", {n: flags[n] for n in FLAGS if flags.get(n) is not None})
    return {
        name: param_reader.restored(value, defaults[name])
        for name, value in stored.items()
        if name in defaults
    }


def warn_of_new_defaults(
    earlier: Mapping[str, Any],
    defaults: Mapping[str, Any],
    recorded: Mapping[str, Any],
    given: Mapping[str, Any],
    source: Source,
) -> None:
    for name, before in earlier.get("default_params", {}).items():
        now = defaults.get(name)
        is_kept = name in recorded and name not in given and recorded[name] != now
        if is_kept and param_reader.restored(before, now) != now:
            logger.warning(
                "%s now has %s=%r, but this run keeps its %r. --params changes that.",
                *(source.short_name, name, now, recorded[name]),
            )
