"""`TFTrainer`, for those who used the class of that name that Ray has removed."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from typing import Any, Self

import keras
import tensorflow as tf

from tpu_trainer import checkpoints
from tpu_trainer.checkpoints import files, listing
from tpu_trainer.common.errors import UsageError, check_positive_integer
from tpu_trainer.jobs.keras_job import Config, KerasJob


class TFTrainer:
    """Trains a compiled Keras 3 model through an estimator, here or on Ray workers.

    Args:
        model_creator: Takes `config`, and returns the compiled model.
        data_creator: Takes `config`, and returns the training and the validation dataset, each of
            global batches of `(x, y)` or `(x, y, sample_weight)`.
        config: Anything. `config["fit_config"]["steps_per_epoch"]` and
            `config["evaluate_config"]["steps"]` end a call before its dataset does.
        num_replicas: Ray workers. One, with no `address` or `use_gpu`, trains in this process.
        model_dir: A folder that every worker sees. By default a temporary one.
        address: `local`, `auto` or `HOST:PORT`, unless Ray is already connected.
    """

    def __init__(
        self,
        model_creator: Callable[[Config], keras.Model],
        data_creator: Callable[[Config], tuple[tf.data.Dataset, tf.data.Dataset]],
        config: Config | None = None,
        num_replicas: int = 1,
        use_gpu: bool = False,
        *,
        model_dir: str | os.PathLike[str] | None = None,
        address: str | None = None,
        max_restarts: int = 3,
    ) -> None:
        check_positive_integer("num_replicas", num_replicas)
        self._config = dict(config or {})
        self.model_dir = os.fspath(model_dir or tempfile.mkdtemp(prefix="tpu-trainer-"))
        self._job = job = KerasJob(model_creator, data_creator, self._config, self.model_dir)
        self._cleanup = contextlib.ExitStack()
        self._call: Callable[..., Any] = lambda method, *given: getattr(job, method)(*given)
        if num_replicas > 1 or address or use_gpu:
            from tpu_trainer.jobs.on_ray import connecting

            connecting.check_installed()
            from tpu_trainer.jobs.on_ray import serving

            workers = serving.served(job, address, num_replicas, use_gpu, max_restarts)
            self._call = self._cleanup.enter_context(workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def train(self) -> dict[str, float]:
        """Trains for an epoch. Returns `train_loss`, and the model's metrics named likewise."""
        steps = self._config.get("fit_config", {}).get("steps_per_epoch")
        scores = self._call(
            "train", steps and checkpoints.latest_global_step(self.model_dir) + steps
        )
        return {f"train_{name}": value for name, value in scores.items()}

    def validate(self) -> dict[str, float]:
        """Returns `validation_loss`, and the model's metrics named likewise."""
        scores = self._call("validate", self._config.get("evaluate_config", {}).get("steps"))
        return {f"validation_{name}": value for name, value in scores.items()}

    def get_model(self) -> keras.Model:
        """A model in this process, with the weights as they are now."""
        return self._job.model()

    def save(self, checkpoint: str | os.PathLike[str]) -> str:
        """Copies the weights, the optimizer's state and the step to a folder, and returns it."""
        latest, folder = _latest_in(self.model_dir), os.fspath(checkpoint)
        if os.path.realpath(folder) != os.path.realpath(self.model_dir):
            listing.write_list(folder, [files.copy(latest, folder)])
        return folder

    def restore(self, checkpoint: str | os.PathLike[str]) -> None:
        """Goes on from a folder that `save` wrote."""
        saved = _latest_in(os.fspath(checkpoint))
        with checkpoints.Lease(self.model_dir, "trainer"):
            if os.path.realpath(checkpoint) != os.path.realpath(self.model_dir):
                listing.put_last(self.model_dir, files.copy(saved, self.model_dir))

    def shutdown(self) -> None:
        """Ends the workers. `get_model` and `save` still work."""
        self._cleanup.close()


def _latest_in(folder: str) -> str:
    latest = checkpoints.latest_checkpoint(folder)
    if latest is None:
        raise UsageError(
            f"There must be a checkpoint in {folder}; it has none. Train and save first."
        )
    return latest
