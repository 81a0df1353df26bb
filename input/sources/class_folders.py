"""`<split>/<class>/<image>`, or `<class>/<image>`. Classes are numbered in order of name."""

import functools
import os
import unicodedata
from collections.abc import Mapping, Sequence

from tpu_trainer.common.errors import UsageError
from tpu_trainer.input.examples import Example, Source
from tpu_trainer.input.sources import cifar, files

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}

ImagesByClass = Mapping[str, Sequence[str]]


def is_split_folder(name: str) -> bool:
    return name.lower() in _SPLITS


def recognize(folder: str, dataset: str | None) -> Source | None:
    split_folders: dict[str, str] = {}
    for name in filter(is_split_folder, files.subfolders(folder)):
        split, path = _SPLITS[name.lower()], os.path.join(folder, name)
        if split_folders.setdefault(split, path) != path:
            raise UsageError(
                f"Only one folder may hold the {split} images; found {split_folders[split]} and "
                f"{path}. Merge them, or move one away."
            )
    found = {
        split: images
        for split, path in (split_folders or {"train": folder}).items()
        if (images := _images_by_class(path))
    }
    if not found:
        return None
    class_names = sorted(found.get("train") or next(iter(found.values())))
    if len(class_names) < 2:
        raise UsageError(
            f"Images must be sorted into two or more class folders; {folder} has only "
            f"{class_names[0]!r}."
        )
    for split, images in found.items():
        unknown = sorted(images.keys() - class_names)
        if unknown:
            raise UsageError(
                f"Every class must have training images; the {split} split of {folder} also has "
                f"{unknown}. Add images, or correct the folders' names."
            )
    name = dataset or cifar.dataset_with(class_names) or files.base_name(folder)
    splits = {
        split: functools.partial(_examples, images, class_names) for split, images in found.items()
    }
    return Source(name, folder, class_names, splits)


def _images_by_class(folder: str) -> ImagesByClass:
    found: dict[str, list[str]] = {}
    for name in files.subfolders(folder):
        inside = os.path.join(folder, name)
        images = [each for each in files.entries(inside) if each.lower().endswith(_SUFFIXES)]
        if images:
            # macOS spells an accent as two characters, and other systems as one.
            paths = found.setdefault(unicodedata.normalize("NFC", name), [])
            paths += [os.path.join(inside, image) for image in images]
    return found


def _examples(images: ImagesByClass, class_names: Sequence[str]) -> list[Example]:
    return [
        Example(path, label, functools.partial(files.read, path))
        for label, name in enumerate(class_names)
        for path in images.get(name, ())
    ]
