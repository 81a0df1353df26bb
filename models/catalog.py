"""The recipes that `--config` can name. Reading this list does not load TensorFlow."""

import dataclasses
import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpu_trainer.input.augmentation import Augmentation


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A module with a `model_fn` and an `augmentation`, and the defaults of their flags.

    Both functions get `params`: `config`, `classes`, `learning_rate`, `train_steps`, `precision`,
    and the recipe's `own_flags`.
    """

    module: str
    learning_rate: float
    batch_size: int
    batch_is_per_replica: bool = False
    tpu_batch_size: int | None = None
    # One of these two says how long to train.
    train_steps: int | None = None
    epochs: int | None = None
    image_size: int = 32
    smallest_image_size: int = 1
    augment_by_default: bool = False
    early_stopping: bool = False
    evaluates_each_epoch: bool = False
    own_flags: tuple[str, ...] = ()
    backbone: str | None = None  # The default of --backbone.
    architecture: str = ""  # The network that Keras weights are taken to be of.
    # If its backbone is frozen unless --fine_tune is given: the rate then, and otherwise the
    # fewest steps in which its head can learn.
    fine_tuning_rate: float | None = None
    least_frozen_steps: int = 0

    @property
    def model_fn(self) -> Callable[..., Any]:
        found: Callable[..., Any] = importlib.import_module(self.module).model_fn
        return found

    def augmentation(self, params: Mapping[str, Any]) -> "Augmentation":
        found: Augmentation = importlib.import_module(self.module).augmentation(params)
        return found


_REVNET = Recipe(
    "tpu_trainer.models.revnet.recipe",
    learning_rate=0.1,
    batch_size=100,
    tpu_batch_size=1024,
    train_steps=80_000,
    augment_by_default=True,
    own_flags=("reversible",),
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
    ),
    "small-cnn": Recipe(
        "tpu_trainer.models.small_cnn",
        learning_rate=3e-3,
        batch_size=64,
        epochs=10,
        image_size=28,
        smallest_image_size=4,
    ),
    "resnet50-transfer": Recipe(
        "tpu_trainer.models.transfer",
        learning_rate=1e-3,
        batch_size=64,
        batch_is_per_replica=True,
        epochs=10,
        image_size=224,
        smallest_image_size=32,
        evaluates_each_epoch=True,
        own_flags=("backbone", "fine_tune"),
        backbone="microsoft/resnet-50",
        architecture="resnet50",
        fine_tuning_rate=0.002,
        least_frozen_steps=1000,
    ),
    "xception-cassava": Recipe(
        "tpu_trainer.models.xception",
        learning_rate=1e-3,
        batch_size=16,
        batch_is_per_replica=True,
        epochs=10,
        image_size=512,
        smallest_image_size=71,
        augment_by_default=True,
        early_stopping=True,
        evaluates_each_epoch=True,
        own_flags=("backbone", "shear"),
        backbone="imagenet",
        architecture="xception",
    ),
}
