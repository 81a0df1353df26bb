"""TensorFlow Datasets: a prepared folder, or a name, which is downloaded the first time.

The library is slow to import, so that waits until it is needed.
"""

import functools
import os
import re
from typing import Any

from tpu_trainer.common import bucket_errors, downloads
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.input.examples import Examples, Source
from tpu_trainer.input.record_index import RecordIndex
from tpu_trainer.input.sources import catalog_packages, cifar, files

_FROM_TRAIN_ALONE = ("oxford_flowers102", "cats_vs_dogs")
_EIGHTY_TEN_TEN = ("train[:80%]", "train[80%:90%]", "train[90%:]")
# A community's namespace, as in kubric:movi_a, which the library looks up in Cloud Storage.
_IN_A_BUCKET = re.compile(r"(?!huggingface:)[\w-]+:(?!experimental_latest)[A-Za-z]")
_VERSION = re.compile(r"\d+\.\d+\.\d+")


def recognize(place: str, dataset: str | None, index: RecordIndex) -> Source | None:
    """Opens a prepared data set. `place` is its version folder, or a folder above that."""
    folder = _prepared_folder(place, _name_in_catalog(dataset).split("/") if dataset else [])
    if folder is None:
        return None
    import tensorflow_datasets as tfds

    try:
        builder = tfds.builder_from_directory(folder)
    except Exception as error:  # Its JSON and protocol buffer parsers each have their own.
        raise bucket_errors.behind(error) or UsageError(
            f"{folder} must be as TensorFlow Datasets prepared it; reading its description failed "
            f"({type(error).__name__}: {error}). Prepare it again."
        ) from None
    return _source(builder, dataset or builder.name, index)


def open_dataset(dataset: str, index: RecordIndex) -> Source:
    import tensorflow_datasets as tfds

    if _IN_A_BUCKET.match(dataset):
        raise UsageError(
            f"--dataset must be one of TensorFlow Datasets' own; received {dataset!r}, of a "
            "community's. Pass its prepared folder as --data_dir."
        )
    try:
        builder = tfds.builder(_name_in_catalog(dataset))
    except (ValueError, tfds.core.registered.DatasetNotFoundError):
        raise UsageError(
            f"Without --data_dir, --dataset must be in TensorFlow Datasets; received {dataset!r}."
        ) from None
    _check_features(builder)
    if not builder.is_prepared():
        _download(builder)
    return _source(builder, dataset, index)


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


def _source(builder: Any, dataset: str, index: RecordIndex) -> Source:
    _check_features(builder)
    there = set(files.entries(str(builder.data_dir)))
    splits = {
        name: functools.cache(functools.partial(_examples, split, index))
        for name, split in builder.info.splits.items()
        if _is_there(split, there)
    }
    return Source(
        re.sub(r"[/:]", "_", dataset),
        str(builder.data_dir),
        builder.info.features["label"].names,
        splits,
        is_shuffled=True,
        usual_splits=_EIGHTY_TEN_TEN if builder.name in _FROM_TRAIN_ALONE else None,
    )


def _is_there(split: Any, names: set[str]) -> bool:
    paths = [os.fspath(path) for path in split.filepaths]
    if any(".tfrecord" not in os.path.basename(path) for path in paths):
        raise UsageError(
            f"A data set must be prepared as TFRecords; {paths[0]} is not. Prepare it again with "
            "file_format='tfrecord'."
        )
    missing = [path for path in paths if os.path.basename(path) not in names]
    if missing:
        logger.warning("The %s split is left out: it lacks %s", split.name, some_of(missing, 3))
    return not missing


def _download(builder: Any) -> None:
    import tensorflow_datasets as tfds

    catalog_packages.check_installed(builder)
    logger.info("Downloading %s to %s", builder.name, builder.data_dir)
    from_its_makers = tfds.download.DownloadConfig(try_download_gcs=False)
    try:
        builder.download_and_prepare(download_config=from_its_makers)
    except Exception as error:  # Each data set has its own code, and its own ways to fail.
        raise downloads.failure(
            error,
            f"Without --data_dir, {builder.name} must be downloaded, which failed "
            f"({type(error).__name__}: {error}).",
            "Pass --data_dir, or try `tpu-trainer demo`.",
        ) from None


def _examples(split: Any, index: RecordIndex) -> Examples:
    examples = index.examples([os.fspath(path) for path in split.filepaths])
    if len(examples) != split.num_examples:
        raise UsageError(
            f"The {split.name} split must have the {split.num_examples:,} examples that its "
            f"description gives; its files hold {len(examples):,}. Prepare it again."
        )
    return examples
