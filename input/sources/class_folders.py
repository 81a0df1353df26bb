"""`<split>/<class>/<image>`, or `<class>/<image>`. Classes are numbered in order of name."""

import functools
import os
import unicodedata
from collections.abc import Mapping, Sequence

from tpu_trainer.common.errors import UsageError
from tpu_trainer.input.examples import Example, Source, check_class_count
from tpu_trainer.input.sources import cifar, files, layout

ImagesByClass = Mapping[str, Sequence[str]]  # Paths from the split's folder.


def recognize(folder: str, dataset: str | None) -> Source | None:
    split_folders: dict[str, str] = {}
    for name in files.subfolders(folder):
        split, path = layout.split_of_folder(name), os.path.join(folder, name)
        if split and split_folders.setdefault(split, path) != path:
            raise UsageError(
                f"Only one folder may hold the {split} images; found {split_folders[split]} and "
                f"{path}. Merge them, or move one away."
            )
    # With no train folder, `test` or `dev` among other folders is a class like them.
    if "train" not in split_folders and len(files.subfolders(folder)) > len(split_folders):
        is_flat = all(not files.subfolders(path) for path in split_folders.values())
        split_folders = {} if is_flat else split_folders
    split_folders = split_folders or {"train": folder}
    found = {s: images for s, path in split_folders.items() if (images := _images_by_class(path))}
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
        split: functools.cache(
            functools.partial(_examples, split_folders[split], images, class_names)
        )
        for split, images in found.items()
    }
    return Source(name, folder, class_names, splits)


def _images_by_class(folder: str) -> ImagesByClass:
    found: dict[str, list[str]] = {}
    names = files.subfolders(folder)
    check_class_count(len(names), folder)
    for name in names:
        inside = os.path.join(folder, name)
        if any(map(layout.is_image, files.entries(inside))) or _has_only_images_folder(inside):
            # macOS spells an accent as two characters, and other systems as one.
            paths = found.setdefault(unicodedata.normalize("NFC", name), [])
            paths += [f"{name}/{image}" for image in layout.images_under(inside)]
    return found


def _has_only_images_folder(folder: str) -> bool:
    return files.subfolders(folder) == ["images"]


def _examples(folder: str, images: ImagesByClass, class_names: Sequence[str]) -> list[Example]:
    return [
        layout.file_example(folder, path, label)
        for label, name in enumerate(class_names)
        for path in images.get(name, ())
    ]
