"""A folder of images, and a CSV such as `train.csv` that gives each one's label."""

import collections
import dataclasses
import functools
import os
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.input.decoding import HEIF_SUFFIXES
from tpu_trainer.input.examples import Example, LeftOut, Source, numbered_classes
from tpu_trainer.input.sources import csv_parser, files, image_files, layout
from tpu_trainer.input.sources.csv_parser import Row
from tpu_trainer.input.sources.image_files import Rules, Tree

# A spreadsheet may write 3 as 3.0, 3,00 or 3.00E+00.
_NUMBER = re.compile(r"[-+]?\d{1,18}([.,]\d{0,18})?([eE]\+0?\d)?")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])000")

Labelled = list[tuple[Example, Row]]


def csv_files_in(folder: str) -> dict[str, str]:
    """The path of each split's label CSV."""
    found: dict[str, str] = {}
    for path, split in _all_csv_files(folder).items():
        found.setdefault(split, path)
    return found


def _all_csv_files(folder: str) -> dict[str, str]:
    """The split of each label CSV. Shorter names come first: train.csv before train_folds.csv."""
    found = {}
    for name in sorted(files.entries(folder), key=len):
        stem, suffix = os.path.splitext(name.lower())
        split = layout.split_in_name(stem) or ("train" if stem in ("labels", "metadata") else None)
        if split and suffix in (".csv", ".tsv") and "submission" not in stem:
            found[os.path.join(folder, name)] = split
    return found


def recognize(folder: str, dataset: str | None, rules: Rules) -> Source | None:
    csv_paths = csv_files_in(folder)
    if "train" not in csv_paths:
        return None
    tables = {split: csv_parser.parse(files.read_text(p), p) for split, p in csv_paths.items()}
    if tables["train"] is None:
        raise UsageError(
            f"{csv_paths['train']} must have a header with the columns image_id and label; no line "
            "of it has both. Rename the columns, or move it away if folders give the classes."
        )
    tree = image_files.survey(folder)
    index = _Images(folder, tree.usable(rules))
    found = {
        split: _match(rows, index, split, csv_paths[split])
        for split, rows in tables.items()
        if rows is not None and (split == "train" or any(row.label for row in rows))
    }
    texts = {row.label for pairs in found.values() for _, row in pairs}
    numbers = {text: number for text in texts if (number := _whole_number(text)) is not None}
    are_names = len(numbers) < len(texts)
    if are_names:
        numbers = _number_names(found, csv_paths)
    else:
        _check_for_thousands(found, csv_paths, numbers, rules)
    splits = {
        split: [dataclasses.replace(each, label=numbers[row.label]) for each, row in pairs]
        for split, pairs in found.items()
    }
    class_names = (
        sorted(numbers)
        if are_names
        else layout.class_names_beside(folder) or numbered_classes(splits["train"])
    )
    readers: dict[str, Callable[[], list[Example]]] = {
        split: functools.partial(list, examples) for split, examples in splits.items()
    }
    name = dataset or files.base_name(folder)
    left_out = _left_out(tree, rules, found, csv_paths)
    return Source(name, folder, class_names, readers, labels_are_names=are_names, left_out=left_out)


def _left_out(
    tree: Tree, rules: Rules, found: Mapping[str, Labelled], csv_paths: Mapping[str, str]
) -> LeftOut:
    left_out = {}
    for path, split in _all_csv_files(tree.folder).items():
        if path != csv_paths[split]:
            left_out[path] = "a second CSV for one split (join them)"
        elif split not in found and split != "test":  # That one often only lists the images.
            left_out[path] = "a CSV with no image_id column or no labels"
    named = {example.name for pairs in found.values() for example, _ in pairs}
    unused = [path for path in tree.images if os.path.join(tree.folder, path) not in named]
    usable = set(tree.usable(rules))
    return (
        left_out
        | tree.left_out("images that no row labels", (path for path in unused if path in usable))
        | tree.left_out(image_files.NOT_IN_THIS_RUN, (p for p in unused if p not in usable))
    )


class _Images:
    """Finds an image by its path, its name or its name less the suffix, in any letter case."""

    def __init__(self, folder: str, paths: Sequence[str]) -> None:
        self.folder = folder
        self._paths: dict[str, list[str]] = {}
        for path in paths:
            parts = _plain(path).casefold().split("/")
            tails = {"/".join(parts[start:]) for start in range(len(parts))}
            for key in tails | {os.path.splitext(tail)[0] for tail in tails}:
                self._paths.setdefault(key, []).append(path)

    def find(self, given: str, split: str) -> list[str]:
        """The paths that `given` could mean. More than one means that it is ambiguous."""
        name = _plain(given).removeprefix("./")
        paths = self._paths.get(name.casefold(), [])
        paths = [path for path in paths if _split_of(path) == split] or [
            path for path in paths if split == "test" or _split_of(path) != "test"
        ]
        paths = [path for path in paths if f"/{_plain(path)}".endswith(f"/{name}")] or paths
        # A HEIC photograph often has its JPEG conversion beside it.
        return [path for path in paths if not path.lower().endswith(HEIF_SUFFIXES)] or paths


def _split_of(path: str) -> str | None:
    return layout.split_of_folder(path.partition("/")[0])


def _plain(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\\", "/").replace("\N{NO-BREAK SPACE}", " ")


def _whole_number(text: str) -> int | None:
    value = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else 0.5
    return int(value) if value.is_integer() else None


def _check_for_thousands(
    found: Mapping[str, Labelled],
    csv_paths: Mapping[str, str],
    numbers: Mapping[str, int],
    rules: Rules,
) -> None:
    """Refuses an ambiguous label such as 1,000, which could be one or a thousand.

    It is read as 1 only if another label, such as 0,000, shows that the mark is a decimal point,
    and no other label also means 1.
    """
    decimals = "".join(text for text in numbers if not _MAYBE_THOUSANDS.fullmatch(text))
    marks = {mark for mark in ".," if mark in decimals}
    spellings = collections.Counter(numbers.values())
    for row, csv_path in (
        (row, csv_paths[split]) for split, pairs in found.items() for _, row in pairs
    ):
        number, match = numbers[row.label], _MAYBE_THOUSANDS.fullmatch(row.label)
        if match and (match[1] not in marks or spellings[number] > 1):
            doubt = f"line {row.line} of {csv_path} has {row.label!r}: {number}, or {number}000"
            if rules is Rules.BY_CONTENT:
                raise UsageError(
                    f"A label must be one number; {doubt}. Write it with digits alone."
                )
            logger.warning("This run takes the smaller number, as it began by doing: %s.", doubt)
            return


def _match(rows: Sequence[Row], images: _Images, split: str, csv_path: str) -> Labelled:
    found: dict[str, tuple[Example, Row]] = {}
    missing, repeated = [], []
    for row in rows:
        row = row._replace(label=unicodedata.normalize("NFC", row.label))
        where, paths = f"line {row.line} of {csv_path}", images.find(row.image, split)
        if not paths:
            missing.append(repr(row.image))
            continue
        if len(paths) > 1:
            raise UsageError(
                f"A row must name one image; {row.image!r}, on {where}, could be "
                f"{some_of(paths, 3)}. Give its folder and its suffix too."
            )
        if not row.label:
            raise UsageError(f"Each image must have a label; {row.image!r}, on {where}, has none.")
        example = dataclasses.replace(image_files.example(images.folder, paths[0]), id=row.image)
        _, first = found.setdefault(paths[0], (example, row))
        if first.label != row.label:
            raise UsageError(
                f"An image must have one label; {row.image!r} has {first.label!r} on line "
                f"{first.line}, and {row.label!r} on {where}. Delete one of them."
            )
        if first is not row:
            repeated.append(repr(row.image))
    if not found:
        raise UsageError(
            f"The images that {csv_path} names must be under {images.folder}; none of its "
            f"{len(rows):,} rows names one that is. {some_of(missing, 3)}"
        )
    for skipped, which in ((missing, "whose images are missing"), (repeated, "that repeat others")):
        if skipped:
            logger.warning(
                "Skipped %d rows of %s %s: %s", len(skipped), csv_path, which, some_of(skipped, 10)
            )
    return list(found.values())


def _number_names(found: Mapping[str, Labelled], csv_paths: Mapping[str, str]) -> dict[str, int]:
    """Numbers the class names. Refuses likely typos, each of which would become a class."""
    rows = [(row, csv_paths[split]) for split, pairs in found.items() for _, row in pairs]
    odd = [(row, csv_path) for row, csv_path in rows if _whole_number(row.label) is None]
    if len(odd) < len(rows) / 5:
        raise UsageError(
            f"Labels must be all numbers or all names; line {odd[0][0].line} of {odd[0][1]} has "
            f"{odd[0][0].label!r} among numbers. Correct it."
        )
    spellings: dict[str, str] = {}
    for row, csv_path in rows:
        first = spellings.setdefault(row.label.casefold(), row.label)
        if first != row.label and len(first) > 1:
            raise UsageError(
                f"A class must be spelt one way; line {row.line} of {csv_path} has {row.label!r}, "
                f"and an earlier one {first!r}. Make them the same, or tell them further apart."
            )
    return {name: number for number, name in enumerate(sorted({row.label for row, _ in rows}))}
