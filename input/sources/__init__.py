"""Recognises a data set from its name, or from what is in its folder."""

import dataclasses
import functools
import os
from collections.abc import Callable

from tpu_trainer.common import storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.input.examples import Source, warn_of
from tpu_trainer.input.record_index import RecordIndex
from tpu_trainer.input.sources import (
    catalog,
    cifar,
    class_folders,
    files,
    image_files,
    label_csv,
    layout,
    records,
    sample,
    unlabelled,
)
from tpu_trainer.input.sources.image_files import Rules

DEFAULT_DATASET = "cifar-10"


def open_source(
    data_dir: str | None,
    dataset: str | None,
    index: RecordIndex | None = None,
    rules: Rules = Rules.BY_CONTENT,
) -> Source:
    """Looks in `data_dir/dataset`, then in `data_dir`; without one, asks TensorFlow Datasets.

    It warns of whatever is there and is not read.
    """
    if data_dir is None and dataset == sample.NAME:
        return sample.open_sample()
    if data_dir is None:
        return catalog.open_dataset(dataset or DEFAULT_DATASET, index or RecordIndex())
    source = find_source(data_dir, dataset, index, rules)
    if source is None:
        raise UsageError(
            f"--data_dir must hold {dataset or 'a data set'}: <class>/*.jpg folders, images and a "
            "train.csv, TFRecords, a prepared TensorFlow Datasets folder or an official CIFAR "
            f"archive. None of these is in {data_dir!r}."
        )
    warn_of(source.left_out)
    return source


def find_source(
    data_dir: str,
    dataset: str | None,
    index: RecordIndex | None = None,
    rules: Rules = Rules.BY_CONTENT,
) -> Source | None:
    check_data_dir(data_dir)
    index = index or RecordIndex()
    recognizers: list[Callable[[str, str | None], Source | None]] = [
        functools.partial(catalog.recognize, index=index),
        functools.partial(records.recognize, index=index),
        cifar.recognize,
        functools.partial(label_csv.recognize, rules=rules),
        functools.partial(class_folders.recognize, rules=rules),
    ]
    for place in _places(data_dir, dataset):
        for recognize in recognizers:
            source = recognize(place, dataset)
            if source is not None:
                cifar.check_class_count(dataset, source)
                return _with_loose_test_images(source, place)
    return None


def check_data_dir(data_dir: str) -> None:
    if not storage.exists(data_dir):
        raise UsageError(f"--data_dir must exist; received {data_dir!r}. Check the path.")


def _with_loose_test_images(source: Source, place: str) -> Source:
    """Adds an unlabelled test folder to `source`, for `predict`."""
    if source.unlabelled or "test" in source.splits:
        return source
    for name in files.subfolders(place):
        folder = os.path.join(place, name)
        if layout.split_of_folder(name) == "test" and _has_images(folder):
            inside = os.path.join(folder, "")
            rest = {
                path: why for path, why in source.left_out.items() if not path.startswith(inside)
            }
            read = functools.cache(functools.partial(unlabelled.images_in, folder))
            return dataclasses.replace(source, unlabelled=read, left_out=rest)
    return source


def _has_images(folder: str) -> bool:
    by_suffix = any(map(image_files.has_image_suffix, image_files.walk(folder)))
    return by_suffix or bool(image_files.survey(folder).images)


def _places(data_dir: str, dataset: str | None) -> list[str]:
    if not storage.is_folder(data_dir):
        return [data_dir]
    inside = files.subfolders(data_dir)
    name = dataset or (inside[0] if len(inside) == 1 else DEFAULT_DATASET)
    if name in inside and not layout.split_of_folder(name):
        places = [os.path.join(data_dir, name), data_dir]
        # A label CSV beside a lone folder of images describes that folder.
        return places[::-1] if label_csv.csv_files_in(data_dir) and not dataset else places
    return [data_dir]
