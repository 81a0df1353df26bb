"""`revnet.cifar_input.get_ds_from_tfrecords`."""

import functools

import tensorflow as tf

from tpu_trainer import UnsupportedError, UsageError
from tpu_trainer.input import batches, tables
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.sources import open_source
from tpu_trainer.input.splits import Splits
from tpu_trainer.models.revnet import recipe


def get_ds_from_tfrecords(
    data_dir: str,
    split: str,
    data_aug: bool = True,
    batch_size: int = 100,
    epochs: int | None = None,
    shuffle: bool = True,
    data_format: str = "channels_last",
    prefetch: int = 0,
) -> tf.data.Dataset:
    """Full batches of standardised images and their labels. Our input prefetches by itself."""
    if data_format != "channels_last":
        raise UnsupportedError(f"data_format must be channels_last; received {data_format!r}.")
    if data_aug and not shuffle:
        raise UnsupportedError("data_aug needs shuffle=True; received False.")
    examples, params = _load(data_dir, split), {"batch_size": batch_size}
    if shuffle:
        dataset = batches.training_input_fn(
            examples, recipe.augmentation({}) if data_aug else None
        )(params)
        dataset = dataset.take(epochs * len(examples.labels) // batch_size if epochs else -1)
    else:
        dataset = batches.evaluation_input_fn(examples)(params)
        dataset = dataset.take(len(examples.labels) // batch_size).repeat(epochs)
    return dataset.map(
        lambda features, labels: (tf.image.per_image_standardization(features["image"]), labels)
    )


@functools.cache
def _load(data_dir: str, split: str) -> tables.InMemory:
    source = open_source(data_dir, None)
    if split not in source.splits and split != "train_all":
        raise UsageError(
            f"{data_dir} must have a {split} split; it has {', '.join(source.splits)}."
        )
    examples = source.examples(split) if split in source.splits else Splits(source).training
    return tables.load(examples, Framing(recipe.images.size))
