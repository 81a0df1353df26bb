"""Puts a recipe, its settings and the devices together as an estimator."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any

from tpu_trainer import RunConfig, TPUConfig, checkpoints, devices
from tpu_trainer.bootstrap import cluster, runtime
from tpu_trainer.checkpoints import bundle
from tpu_trainer.common import storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.devices import joined, tpu
from tpu_trainer.estimator.running import parameter_servers
from tpu_trainer.experiment import schedule
from tpu_trainer.experiment.config import ExperimentConfig
from tpu_trainer.experiment.images.image_set import ImageSet
from tpu_trainer.experiment.recipe_estimator import RecipeEstimator
from tpu_trainer.experiment.settings import Settings, latest_step, settled
from tpu_trainer.models.summary import SummaryHook


class Run:
    """Checks everything that it can when it is made, and writes nothing."""

    def __init__(self, settings: Settings, *, trains: bool) -> None:
        self.settings = settings
        self.config = config = settings.config
        self.trains = trains
        self.workers = joined()
        self._resolver = _resolver(config, trains)
        self.placement = _placement(config, self._resolver)
        self.batch_sizes = schedule.batch_sizes(settings, self.placement, trains)
        self.images = ImageSet(settings, trains) if settings.recipe.images else None
        # A smoke test in a real run's folder leaves that run's records as they are.
        self.is_a_guest = bool(
            config.smoke_test and settings.earlier and not settings.earlier_flags.get("smoke_test")
        )
        epoch = 0.0
        if trains and schedule.needs_epochs(settings):
            epoch = self._train_examples() / self.batch_sizes.train
        self.train_steps = self.planned_steps = schedule.train_steps(settings, epoch)
        self.init_checkpoint = None
        if trains:
            self.planned_steps, self.init_checkpoint = self.workers.broadcast_from_chief(
                lambda: (schedule.planned_steps(settings, self.train_steps), _first_weights(config))
            )
        self.steps_per_eval = schedule.steps_per_eval(settings, epoch)
        self.summary = SummaryHook()
        self.estimator = self._estimator(settings.recipe.model_fn, config.model_dir)
        self.model_dir = self.estimator.model_dir

    def variant(
        self, rate_factor: float = 1, model_fn: Callable[..., Any] | None = None
    ) -> RecipeEstimator:
        """An estimator for the same folder, under the same lease."""
        if rate_factor == 1 and model_fn is None:
            return self.estimator
        model_fn = model_fn or self.settings.recipe.model_fn
        other = self._estimator(model_fn, self.model_dir, rate_factor)
        other.join(self.estimator)
        return other

    def _train_examples(self) -> int:
        if self.images:
            return len(self.images.splits.training)
        settings = self.settings
        count = settings.recipe.train_examples
        if callable(count):
            count = count({**settings.params, "data_dir": self.config.data_dir})
        if not isinstance(count, numbers.Integral) or int(count) < 1:
            raise UsageError(
                f"To count in epochs, {settings.source.short_name} must define train_examples, as "
                f"a positive integer or a function of params; it has {count!r}. Define it, or "
                "use --train_steps."
            )
        return int(count)

    def _estimator(
        self, model_fn: Callable[..., Any], model_dir: str | None, rate_factor: float = 1
    ) -> RecipeEstimator:
        config = self.config
        run_config = RunConfig(
            TPUConfig(config.iterations_per_loop, self.placement.replicas),
            cluster=self._resolver,
            tf_random_seed=config.seed,
        ).replace(save_checkpoints_steps=config.save_checkpoints_steps)
        if model_dir is not None:  # The flag overrides TF_CONFIG's.
            run_config = run_config.replace(model_dir=model_dir)
        params = model_params(self.settings, self.planned_steps)
        if self.images:
            params |= self.images.params()
        if rate_factor != 1:
            params["learning_rate"] *= rate_factor
        return RecipeEstimator(
            model_fn,
            config=run_config,
            params=params,
            use_tpu=config.use_tpu,
            train_batch_size=self.batch_sizes.train,
            eval_batch_size=self.batch_sizes.eval,
            predict_batch_size=self.batch_sizes.eval,
            init_checkpoint=self.init_checkpoint,
            continues_input=self.images is None,  # Our images' position is the global step.
        )


@contextlib.contextmanager
def opened(config: ExperimentConfig, *, trains: bool) -> Iterator[Run]:
    if trains and cluster.current().task_type == cluster.TaskType.PS:
        parameter_servers.idle(config.model_dir, config.train_steps)
    with settled(config, trains=trains) as settings:
        yield Run(settings, trains=trains)


def model_params(settings: Settings, train_steps: int) -> dict[str, Any]:
    """What a recipe's functions get, before the estimator adds `batch_size`."""
    return {**settings.params, "data_dir": settings.config.data_dir, "train_steps": train_steps}


def _first_weights(config: ExperimentConfig) -> str | None:
    """The checkpoint that `--init_checkpoint` names, if the run has none of its own."""
    given = config.init_checkpoint
    if given is None:
        return None
    if latest_step(config.model_dir) is not None:
        logger.info("--init_checkpoint is not read, since the run has checkpoints of its own.")
        return None
    is_a_folder = storage.is_folder(given)
    found = checkpoints.latest_checkpoint(given) if is_a_folder else given.removesuffix(".index")
    if found is None or not bundle.is_visible(found):
        raise UsageError(
            "--init_checkpoint must be a checkpoint, such as runs/a/model.ckpt-100, or a folder "
            f"that has one; {given!r} is neither. Check the path."
        )
    if damage := bundle.damage_of(found):
        raise UsageError(f"--init_checkpoint must be whole; {found} is not ({damage}).")
    return found


def _resolver(config: ExperimentConfig, trains: bool) -> Any:
    """Made only for a TPU that was named, since it asks Google Cloud where that is."""
    name = config.tpu or (trains and config.device is None and runtime.tpu_in_environment())
    if not (config.use_tpu and name):
        return None
    return tpu.resolve(name, config.tpu_zone, config.gcp_project)


def _placement(config: ExperimentConfig, resolver: Any) -> devices.Placement:
    if joined().count > 1:
        return devices.on_workers(joined(), config.num_shards)
    if config.use_tpu:
        return devices.tpu_or_fallback(resolver, config.num_shards)
    for name in ("tpu", "num_shards"):
        if getattr(config, name) not in (None, "", 1):
            logger.warning("--%s has no effect with --use_tpu=false, which runs one replica.", name)
    return devices.best_local_device()
