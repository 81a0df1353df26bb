"""How large a run's batches are, how long it trains, and how often it evaluates."""

import dataclasses
import math

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.devices import Placement
from tpu_trainer.experiment.settings import Settings

SMOKE_TEST_STEPS = 10
_IMAGE_EVAL_BATCH_SIZE = 200
_STEPS_PER_EVAL = 1000


@dataclasses.dataclass(frozen=True)
class BatchSizes:
    train: int
    eval: int


def batch_sizes(settings: Settings, placement: Placement, trains: bool) -> BatchSizes:
    """A given size must divide among the replicas. A default is rounded up until it does."""
    config, defaults, replicas = settings.config, settings.recipe.defaults, placement.replicas
    usual = (placement.is_tpu and defaults.tpu_batch_size) or defaults.batch_size
    usual *= replicas if defaults.batch_is_per_replica else 1

    def settle(name: str, default: int, checked: bool = True) -> int:
        given: int | None = getattr(config, name)
        if given is None:
            return (config.per_replica_batch_size or math.ceil(default / replicas)) * replicas
        if checked and given % replicas:
            raise UsageError(
                f"--{name} must be divisible by the {replicas} replicas; received {given}. "
                f"Use {given + -given % replicas}, or change --num_shards."
            )
        return given

    training = settle("train_batch_size", usual, trains)
    if not settings.recipe.images:
        evaluation = training
    elif defaults.batch_is_per_replica:  # Large images leave a CPU's caches, and gain nothing.
        evaluation = replicas * 8 if placement.kind == "CPU" else usual
    else:
        evaluation = usual if placement.is_tpu else _IMAGE_EVAL_BATCH_SIZE
    return BatchSizes(training, settle("eval_batch_size", evaluation))


def needs_epochs(settings: Settings) -> bool:
    """Whether the schedule depends on how many training examples there are."""
    config, defaults = settings.config, settings.recipe.defaults
    by_length = config.epochs or (defaults.epochs and not config.train_steps)
    return bool(by_length or (defaults.evaluates_each_epoch and not config.steps_per_eval))


def train_steps(settings: Settings, steps_per_epoch: float) -> int:
    """Where this command stops."""
    config, defaults = settings.config, settings.recipe.defaults
    if config.smoke_test:
        return SMOKE_TEST_STEPS
    epochs = config.epochs or defaults.epochs
    if config.train_steps or not epochs:
        return config.train_steps or defaults.train_steps
    least = 1 if config.epochs else _least_steps(settings)
    return max(least, math.ceil(round(epochs * steps_per_epoch, 6)))


def planned_steps(settings: Settings, asked: int) -> int:
    """The length of the learning rate's schedule. A command that stops sooner leaves it alone."""
    config, earlier, reached = settings.config, settings.earlier_flags, settings.reached
    if earlier.get("smoke_test"):
        if reached and not config.smoke_test:
            logger.warning(
                "Continuing from step %d of a smoke test. For a clean run, use a new --model_dir.",
                reached,
            )
        return asked
    plan: int = earlier.get("train_steps") or asked
    if config.smoke_test:
        return plan
    if asked >= plan or not reached:
        return asked
    if config.replan:
        return max(asked, reached)
    logger.warning(
        "This command trains no further than step %s, but the run's plan and its learning rate's "
        "schedule stay at %s steps. --replan shortens them.",
        *(f"{asked:,}", f"{plan:,}"),
    )
    return plan


def steps_per_eval(settings: Settings, steps_per_epoch: float) -> int:
    given = settings.config.steps_per_eval
    if given or not settings.recipe.defaults.evaluates_each_epoch:
        return given or _STEPS_PER_EVAL
    # A frozen backbone's epoch may take less time than its checkpoint.
    return max(1, _least_steps(settings) // 5, math.ceil(steps_per_epoch))


def _least_steps(settings: Settings) -> int:
    images = settings.recipe.images
    return max(1, images.least_frozen_steps if images and settings.is_frozen else 0)
