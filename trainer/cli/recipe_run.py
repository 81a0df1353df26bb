"""Puts a recipe, its data and the devices together as an estimator."""

import os
import platform
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf
from absl.flags import FlagValues

import tpu_trainer
from tpu_trainer import RunConfig, TPUConfig, TPUEstimator, checkpoints, devices
from tpu_trainer.cli import settings
from tpu_trainer.common import storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.input import batches, decoding
from tpu_trainer.input.examples import Source
from tpu_trainer.input.sources import open_source
from tpu_trainer.jobs import records


class RecipeRun:
    """Checks everything that it can when it is made, and writes nothing until `record`."""

    def __init__(self, flags: FlagValues, *, trains: bool, source: Source | None = None) -> None:
        self.flags = flags
        earlier = None
        if flags.model_dir is not None:
            checkpoints.check_model_dir(flags.model_dir)
            earlier = records.read_run(flags.model_dir)
        if earlier is not None:
            settings.inherit(flags, earlier["flags"])
        self._recipe = settings.choose_recipe(flags)
        self._resolver = _resolver(flags)
        self._placement = _placement(flags, self._resolver, may_use_local_tpu=trains)
        self.batch_sizes = settings.batch_sizes(flags, self._recipe, self._placement, trains)
        self._source = source or open_source(flags.data_dir, flags.dataset)
        self._classes = list(self._source.class_names)
        if earlier is not None:
            _check_same_classes(flags.model_dir, earlier["classes"], self._classes)
        self._training_examples = self._source.training_examples() if trains else ()
        self.train_steps = settings.train_steps(
            flags, self._recipe, len(self._training_examples), self.batch_sizes.train
        )
        self.estimator = self._estimator()

    def training_input_fn(self) -> batches.InputFn:
        flags = self.flags
        split = decoding.load(self._training_examples, flags.image_size)
        logger.info(
            "Training %s to step %s at batch %d, on %s images of %d classes from %s.",
            *(flags.config, f"{self.train_steps:,}", self.batch_sizes.train),
            *(f"{len(split):,}", len(self._classes), self._source.location),
        )
        augmentation = self._recipe.augmentation if flags.augment_data else None
        return batches.training_input_fn(split, augmentation, flags.seed)

    def evaluation_input_fn(self) -> batches.InputFn:
        examples = self._source.evaluation_examples()
        return batches.evaluation_input_fn(decoding.load(examples, self.flags.image_size))

    def record(self) -> None:
        """Writes `run.json`."""
        flags = self.flags.flag_values_dict() | {
            "train_steps": self.train_steps,
            "epochs": None,
            "train_batch_size": self.batch_sizes.train,
            "per_replica_batch_size": None,
        }
        if flags["data_dir"] and storage.is_local(flags["data_dir"]):
            flags["data_dir"] = os.path.abspath(flags["data_dir"])
        description = {
            "flags": flags,
            "classes": self._classes,
            "devices": self._placement.devices,
            "replicas": self._placement.replicas,
            "versions": {
                "tpu-trainer": tpu_trainer.__version__,
                "tensorflow": tf.__version__,
                "keras": keras.__version__,
                "python": platform.python_version(),
            },
        }
        records.write_run(self.estimator.model_dir, description)

    def _estimator(self) -> TPUEstimator:
        flags = self.flags
        every = flags.save_checkpoints_steps
        config = RunConfig(
            TPUConfig(flags.iterations_per_loop, self._placement.replicas),
            cluster=self._resolver,
            model_dir=flags.model_dir,
            tf_random_seed=flags.seed,
            **({"save_checkpoints_steps": every} if every else {}),
        )
        params = {
            "config": flags.config,
            "classes": len(self._classes),
            "learning_rate": flags.learning_rate,
            "train_steps": self.train_steps,
            "precision": flags.precision,
        }
        return TPUEstimator(
            self._recipe.model_fn,
            config=config,
            params=params,
            use_tpu=flags.use_tpu,
            train_batch_size=self.batch_sizes.train,
            eval_batch_size=self.batch_sizes.eval,
        )


def _resolver(flags: FlagValues) -> Any:
    """Made only for a TPU that was named, since it asks Google Cloud where that is."""
    name = flags.tpu or (flags.device is None and os.environ.get("TPU_NAME"))
    if not flags.use_tpu or not name:
        return None
    return tf.distribute.cluster_resolver.TPUClusterResolver(
        name, flags.tpu_zone, flags.gcp_project
    )


def _placement(flags: FlagValues, resolver: Any, may_use_local_tpu: bool) -> devices.Placement:
    if flags.use_tpu:
        return devices.tpu_or_fallback(resolver, flags.num_shards, may_use_local_tpu)
    for name in ("tpu", "num_shards"):
        if flags[name].value not in (None, "", 1):
            logger.warning("--%s has no effect with --use_tpu=false, which runs one replica.", name)
    return devices.best_local_device()


def _check_same_classes(model_dir: str, earlier: Sequence[str], now: Sequence[str]) -> None:
    def are_named(classes: Sequence[str]) -> bool:
        return list(classes) != [str(label) for label in range(len(classes))]

    if len(earlier) != len(now) or (are_named(earlier) and are_named(now) and earlier != now):
        differing = sorted(set(earlier) ^ set(now))[:5] or "their order"
        raise UsageError(
            f"{model_dir} holds a run on {len(earlier)} classes, and this data's {len(now)} are "
            f"not the same: they differ in {differing}. Use that data, or a new --model_dir."
        )
