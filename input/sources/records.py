"""`{train,validation,train_all,test}.tfrecords`, the layout of TensorFlow's RevNet example.

Each record has `image`, the raw bytes of a square RGB image with channels first, and `label`.
Beside the files that we write, `dataset.json` names the classes.
"""

import contextlib
import functools
import math
import os
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError

from tpu_trainer.common import json_files, tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.input.examples import Example, Pixels, Source, Split
from tpu_trainer.input.sources import cifar, files

SPLITS = ("train", "validation", "train_all", "test")
FORMAT_VERSION = 1
_DESCRIPTION = "dataset.json"
_MOST_CLASSES = 100_000


def split_path(folder: str, split: str) -> str:
    return os.path.join(folder, f"{split}.tfrecords")


def recognize(folder: str, dataset: str | None) -> Source | None:
    splits = {
        split: functools.cache(functools.partial(read_split, split_path(folder, split)))
        for split in SPLITS
        if tf.io.gfile.exists(split_path(folder, split))
    }
    if not splits:
        return None
    name = dataset or files.base_name(folder)
    description = json_files.read(os.path.join(folder, _DESCRIPTION), FORMAT_VERSION, "class_names")
    if description:
        return Source(name, folder, description["class_names"], splits)
    count = cifar.CLASS_COUNTS.get(cifar.canonical_name(name) or "")
    if count is None:
        labels = (example.label for read in splits.values() for example in read())
        count = min(max(labels, default=0) + 1, _MOST_CLASSES)
    return Source(name, folder, [str(label) for label in range(count)], splits)


def read_split(path: str) -> list[Example]:
    examples = []
    for index, record in enumerate(_records(path)):
        name = f"{path}, record {index}"
        image, label = _parse(name, record)
        examples.append(Example(name, label, image.view))
    return examples


def write_split(path: str, parts: Sequence[Split]) -> None:
    with tf.io.TFRecordWriter(path) as writer:
        for part in parts:
            for image, label in zip(part.images, part.labels.tolist(), strict=True):
                example = tf.train.Example()
                features = example.features.feature
                features["image"].bytes_list.value.append(image.transpose(2, 0, 1).tobytes())
                features["label"].int64_list.value.append(label)
                writer.write(example.SerializeToString(deterministic=True))


def write_description(folder: str, class_names: Sequence[str]) -> None:
    path = os.path.join(folder, _DESCRIPTION)
    json_files.write(path, FORMAT_VERSION, {"class_names": list(class_names)})


def _records(path: str) -> Iterator[bytes]:
    offset = 0
    with contextlib.suppress(tf.errors.DataLossError):
        for record in tf_internals.read_records(path):
            yield record
            offset += len(record) + 16  # A length, and a checksum each for it and the record.
    # TensorFlow takes a file that is cut within a record's header to have ended.
    if offset != tf.io.gfile.stat(path).length:
        raise UsageError(
            f"{path} must be a whole, uncompressed TFRecord file; it is damaged at offset "
            f"{offset}. Copy or convert it again."
        )


def _parse(name: str, record: bytes) -> tuple[Pixels, int]:
    try:
        features = tf.train.Example.FromString(record).features.feature
    except DecodeError:
        raise UsageError(f"Each record must be a tf.train.Example; {name} is not.") from None
    present = sorted(features)
    images, labels = features["image"].bytes_list.value, features["label"].int64_list.value
    if len(images) != 1 or len(labels) != 1:
        raise UsageError(
            f"Each record must have one `image` of bytes and one int64 `label`; {name} has "
            f"{present}. Write the files with `tpu-trainer data convert`."
        )
    side = math.isqrt(len(images[0]) // 3)
    if not side or len(images[0]) != 3 * side * side:
        raise UsageError(
            f"`image` must be the raw bytes of a square RGB image, 3,072 for 32 px; {name} has "
            f"{len(images[0])}. Write the files with `tpu-trainer data convert`."
        )
    return np.frombuffer(images[0], np.uint8).reshape(3, side, side).transpose(1, 2, 0), labels[0]
