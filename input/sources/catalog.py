"""Data sets from TensorFlow Datasets, which downloads one the first time that it is named."""

import functools
from typing import Any

import tensorflow as tf
import tensorflow_datasets as tfds

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.input.examples import Example, Source
from tpu_trainer.input.sources import cifar


def open_dataset(dataset: str) -> Source:
    name = (cifar.canonical_name(dataset) or dataset).replace("cifar-", "cifar")
    try:
        builder = tfds.builder(name)
    except (ValueError, tfds.core.registered.DatasetNotFoundError):
        raise UsageError(
            f"Without --data_dir, --dataset must be in TensorFlow Datasets; received {dataset!r}."
        ) from None
    features = builder.info.features
    if "image" not in features or "label" not in features:
        raise UsageError(
            f"A data set must have `image` and `label`; {name} has {sorted(features)}."
        )
    if not builder.is_prepared():
        _download(builder)
    splits = {
        split: functools.partial(_examples, builder, split)
        for split in ("train", "validation", "test")
        if split in builder.info.splits
    }
    return Source(dataset, str(builder.data_dir), builder.info.features["label"].names, splits)


def _download(builder: Any) -> None:
    logger.info("Downloading %s to %s", builder.name, builder.data_dir)
    try:
        builder.download_and_prepare()
    except Exception as error:  # Each data set has its own code, and its own ways to fail.
        raise UsageError(
            f"Without --data_dir, {builder.name} must be downloaded, which failed "
            f"({type(error).__name__}: {error}). Pass --data_dir, or try `tpu-trainer demo`."
        ) from None


def _examples(builder: Any, split: str) -> list[Example]:
    with tf_internals.eager():
        dataset = builder.as_dataset(split, decoders={"image": tfds.decode.SkipDecoding()})
        pairs = dataset.map(
            tf.autograph.experimental.do_not_convert(lambda each: (each["image"], each["label"]))
        )
        return [
            Example(
                f"{builder.name}, {split} image {index}",
                int(label),
                functools.partial(bytes, image),
            )
            for index, (image, label) in enumerate(pairs.as_numpy_iterator())
        ]
