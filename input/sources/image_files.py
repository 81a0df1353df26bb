"""Finds the images under a folder, and accounts for every other file there."""

import dataclasses
import enum
import functools
import io
import os
import re
from collections.abc import Iterable, Iterator

from tpu_trainer.common import storage
from tpu_trainer.input import decoding
from tpu_trainer.input.examples import NO_LABEL, Example, LeftOut
from tpu_trainer.input.sources import files

NOT_AN_IMAGE = "not images in a format that can be read"
NOT_IN_THIS_RUN = "not read when this run began (a new --model_dir reads them)"

_FIRST_SUFFIXES = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm",
    ".pgm",
)  # fmt: skip
_SUFFIXES = (*_FIRST_SUFFIXES, ".avif", ".pbm", ".pnm", *decoding.HEIF_SUFFIXES)
_CLUTTER = ("thumbs.db", "desktop.ini")
# Never sniffed for an image header: they are many or large, and in a bucket each sniff is a
# download.
_NOT_WORTH_A_LOOK = re.compile(
    r".*\.(txt|xml|json|jsonl|csv|tsv|md|html|npy|npz|zip|gz|index|meta|pb|pbtxt|tfrec(ords?)?)"
    r"|.*-\d+-of-\d+|.*\.tfevents\..*"
)
_MOST_BYTES_TO_FETCH = 2**26


class Rules(enum.IntEnum):
    """Versions of the rule for which files are examples. A run keeps the one it began with.

    Changing it mid-run would move examples between splits. `BY_SUFFIX`, the older one, recognises
    an image only by a shorter list of suffixes, and a class folder only by the images directly in
    it.
    """

    BY_SUFFIX = 1
    BY_CONTENT = 2


@dataclasses.dataclass(frozen=True)
class Tree:
    """The files under `folder`, as sorted relative paths."""

    folder: str
    images: list[str]
    others: list[str]

    def usable(self, rules: Rules) -> list[str]:
        if rules is Rules.BY_CONTENT:
            return self.images
        found = filter(None, map(_up_to_a_first_suffix, [*self.images, *self.others]))
        return sorted(set(found), key=lambda path: path.split("/"))

    def left_out(self, reason: str, paths: Iterable[str]) -> LeftOut:
        return {os.path.join(self.folder, path): reason for path in paths}


def survey(folder: str) -> Tree:
    """A file is an image if its suffix or its header says so."""
    paths = list(walk(folder))
    unknown = [
        os.path.join(folder, path)
        for path in paths
        if not has_image_suffix(path) and not _NOT_WORTH_A_LOOK.fullmatch(path.lower())
    ]
    has_header = dict(zip(unknown, storage.for_each(_has_image_header, unknown), strict=True))
    tree = Tree(folder, [], [])
    for path in paths:
        is_image = has_image_suffix(path) or has_header.get(os.path.join(folder, path))
        (tree.images if is_image else tree.others).append(path)
    return tree


def walk(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the relative path of each file under `folder`. Symlink cycles are not followed."""
    place = os.path.realpath(folder) if storage.is_local(folder) else folder
    for name, is_folder in files.listing(folder).items() if place not in above else ():
        if is_folder:
            inside = walk(os.path.join(folder, name), (*above, place))
            yield from (f"{name}/{path}" for path in inside)
        elif name.lower() not in _CLUTTER:
            yield name


def has_image_suffix(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def example(folder: str, path: str, label: int = NO_LABEL) -> Example:
    whole = os.path.join(folder, path)
    return Example(whole, label, functools.partial(files.read, whole), path)


def _up_to_a_first_suffix(path: str) -> str | None:
    """By suffix alone, a folder named `a.jpg` is one image."""
    parts = path.split("/")
    ends = (end for end, part in enumerate(parts, 1) if part.lower().endswith(_FIRST_SUFFIXES))
    return "/".join(parts[: next(ends, 0)]) or None


def _has_image_header(path: str) -> bool:
    if storage.is_local(path):
        return os.path.isfile(path) and decoding.has_image_header(path)
    is_small = storage.stat(path)[0] <= _MOST_BYTES_TO_FETCH
    return is_small and decoding.has_image_header(io.BytesIO(storage.read(path) or b""))
