"""Recognises a data set from its name, or from what is in its folder."""

import os

import tensorflow as tf

from tpu_trainer.common.errors import UsageError
from tpu_trainer.input.examples import Source
from tpu_trainer.input.sources import cifar, class_folders, files, records

DEFAULT_DATASET = "cifar-10"

_RECOGNIZERS = (records.recognize, cifar.recognize, class_folders.recognize)


def open_source(data_dir: str | None, dataset: str | None) -> Source:
    """Looks in `data_dir/dataset`, then in `data_dir`; without one, asks TensorFlow Datasets."""
    if data_dir is None:
        from tpu_trainer.input.sources import catalog  # Slow to import.

        return catalog.open_dataset(dataset or DEFAULT_DATASET)
    check_data_dir(data_dir)
    for place in _places(data_dir, dataset):
        for recognize in _RECOGNIZERS:
            source = recognize(place, dataset)
            if source is not None:
                cifar.check_class_count(dataset, source)
                return source
    wanted = "a data set" if dataset is None else dataset
    raise UsageError(
        f"--data_dir must hold {wanted}: train/<class>/*.jpg folders, an official CIFAR archive, "
        f"or <dataset>/train.tfrecords. None of these is in {data_dir!r}."
    )


def check_data_dir(data_dir: str) -> None:
    if not tf.io.gfile.exists(data_dir):
        raise UsageError(f"--data_dir must exist; received {data_dir!r}. Check the path.")


def _places(data_dir: str, dataset: str | None) -> list[str]:
    if not tf.io.gfile.isdir(data_dir):
        return [data_dir]
    inside = files.subfolders(data_dir)
    name = dataset or (inside[0] if len(inside) == 1 else DEFAULT_DATASET)
    if name in inside and not class_folders.is_split_folder(name):
        return [os.path.join(data_dir, name), data_dir]
    return [data_dir]
