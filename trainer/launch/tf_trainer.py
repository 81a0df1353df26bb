"""`TFTrainer`, for those who used the class of that name that Ray has removed."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from typing import Any, Self

import tensorflow as tf

from tpu_trainer import checkpoints
from tpu_trainer.checkpoints import bundle, state_file
from tpu_trainer.common.errors import UsageError, check_positive_integer
from tpu_trainer.launch.keras_job import Config, KerasJob


class TFTrainer:
    """Trains a compiled Keras 3 or tf-keras model, in this process or on Ray workers.

    It replaces the class of this name that Ray has removed. The model trains through an
    `Estimator`, so Keras callbacks and an overridden `train_step` are not run. Use it as a context
    manager, or call `shutdown`.

    Args:
        model_creator: Takes `config`, and returns the compiled model.
        data_creator: Takes `config`, and returns the training and the validation dataset. Each has
            global batches of `(x, y)` or `(x, y, sample_weight)`.
        config: A dictionary for the two creators. `config["fit_config"]["steps_per_epoch"]` and
            `config["evaluate_config"]["steps"]` end a call before its dataset does.
        num_replicas: The number of Ray workers. One, with no `address` or `use_gpu`, trains in this
            process.
        use_gpu: Whether each worker reserves a GPU.
        model_dir: A folder that every worker can see. By default a temporary one.
        address: The Ray cluster: `local`, `auto` or `HOST:PORT`. It is not used if Ray is already
            connected.
        max_restarts: How many times to restart the workers after one is lost.
        verbose: Whether `train` and `validate` also print what they return.

    Raises:
        UsageError: If Ray is needed and is not installed, or the cluster has too few resources.

    Example:
        def model_creator(config):
            model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            return model

        def data_creator(config):
            x = np.random.rand(256, 4).astype("float32")
            batches = tf.data.Dataset.from_tensor_slices((x, x.sum(1))).batch(32)
            return batches, batches

        with TFTrainer(model_creator, data_creator) as trainer:
            print(trainer.train(), trainer.validate())
    """

    def __init__(
        self,
        model_creator: Callable[[Config], Any],
        data_creator: Callable[[Config], tuple[tf.data.Dataset, tf.data.Dataset]],
        config: Config | None = None,
        num_replicas: int = 1,
        use_gpu: bool = False,
        *,
        model_dir: str | os.PathLike[str] | None = None,
        address: str | None = None,
        max_restarts: int = 3,
        verbose: bool = False,
    ) -> None:
        check_positive_integer("num_replicas", num_replicas)
        self._verbose = verbose
        self._config = dict(config or {})
        self.model_dir = os.fspath(model_dir or tempfile.mkdtemp(prefix="tpu-trainer-"))
        self._job = job = KerasJob(model_creator, data_creator, self._config, self.model_dir)
        self._cleanup = contextlib.ExitStack()
        self._call: Callable[..., Any] = lambda method, *given: getattr(job, method)(*given)
        if num_replicas > 1 or address or use_gpu:
            from tpu_trainer.launch.on_ray import connection

            connection.check_installed()
            from tpu_trainer.launch.on_ray import remote_object

            workers = remote_object.served(job, address, num_replicas, use_gpu, max_restarts)
            self._call = self._cleanup.enter_context(workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def train(self) -> dict[str, float]:
        """Trains for one epoch.

        Returns:
            `train_loss`, and each of the model's metrics as `train_<name>`, over the chief's shard.
        """
        steps = self._config.get("fit_config", {}).get("steps_per_epoch")
        scores = self._call(
            "train", steps and checkpoints.latest_global_step(self.model_dir) + steps
        )
        return self._report("train", scores)

    def validate(self) -> dict[str, float]:
        """Evaluates on the validation dataset, on the chief.

        Returns:
            `validation_loss`, and each of the model's metrics as `validation_<name>`.
        """
        scores = self._call("validate", self._config.get("evaluate_config", {}).get("steps"))
        return self._report("validation", scores)

    def get_model(self) -> Any:
        """Returns a new Keras model in this process, with the current weights."""
        return self._job.model()

    def save(self, checkpoint: str | os.PathLike[str]) -> str:
        """Copies the weights, the optimizer's state and the step to a folder, and returns it.

        Args:
            checkpoint: The folder.

        Raises:
            UsageError: If nothing has been trained yet.
        """
        latest, folder = _latest_in(self.model_dir), os.fspath(checkpoint)
        if os.path.realpath(folder) != os.path.realpath(self.model_dir):
            state_file.write_list(folder, [bundle.copy(latest, folder)])
        return folder

    def restore(self, checkpoint: str | os.PathLike[str]) -> None:
        """Makes training continue from a saved state.

        Args:
            checkpoint: A folder that `save` wrote.

        Raises:
            UsageError: If it has no checkpoint.
        """
        saved = _latest_in(os.fspath(checkpoint))
        with checkpoints.Lease(self.model_dir, "trainer"):
            if os.path.realpath(checkpoint) != os.path.realpath(self.model_dir):
                state_file.put_last(self.model_dir, bundle.copy(saved, self.model_dir))

    def shutdown(self) -> None:
        """Ends the workers. `get_model` and `save` still work."""
        self._cleanup.close()

    def _report(self, prefix: str, scores: dict[str, float]) -> dict[str, float]:
        named = {f"{prefix}_{name}": value for name, value in scores.items()}
        if self._verbose:
            print(" - ".join(f"{name}: {value:.4g}" for name, value in named.items()))
        return named


def _latest_in(folder: str) -> str:
    latest = checkpoints.latest_checkpoint(folder)
    if latest is None:
        raise UsageError(
            f"There must be a checkpoint in {folder}; it has none. Train and save first."
        )
    return latest
