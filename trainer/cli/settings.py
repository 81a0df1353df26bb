"""Settles each setting of a recipe's run: from the flags, else `run.json`, else the recipe."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from absl.flags import FlagValues

from tpu_trainer.cli.flags import DEFAULT_RECIPE
from tpu_trainer.common.errors import UsageError
from tpu_trainer.devices import Placement
from tpu_trainer.models.catalog import RECIPES, Recipe

# A later command inherits these from the run in its model_dir, unless it gives one of the group.
_INHERITED = (
    ("config",),
    ("data_dir", "dataset"),
    ("image_size",),
    ("train_steps", "epochs"),
    ("train_batch_size", "per_replica_batch_size"),
    ("learning_rate",),
    ("augment_data",),
    ("precision",),
    ("seed",),
)
_EVAL_BATCH_SIZE = 200


@dataclasses.dataclass(frozen=True)
class BatchSizes:
    train: int
    eval: int


def inherit(flags: FlagValues, earlier: Mapping[str, Any]) -> None:
    """Fills in flags from those that `run.json` recorded."""
    for name in ("config", "image_size"):
        if flags[name].value is not None and flags[name].value != earlier.get(
            name, flags[name].value
        ):
            raise UsageError(
                f"{flags.model_dir} holds a run with --{name}={earlier[name]}; received "
                f"{flags[name].value}. Use a new --model_dir."
            )
    for group in _INHERITED:
        if all(flags[name].using_default_value for name in group):
            for name in group:
                setattr(flags, name, earlier.get(name, flags[name].value))


def choose_recipe(flags: FlagValues) -> Recipe:
    """Also fills in those of the recipe's defaults that depend on nothing else."""
    flags.config = flags.config or DEFAULT_RECIPE
    recipe = RECIPES[flags.config]
    flags.image_size = flags.image_size or recipe.image_size
    flags.learning_rate = flags.learning_rate or recipe.learning_rate
    if flags.augment_data is None:
        flags.augment_data = recipe.augment_by_default
    if flags.image_size < recipe.smallest_image_size:
        raise UsageError(
            f"{flags.config} needs an --image_size of at least {recipe.smallest_image_size}; "
            f"received {flags.image_size}."
        )
    return recipe


def batch_sizes(
    flags: FlagValues, recipe: Recipe, placement: Placement, trains: bool
) -> BatchSizes:
    """A given size must divide among the replicas. A default is rounded up until it does."""
    replicas = placement.replicas
    usual = (placement.is_tpu and recipe.tpu_batch_size) or recipe.batch_size

    def settle(name: str, default: int, checked: bool = True) -> int:
        given: int | None = flags[name].value
        if given is None:
            each: int = flags.per_replica_batch_size or math.ceil(default / replicas)
            return each * replicas
        if checked and given % replicas:
            raise UsageError(
                f"--{name} must be divisible by the {replicas} replicas; received {given}. "
                f"Use {given + -given % replicas}, or change --num_shards."
            )
        return given

    evaluation = usual if placement.is_tpu else _EVAL_BATCH_SIZE
    return BatchSizes(
        settle("train_batch_size", usual, trains), settle("eval_batch_size", evaluation)
    )


def train_steps(flags: FlagValues, recipe: Recipe, examples: int, batch_size: int) -> int:
    steps = flags.train_steps or (None if flags.epochs else recipe.train_steps)
    return int(
        steps or math.ceil(round((flags.epochs or recipe.epochs or 1) * examples / batch_size, 6))
    )
