"""Whatever `predict` is pointed at: image files, folders of them, or TFRecords."""

import os
from collections.abc import Sequence

import tensorflow as tf

from tpu_trainer.common.errors import UsageError
from tpu_trainer.input.examples import Example
from tpu_trainer.input.sources import files, layout, records


def examples_at(paths: Sequence[str]) -> list[Example]:
    """In the order given, and within a folder in order of name."""
    examples = []
    for path in paths:
        found = _examples_at(path)
        if not found:
            raise UsageError(f"{path} must hold images or TFRecords; it has none. Check the path.")
        examples += found
    return examples


def _examples_at(path: str) -> list[Example]:
    if not tf.io.gfile.exists(path):
        raise UsageError(f"What is to be predicted must exist; received {path!r}. Check the path.")
    if not tf.io.gfile.isdir(path):
        if records.is_record_file(path):
            return list(records.reader_of([path])())
        return [layout.file_example(*os.path.split(path))]
    record_files = [name for name in files.entries(path) if records.is_record_file(name)]
    if record_files:
        return list(records.reader_of([os.path.join(path, name) for name in record_files])())
    return [layout.file_example(path, image) for image in layout.images_under(path)]
