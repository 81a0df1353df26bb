"""What a recipe's module may declare beside its functions. Neither class loads TensorFlow."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Defaults:
    """As a recipe's `defaults`, what it trains with where no flag says otherwise.

    Args:
        batch_size: Over all replicas, unless `batch_is_per_replica`.
        batch_is_per_replica: Whether more replicas make a larger batch.
        tpu_batch_size: Takes the place of `batch_size` on a TPU.
        train_steps: Where training ends.
        epochs: Takes the place of `train_steps`.
        early_stopping: Whether `--early_stopping` is on.
        evaluates_each_epoch: Instead of every 1,000 steps.
    """

    batch_size: int = 32
    batch_is_per_replica: bool = False
    tpu_batch_size: int | None = None
    train_steps: int = 1000
    epochs: float | None = None
    early_stopping: bool = False
    evaluates_each_epoch: bool = False


@dataclasses.dataclass(frozen=True)
class Images:
    """As a recipe's `images`, it takes the place of input functions: `--data_dir` has images.

    `model_fn` then gets `features["image"]` and `params["classes"]`, and ends with the specs of
    `models.classification`. `--augment_data` uses the module's `augmentation(params)`.

    Args:
        size: The default of `--image_size`.
        smallest_size: The least that the network can take.
        augments: The default of `--augment_data`.
        architecture: The network that a `params["backbone"]` of Keras weights is taken to be.
        fine_tuning_rate: The default learning rate when `params["fine_tune"]` is true.
        least_frozen_steps: When it is false, the fewest steps in which the head can learn.
    """

    size: int = 32
    smallest_size: int = 1
    augments: bool = False
    architecture: str = ""
    fine_tuning_rate: float | None = None
    least_frozen_steps: int = 0
