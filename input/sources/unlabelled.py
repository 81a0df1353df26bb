"""Finds the inputs of `predict`: image files, folders of them, or TFRecords."""

import os
from collections.abc import Sequence

from tpu_trainer.common import storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import some_of
from tpu_trainer.input.examples import Examples, join, warn_of
from tpu_trainer.input.record_index import RecordIndex
from tpu_trainer.input.sources import files, image_files, records


def examples_at(paths: Sequence[str]) -> Examples:
    """In the order given, and within a folder in order of name."""
    examples: Examples = ()
    for path in paths:
        found = _examples_at(path)
        if not found:
            others = some_of(list(image_files.walk(path)), 3)
            raise UsageError(
                f"{path} must hold images or TFRecords; it has "
                f"{f'only {others}' if others else 'none'}. Check the path."
            )
        examples = join(examples, found) if examples else found
    return examples


def images_in(folder: str) -> Examples:
    tree = image_files.survey(folder)
    warn_of(tree.left_out(image_files.NOT_AN_IMAGE, tree.others))
    return [image_files.example(folder, path) for path in tree.images]


def _examples_at(path: str) -> Examples:
    if not storage.exists(path):
        raise UsageError(f"What is to be predicted must exist; received {path!r}. Check the path.")
    if not storage.is_folder(path):
        if records.is_record_file(path):
            return records.reader_of([path], RecordIndex())()
        return [image_files.example(*os.path.split(path))]
    names = dict.fromkeys(filter(records.is_record_file, files.files_in(path)))
    if not names:
        return images_in(path)
    rest = (os.path.join(path, each) for each in image_files.walk(path) if each not in names)
    warn_of(dict.fromkeys(rest, "not among the folder's own TFRecords (name them to read them)"))
    return records.reader_of([os.path.join(path, name) for name in names], RecordIndex())()
