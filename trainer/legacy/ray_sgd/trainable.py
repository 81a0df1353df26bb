"""`ray.util.sgd.tf.TFTrainable`, which gives a `TFTrainer` to Ray Tune."""

from collections.abc import Mapping
from typing import Any

from ray import tune

from tpu_trainer.legacy.ray_sgd.trainer import TFTrainer


class TFTrainable(tune.Trainable):
    """An iteration trains for an epoch, and validates.

    Its config has `model_creator`, `data_creator`, `trainer_config`, `num_replicas` and `use_gpu`.
    """

    def setup(self, config: Mapping[str, Any]) -> None:
        self._trainer = TFTrainer(
            config["model_creator"],
            config["data_creator"],
            config.get("trainer_config"),
            config.get("num_replicas", 1),
            config.get("use_gpu", False),
        )

    def step(self) -> dict[str, float]:
        return self._trainer.train() | self._trainer.validate()

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._trainer.save(checkpoint_dir)

    def load_checkpoint(self, checkpoint: str) -> None:
        self._trainer.restore(checkpoint)

    def cleanup(self) -> None:
        self._trainer.shutdown()
