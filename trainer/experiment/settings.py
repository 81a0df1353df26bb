"""Settles each setting of a run: from what was given, else `run.json`, else the recipe."""

import contextlib
import dataclasses
import functools
import glob
import os
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_trainer import checkpoints
from tpu_trainer.checkpoints import bundle, run_file, state_file
from tpu_trainer.common import storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.experiment import param_sources, recipe_loader
from tpu_trainer.experiment import params as param_reader
from tpu_trainer.experiment.config import DEFAULT_RECIPE, SETTINGS, ExperimentConfig
from tpu_trainer.experiment.recipe import Recipe
from tpu_trainer.experiment.recipe_loader import Source
from tpu_trainer.models.catalog import RECIPES

_FOR_IMAGES = (
    *(name for name, each in SETTINGS.items() if each.group.startswith(("Image", "Augmentation"))),
    "class_names",
    "probabilities",
)
_SCORING = ("data_dir", "dataset", "train_split", "eval_split", "test_split")


@dataclasses.dataclass(frozen=True)
class Settings:
    config: ExperimentConfig
    source: Source
    recipe: Recipe
    params: Mapping[str, Any]  # The recipe's own.
    earlier: Mapping[str, Any]  # `run.json` as it was found. It is empty for a new run.

    @property
    def earlier_flags(self) -> Mapping[str, Any]:
        return dict(self.earlier.get("flags", {}))

    @functools.cached_property
    def reached(self) -> int:
        """The step of the latest checkpoint when this was first asked."""
        return latest_step(self.config.model_dir) or 0

    @property
    def is_frozen(self) -> bool:
        """Whether it trains only a head, on a pretrained image backbone."""
        has_backbone = self.recipe.images is not None and "backbone" in self.params
        return has_backbone and self.params.get("fine_tune") is False

    def stored_params(self) -> dict[str, Any]:
        return {name: each for name, each in self.params.items() if param_reader.is_storable(each)}

    def changes_to_scoring(self) -> set[str]:
        """The settings that ask for another evaluation than the run's own."""
        config, flags = self.config, self.earlier_flags
        if not flags:
            return set()
        changed = {name for name in _SCORING if getattr(config, name) != flags.get(name)}
        if absolute(config.data_dir) == absolute(flags.get("data_dir")):
            changed.discard("data_dir")
        if config.smoke_test and not flags.get("smoke_test"):
            changed.add("smoke_test")
        recorded = param_sources.recorded_in(self.earlier, self.recipe.default_params)
        names = ["precision"] if self.recipe.images else self.params
        return changed | {n for n in names if self.params[n] != recorded.get(n, self.params[n])}

    def needed(self, name: str, command: str) -> Any:
        """One of the recipe's functions."""
        if (function := getattr(self.recipe, name)) is None:
            raise UsageError(f"{command} needs {name}, which {self.source.name} lacks. Define it.")
        return function


@contextlib.contextmanager
def settled(config: ExperimentConfig, *, trains: bool) -> Iterator[Settings]:
    """The recipe stays imported for the block. Nothing is written."""
    earlier = _earlier_run(config, trains)
    if not earlier:
        _check_the_run_is_named(config, trains)
    with settled_after(config, earlier) as settings:
        if trains and settings.earlier_flags.get("deterministic") and not config.deterministic:
            logger.warning("This run began with --deterministic. Pass it again for the same bits.")
        yield settings


@contextlib.contextmanager
def settled_after(config: ExperimentConfig, earlier: Mapping[str, Any]) -> Iterator[Settings]:
    """`earlier` is a `run.json`, or is empty."""
    source = _source(config, earlier)
    with recipe_loader.loaded(config.config or source.name, source) as recipe:
        defaults = recipe.default_params
        entries = param_reader.typed(param_reader.read(config.params), defaults)
        config = param_sources.with_settings_among(entries, config)
        given = entries | param_sources.from_flags(config, entries, defaults, source)
        recorded = param_sources.recorded_in(earlier, defaults)
        param_sources.warn_of_new_defaults(earlier, defaults, recorded, given, source)
        params = defaults | recorded | given
        config = _inherited(config, earlier.get("flags", {}))
        if recipe.images:
            config = _for_images(config, recipe, params, recorded, given, source)
        else:
            _refuse_image_settings(config, source)
        recipe, config = param_sources.with_defaults_among(params, recipe, config)
        yield Settings(config.filled_in(config=source.name), source, recipe, params, earlier)


def absolute(path: str | None) -> str | None:
    """A recipe's `data_dir` may also be a name, or a list, which stays as it is."""
    is_here = path and storage.is_local(path) and (os.path.exists(path) or glob.glob(path))
    return os.path.abspath(path) if path and is_here else path


def latest_step(model_dir: str | None) -> int | None:
    """That of the latest checkpoint, with no download. None if there is no checkpoint."""
    if model_dir is None:
        return None
    known = state_file.named_in_list(model_dir) or checkpoints.checkpoints_of_run(model_dir)
    return (bundle.step_in_name(known[-1]) or 0) if known else None


def _earlier_run(config: ExperimentConfig, trains: bool) -> Mapping[str, Any]:
    if config.model_dir is None:
        return {}
    checkpoints.check_model_dir(config.model_dir)
    earlier = run_file.read(config.model_dir) or {}
    # A try that failed before its first checkpoint must not tie the next to its file's mistakes,
    # or to its choice among our recipes.
    is_a_retry = trains and config.config and earlier.get("history")
    if is_a_retry and names_one_of_ours(config) and config.config == earlier["flags"]["config"]:
        return earlier
    return {} if is_a_retry and latest_step(config.model_dir) is None else earlier


def _check_the_run_is_named(config: ExperimentConfig, trains: bool) -> None:
    """Checkpoints with no `run.json` are hardly of the default data, which is a download."""
    is_new = trains and (config.config or not latest_step(config.model_dir))
    if names_one_of_ours(config) and not (config.data_dir or config.dataset or is_new):
        raise UsageError(
            f"--model_dir must have a run.json, or the flags must say what it would; "
            f"{config.model_dir} has none. Pass --config and --data_dir. For a run's best/, pass "
            "the run's own folder and --checkpoint=best; for a program's folder, run that program."
        )


def names_one_of_ours(config: ExperimentConfig) -> bool:
    """Or names no recipe, which for a new run is our default."""
    return not config.config or (isinstance(config.config, str) and config.config in RECIPES)


def _source(config: ExperimentConfig, earlier: Mapping[str, Any]) -> Source:
    name, root = earlier.get("flags", {}).get("config"), earlier.get("recipe_root")
    if config.config:
        source = recipe_loader.locate(config.config, root if config.config == name else None)
        if name and not source.may_be(Source(name, root)):
            raise _fixed(config, "config", name, source.name)
        return source
    try:
        return recipe_loader.locate(name or DEFAULT_RECIPE, root)
    except UsageError:
        made = "a Recipe made in Python" if name == recipe_loader.FROM_PYTHON else name
        raise UsageError(
            f"{config.model_dir} was trained with {made}, which is not to be found from here. "
            "Pass --config, with where that recipe is now."
        ) from None


def _fixed(config: ExperimentConfig, name: str, earlier: Any, given: Any) -> UsageError:
    return UsageError(
        f"{config.model_dir} holds a run with --{name}={earlier}; received {given}. Use a new "
        "--model_dir, with --init_checkpoint to start from this one's weights."
    )


def _inherited(config: ExperimentConfig, flags: Mapping[str, Any]) -> ExperimentConfig:
    if flags.get("smoke_test"):
        flags = {**flags, "train_steps": None}
    groups: dict[str, list[str]] = {}
    for name, setting in SETTINGS.items():
        value = getattr(config, name)
        if setting.inherited:
            group = name if setting.inherited is True else setting.inherited
            groups.setdefault(group, []).append(name)
            if setting.is_fixed and name in config.given and value != flags.get(name, value):
                raise _fixed(config, name, flags[name], value)
    names = [name for each in groups.values() if config.given.isdisjoint(each) for name in each]
    return config.filled_in(**{name: flags[name] for name in names if name in flags})


def _for_images(
    config: ExperimentConfig,
    recipe: Recipe,
    params: dict[str, Any],
    recorded: Mapping[str, Any],
    given: Mapping[str, Any],
    source: Source,
) -> ExperimentConfig:
    """Completes `params` too."""
    images = recipe.images
    assert images is not None
    for name in given.keys() & param_sources.FLAGS:
        value = given[name]
        if value != 0:  # As a param, a shear or a learning rate may be 0.
            SETTINGS[name].checked(name, value)
        if SETTINGS[name].is_fixed and value != recorded.get(name, value):
            raise _fixed(config, name, recorded[name], value)
    if params.get("fine_tune") and "learning_rate" not in {*recorded, *given}:
        params["learning_rate"] = images.fine_tuning_rate or params["learning_rate"]
    size = config.image_size or images.size
    if size < images.smallest_size:
        raise UsageError(
            f"{source.short_name} needs an --image_size of at least {images.smallest_size}; "
            f"received {size}."
        )
    return config.filled_in(
        image_size=size,
        augment_data=images.augments if config.augment_data is None else config.augment_data,
        **{name: params[name] for name in param_sources.FLAGS if name in params},
    )


def _refuse_image_settings(config: ExperimentConfig, source: Source) -> None:
    for name in sorted(config.given.intersection(_FOR_IMAGES)):
        raise UsageError(
            f"--{name} is for image recipes, and {source.short_name} has input functions of its "
            "own. Give those what they need through --data_dir and --params."
        )
