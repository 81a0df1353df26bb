"""TensorFlow Datasets: a prepared folder, or a name, which is downloaded the first time.

The library is slow to import, so that waits until it is needed.
"""

import functools
import os
import re
from typing import Any

import tensorflow as tf

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.input.examples import Example, Source
from tpu_trainer.input.record_files import RecordFile
from tpu_trainer.input.sources import cifar, files

_FROM_TRAIN_ALONE = ("oxford_flowers102", "cats_vs_dogs")
_EIGHTY_TEN_TEN = ("train[:80%]", "train[80%:90%]", "train[90%:]")
_VERSION = re.compile(r"\d+\.\d+\.\d+")


def recognize(place: str, dataset: str | None) -> Source | None:
    """`place` is a version's folder, or one of those above it."""
    folder = _prepared_folder(place, _name_in_catalog(dataset).split("/") if dataset else [])
    if folder is None:
        return None
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder_from_directory(folder)
    except Exception as error:  # Its JSON and protocol buffer parsers each have their own.
        raise UsageError(
            f"{folder} must be as TensorFlow Datasets prepared it; reading its description failed "
            f"({type(error).__name__}: {error}). Prepare it again."
        ) from None
    return _source(builder, dataset or builder.name)


def open_dataset(dataset: str) -> Source:
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder(_name_in_catalog(dataset))
    except (ValueError, tfds.core.registered.DatasetNotFoundError):
        raise UsageError(
            f"Without --data_dir, --dataset must be in TensorFlow Datasets; received {dataset!r}."
        ) from None
    _check_features(builder)
    if not builder.is_prepared():
        _download(builder)
    return _source(builder, dataset)


def _name_in_catalog(dataset: str) -> str:
    name = cifar.canonical_name(dataset)
    return name.replace("-", "") if name else dataset


def _prepared_folder(place: str, wanted: list[str], depth: int = 3) -> str | None:
    if "dataset_info.json" in files.entries(place):
        return place
    name, _, version = (wanted[0] if wanted else "").partition(":")
    inside = files.subfolders(place) if depth else []
    versions = sorted(filter(_VERSION.fullmatch, inside), key=lambda v: [*map(int, v.split("."))])
    if name in inside:
        rest = [*wanted[1:], version] if version else wanted[1:]
        return _prepared_folder(os.path.join(place, name), rest, depth - 1)
    only = [each for each in inside if each != "downloads"]
    below = versions[-1:] or (only if len(only) == 1 and not wanted else [])
    return _prepared_folder(os.path.join(place, below[0]), [], depth - 1) if below else None


def _check_features(builder: Any) -> None:
    features = list(builder.info.features or ())
    if "image" not in features or "label" not in features:
        raise UsageError(
            f"A data set must have `image` and `label`; {builder.name} has {sorted(features)}."
        )


def _source(builder: Any, dataset: str) -> Source:
    _check_features(builder)
    splits = {
        name: functools.cache(functools.partial(_examples, split))
        for name, split in builder.info.splits.items()
    }
    return Source(
        re.sub(r"[/:]", "_", dataset),
        str(builder.data_dir),
        builder.info.features["label"].names,
        {name: read for name, read in splits.items() if _is_there(builder.info.splits[name])},
        is_shuffled=True,
        usual_splits=_EIGHTY_TEN_TEN if builder.name in _FROM_TRAIN_ALONE else None,
    )


def _is_there(split: Any) -> bool:
    paths = [os.fspath(path) for path in split.filepaths]
    if any(".tfrecord" not in os.path.basename(path) for path in paths):
        raise UsageError(
            f"A data set must be prepared as TFRecords; {paths[0]} is not. Prepare it again with "
            "file_format='tfrecord'."
        )
    missing = [path for path in paths if not tf.io.gfile.exists(path)]
    if missing:
        logger.warning("The %s split is left out: it lacks %s", split.name, some_of(missing, 3))
    return not missing


def _download(builder: Any) -> None:
    logger.info("Downloading %s to %s", builder.name, builder.data_dir)
    try:
        builder.download_and_prepare()
    except Exception as error:  # Each data set has its own code, and its own ways to fail.
        raise UsageError(
            f"Without --data_dir, {builder.name} must be downloaded, which failed "
            f"({type(error).__name__}: {error}). Pass --data_dir, or try `tpu-trainer demo`."
        ) from None


def _examples(split: Any) -> list[Example]:
    examples = [each for path in split.filepaths for each in RecordFile(os.fspath(path)).examples()]
    if len(examples) != split.num_examples:
        raise UsageError(
            f"The {split.name} split must have the {split.num_examples:,} examples that its "
            f"description gives; its files hold {len(examples):,}. Prepare it again."
        )
    return examples
