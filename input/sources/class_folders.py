"""`<split>/<class>/<image>`, or `<class>/<image>`. Classes are numbered in order of name."""

import collections
import functools
import itertools
import os
import unicodedata
from collections.abc import Mapping, Sequence

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.input.examples import Example, LeftOut, Source, check_class_count
from tpu_trainer.input.sources import cifar, files, image_files, layout
from tpu_trainer.input.sources.image_files import Rules, Tree

ImagesByClass = Mapping[str, Sequence[str]]  # Paths from the split's folder.


def recognize(folder: str, dataset: str | None, rules: Rules) -> Source | None:
    split_folders = _split_folders(folder)
    trees = {split: image_files.survey(path) for split, path in split_folders.items()}
    found = {s: images for s, tree in trees.items() if (images := _images_by_class(tree, rules))}
    if not found:
        return None
    first = "train" if "train" in found else next(iter(found))
    class_names = sorted(found[first])
    nested = _nested_classes(found[first])
    if len(class_names) < 2:
        if nested:
            return None
        raise UsageError(
            f"Images must be sorted into two or more class folders; {folder} has only "
            f"{class_names[0]!r}."
        )
    if nested and rules is Rules.BY_CONTENT:
        _check_they_are_classes(nested, split_folders[first])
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
    left_out = _outside(folder, list(split_folders.values()))
    for split, tree in trees.items():
        left_out |= _left_out(tree, found.get(split, {}))
    return Source(name, folder, class_names, splits, left_out=left_out)


def _split_folders(folder: str) -> dict[str, str]:
    found: dict[str, str] = {}
    names = files.subfolders(folder)
    for name in names:
        split, path = layout.split_of_folder(name), os.path.join(folder, name)
        if split and found.setdefault(split, path) != path:
            raise UsageError(
                f"Only one folder may hold the {split} images; found {found[split]} and "
                f"{path}. Merge them, or move one away."
            )
    # With no train folder, `test` or `dev` among other folders is a class like them.
    is_among_classes = "train" not in found and len(names) > len(found)
    if not found or (is_among_classes and not any(map(files.subfolders, found.values()))):
        return {"train": folder}
    return found


def _images_by_class(tree: Tree, rules: Rules) -> ImagesByClass:
    names = files.subfolders(tree.folder)
    check_class_count(len(names), tree.folder)
    by_folder = collections.defaultdict(list)
    for path in tree.usable(rules):
        by_folder[path.partition("/")[0]].append(path)
    found: dict[str, list[str]] = {}
    for name in names:
        is_class = bool(by_folder[name])
        if rules is Rules.BY_SUFFIX and not any(path.count("/") == 1 for path in by_folder[name]):
            is_class = files.subfolders(os.path.join(tree.folder, name)) == ["images"]
        if is_class:
            found.setdefault(_class_name(name), []).extend(by_folder[name])
    return found


def _class_name(folder_name: str) -> str:
    """Normalises to NFC: macOS stores an accented letter as two code points."""
    return unicodedata.normalize("NFC", folder_name)


def _nested_classes(images: ImagesByClass) -> dict[str, set[str]]:
    """The subfolders of each class that has no images of its own, except a lone `images`."""
    return {
        name: inside
        for name, paths in images.items()
        if all(path.count("/") > 1 for path in paths)
        and (inside := {path.split("/")[1] for path in paths}) - {"images"}
    }


def _check_they_are_classes(nested: Mapping[str, set[str]], folder: str) -> None:
    """Warns that a folder of folders is one class, or raises if they look like splits."""
    for names in (nested, *nested.values()):
        splits = {layout.split_in_name(name): name for name in sorted(names)}
        splits.pop(None, None)
        if "train" in splits and len(splits) > 1:
            raise UsageError(
                f"Images must be laid out as train/<class>/ and test/<class>/; {folder} has "
                f"{' and '.join(splits.values())} where classes or their images belong. Rename or "
                "move those folders, or point --data_dir at the folder that holds the splits."
            )
    logger.warning(
        "Each of these is one class, of all the images in its subfolders: %s. If the subfolders "
        "are the classes, point --data_dir at the folder that holds them.",
        some_of([os.path.join(folder, name) for name in nested], 10),
    )


def _left_out(tree: Tree, images: ImagesByClass) -> LeftOut:
    used = {path for paths in images.values() for path in paths}
    unused = [path for path in tree.images if path not in used]
    others = [path for path in tree.others if _class_name(path.partition("/")[0]) in images]
    with_images = {path.partition("/")[0] for path in tree.images}
    empty = [name for name in files.subfolders(tree.folder) if name not in with_images]
    return (
        tree.left_out("images in no class folder", (path for path in unused if "/" not in path))
        | tree.left_out(image_files.NOT_IN_THIS_RUN, (path for path in unused if "/" in path))
        | tree.left_out(image_files.NOT_AN_IMAGE, others)
        | tree.left_out("folders with no image in a format that can be read", empty)
    )


def _outside(folder: str, split_folders: Sequence[str]) -> LeftOut:
    """The images, and folders of images, that lie outside every split's folder."""
    if folder in split_folders:
        return {}
    paths = (os.path.join(folder, name) for name in files.entries(folder))
    return {
        path: "images outside the train, validation and test folders"
        for path in paths
        if path not in split_folders
        and any(map(image_files.has_image_suffix, itertools.chain([path], image_files.walk(path))))
    }


def _examples(folder: str, images: ImagesByClass, class_names: Sequence[str]) -> list[Example]:
    return [
        image_files.example(folder, path, label)
        for label, name in enumerate(class_names)
        for path in images.get(name, ())
    ]
