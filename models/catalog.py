"""The recipes that `--config` can name. Reading this list does not load TensorFlow."""

import dataclasses
import pkgutil
from collections.abc import Callable
from typing import Any

from tpu_trainer.input.augmentation import Augmentation, PadCropFlip, ShiftFlip


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A `model_fn`, and the defaults of the flags that go with it.

    `model_fn` finds `config`, `classes`, `learning_rate`, `train_steps` and `precision` in its
    `params`.
    """

    module: str
    learning_rate: float
    batch_size: int
    tpu_batch_size: int | None = None
    # One of these two says how long to train.
    train_steps: int | None = None
    epochs: int | None = None
    image_size: int = 32
    smallest_image_size: int = 1
    augmentation: Augmentation | None = None
    augment_by_default: bool = False

    @property
    def model_fn(self) -> Callable[..., Any]:
        found: Callable[..., Any] = pkgutil.resolve_name(f"{self.module}:model_fn")
        return found


_REVNET = Recipe(
    "tpu_trainer.models.revnet.recipe",
    learning_rate=0.1,
    batch_size=100,
    tpu_batch_size=1024,
    train_steps=80_000,
    augmentation=PadCropFlip(padding=2),
    augment_by_default=True,
)

RECIPES = {
    "revnet-38": _REVNET,
    "revnet-110": _REVNET,
    "revnet-164": _REVNET,
    "cifar-cnn": Recipe(
        "tpu_trainer.models.cifar_cnn",
        learning_rate=1e-3,
        batch_size=32,
        epochs=25,
        smallest_image_size=10,
        augmentation=ShiftFlip(fraction=0.1),
    ),
    "small-cnn": Recipe(
        "tpu_trainer.models.small_cnn",
        learning_rate=3e-3,
        batch_size=64,
        epochs=10,
        image_size=28,
        smallest_image_size=4,
        augmentation=ShiftFlip(fraction=0.1),
    ),
}
