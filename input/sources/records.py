"""A folder of TFRecord files, whose names say which split each belongs to.

Beside the files that we write, `dataset.json` names the classes.
"""

import collections
import functools
import os
import random
import re
from collections.abc import Callable, Sequence

from tpu_trainer.common import json_files
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.input.examples import Examples, LeftOut, Source, join, numbered_classes
from tpu_trainer.input.record_index import RecordIndex
from tpu_trainer.input.sources import cifar, files, image_files, layout

FORMAT_VERSION = 1
UNFINISHED = "conversion.unfinished"  # Exists while a conversion is renaming its files.
_DESCRIPTION = "dataset.json"
_NAME = re.compile(r".*(\.tfrec(ords?)?|-\d{5}-of-\d{5})(\.gz|\.gzip)?")
_KAGGLES_COUNT = re.compile(r".*\d-(\d+)\.tfrec(\.gz)?")  # As in ld_train00-1338.tfrec.
_LIKE_A_NAME = re.compile(r"tfrec[^/]*$|\.(tfr|rec|records?)\b[^/]*$|\d-of-\d+$")
_HELD_OUT_FILES = 0.2


def is_record_file(name: str) -> bool:
    return bool(_NAME.fullmatch(name.lower()))


def shard_path(folder: str, split: str, index: int = 0, count: int = 1) -> str:
    suffix = f"-{index:05}-of-{count:05}" if count > 1 else ""
    return os.path.join(folder, f"{split}{suffix}.tfrecords")


def recognize(place: str, dataset: str | None, index: RecordIndex) -> Source | None:
    paths = _paths_by_split(place)
    if not paths:
        return None
    folder = os.path.dirname(place) if is_record_file(place) and not files.entries(place) else place
    if paths.keys().isdisjoint({"validation", "train_all"}):
        paths |= _hold_out_kaggles_files(paths.get("train", []))
    readers = {split: reader_of(each, index) for split, each in paths.items()}
    unlabelled = readers.pop("unlabelled", None)
    if "test" in readers and not _has_labels(paths["test"], index):
        unlabelled = readers.pop("test")
    if not readers:
        return None
    name = dataset or files.base_name(folder)
    description = json_files.read(os.path.join(folder, _DESCRIPTION), FORMAT_VERSION, "class_names")
    known = range(cifar.CLASS_COUNTS.get(cifar.canonical_name(name) or "", 0))
    class_names = (
        (description and description["class_names"])
        or layout.class_names_beside(folder)
        or [str(label) for label in known]
        or numbered_classes(functools.reduce(join, (read() for read in readers.values())))
    )
    are_names = bool(description and description.get("labels_are_names"))
    left_out = _left_out(place, {path for each in paths.values() for path in each})
    return Source(name, place, class_names, readers, unlabelled, are_names, left_out=left_out)


def reader_of(paths: Sequence[str], index: RecordIndex) -> Callable[[], Examples]:
    return functools.cache(functools.partial(_read, paths, index))


def write_description(folder: str, source: Source) -> None:
    entries = {"class_names": list(source.class_names), "labels_are_names": source.labels_are_names}
    json_files.write(os.path.join(folder, _DESCRIPTION), FORMAT_VERSION, entries)


def _paths_by_split(place: str) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}

    def add(folder: str, names: Sequence[str], split: str | None) -> None:
        for name in filter(is_record_file, names):
            own = split or layout.split_in_name(name) or "train"
            found.setdefault(own, []).append(os.path.join(folder, name))

    inside = files.listing(place)
    if UNFINISHED in inside:
        raise UsageError(
            f"Converted data must be whole; the conversion into {place} was cut short. Delete that "
            "folder, and convert again."
        )
    if not inside:
        add(os.path.dirname(place), [os.path.basename(place)], None)
    for name, is_folder in inside.items():
        path, split = os.path.join(place, name), layout.split_of_folder(name)
        if not is_folder:
            add(place, [name], None)
        elif split or name.lower() == "tfrecords":
            add(path, files.files_in(path), split)
    return found


def _left_out(place: str, used: set[str]) -> LeftOut:
    """Folders of images, and what looks like records but has another name or place."""
    paths, images = [], {}
    for name, is_folder in files.listing(place).items():
        path = os.path.join(place, name)
        paths += [] if is_folder else [path]
        for each in image_files.walk(path) if is_folder else ():
            # The images that the records were made from may lie beside them, by the million.
            if image_files.has_image_suffix(each):
                images[os.path.join(path, "")] = "folders of images beside the records"
                break
            paths.append(os.path.join(path, each))
    reason = "records that are not *.tfrecord files in the data's folder or in a split's"
    return images | {
        path: reason for path in paths if path not in used and _LIKE_A_NAME.search(path.lower())
    }


def _hold_out_kaggles_files(paths: Sequence[str]) -> dict[str, list[str]]:
    """Holds out the same files on every run, whatever `--seed` is, so scores are comparable."""
    if len(paths) < 2 or not all(_KAGGLES_COUNT.fullmatch(path.lower()) for path in paths):
        return {}
    draw = random.Random(0).random
    held_out = sorted(paths, key=lambda _: draw())[: max(1, round(_HELD_OUT_FILES * len(paths)))]
    return {"train": [p for p in paths if p not in held_out], "validation": sorted(held_out)}


def _has_labels(paths: Sequence[str], index: RecordIndex) -> bool:
    schema = next(filter(None, map(index.schema, paths)), None)
    return schema is None or schema.label is not None


def _read(paths: Sequence[str], index: RecordIndex) -> Examples:
    _check_all_shards_are_there(paths)
    examples = index.examples(paths)
    for file in examples.shards:
        promised, count = _KAGGLES_COUNT.fullmatch(file.path.lower()), len(file.labels)
        if promised and int(promised[1]) != count:
            logger.warning("%s has %d records, not the number in its name.", file.path, count)
    return examples


def _check_all_shards_are_there(paths: Sequence[str]) -> None:
    found = (re.search(r"(.*)-\d{5}-of-(\d{5})", path) for path in paths)
    for (stem, total), count in collections.Counter(m.groups() for m in found if m).items():
        if count < int(total):
            logger.warning("Only %d of the %d files of %s are there.", count, int(total), stem)
