"""What the names of files and folders say about what they hold."""

import functools
import json
import os
import re
from collections.abc import Callable

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.input.examples import NO_LABEL, Example, Examples, Source
from tpu_trainer.input.sources import files

IMAGE_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm",
    ".pgm",
)  # fmt: skip
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "eval", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    "unlabelled": "unlabelled",
}
_CLASS_LIST = re.compile(r".*(label|class).*\.json|(.*[-_])?(labels|classes|class_names)\.txt")


def split_of_folder(name: str) -> str | None:
    """For `Train`, `valid`, `test_images`, `train_tfrecords` and the like."""
    match = re.fullmatch(r"([a-z]+)([-_ ](images?|imgs?|set|data|tfrecords?))?", name.lower())
    return _SPLITS.get(match[1]) if match else None


def split_in_name(name: str) -> str | None:
    """For `ld_train00-1338.tfrec`, `validation-00000-of-00128`, `Test.csv` and the like."""
    if re.search(r"(?<![a-z])train_all(?![a-z])", name.lower()):
        return "train_all"
    words = re.findall(r"[a-z]+", name.lower())
    return next((_SPLITS[word] for word in reversed(words) if word in _SPLITS), None)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def images_under(folder: str) -> list[str]:
    """The paths from `folder` of the images in it and in the folders within."""
    found = []
    for name in files.entries(folder):
        inside = [] if is_image(name) else images_under(os.path.join(folder, name))
        found += [name] if is_image(name) else [f"{name}/{each}" for each in inside]
    return found


def file_example(folder: str, path: str, label: int = NO_LABEL) -> Example:
    whole = os.path.join(folder, path)
    return Example(whole, label, functools.partial(files.read, whole), path)


def loose_test_images(folder: str, source: Source) -> Callable[[], Examples] | None:
    """The images of a test folder that nothing labels."""
    for name in files.subfolders(folder) if "test" not in source.splits else ():
        inside = os.path.join(folder, name)
        if split_of_folder(name) == "test" and any(map(is_image, files.entries(inside))):
            return lambda: [file_example(inside, path) for path in images_under(inside)]
    return None


def class_names_beside(folder: str) -> list[str] | None:
    """From a `labels.txt`, or a JSON map from 0, 1, 2... such as `label_num_to_name.json`."""
    for name in files.entries(folder):
        if not _CLASS_LIST.fullmatch(name.lower()):
            continue
        path = os.path.join(folder, name)
        text = files.read_text(path)
        if name.lower().endswith(".txt"):
            return [line.strip() for line in text.splitlines() if line.strip()] or None
        try:
            entries = json.loads(text)
        except ValueError as error:
            raise UsageError(f"{path} must be JSON; {error}. Mend it, or move it away.") from None
        keys = {key for key in entries if key.isdigit()} if isinstance(entries, dict) else set()
        labels = list(map(str, range(len(keys))))
        if keys and keys == set(labels):
            values = (entries[label] or label for label in labels)
            return [str(value[0] if isinstance(value, list) else value) for value in values]
        if keys:
            logger.warning("%s is not used: its keys must count from 0, with no gaps.", path)
    return None
