"""The original's `gc`: filters that choose among numbered exports. They delete nothing."""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

import tensorflow as tf


class Path(NamedTuple):
    path: str
    export_version: int | None


Filter = Callable[[Iterable[Path]], list[Path]]


def get_paths(base_dir: str | bytes, parser: Callable[[Path], Path | None]) -> list[Path]:
    """What `parser` makes of each entry of a folder. It gives the version, or None to skip it."""
    folder = os.fsdecode(base_dir)
    # A bucket lists a folder with a final slash.
    entries = (os.path.join(folder, name.rstrip("/")) for name in tf.io.gfile.listdir(folder))
    return sorted(filter(None, (parser(Path(entry, None)) for entry in entries)))


def largest_export_versions(n: int) -> Filter:
    return lambda paths: sorted(path for _, path in _by_version(paths)[::-1][: max(n, 0)])


def one_of_every_n_export_versions(n: int) -> Filter:
    """Keeps the newest of the versions up to n, the newest of the next n, and so on."""

    def keep(paths: Iterable[Path]) -> list[Path]:
        newest = {max(version - 1, 0) // n: path for version, path in _by_version(paths)}
        return sorted(newest.values())

    return keep


def mod_export_version(n: int) -> Filter:
    return lambda paths: sorted(path for version, path in _by_version(paths) if version % n == 0)


def union(lf: Filter, rf: Filter) -> Filter:
    return lambda paths: sorted({*lf(paths), *rf(paths)})


def negation(f: Filter) -> Filter:
    return lambda paths: sorted(set(paths).difference(f(paths)))


def _by_version(paths: Iterable[Path]) -> list[tuple[int, Path]]:
    numbered = [(each.export_version, each) for each in paths if each.export_version is not None]
    return sorted(numbered, key=lambda pair: pair[0])
