"""Decides, module by module, whether `import tensorflow` means TensorFlow 1 or 2.

A module that uses what only one of them has is for that one. Any other module goes with its
company: the installed package that it is part of, or else the program.
"""

import contextlib
import functools
import importlib.machinery
import inspect
import os
import pathlib
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_trainer.legacy import scanner
from tpu_trainer.legacy.installed import is_installed
from tpu_trainer.legacy.scanner import Scan, Use

# Kept up for TensorFlow 2, and too large to read on every start.
_LIBRARY_PREFIXES = ("tensorflow", "tensorboard", "keras", "tf_keras", "tf_slim", "tpu_trainer")
_MOST_FILES_READ = 300
_ONLY_IN_TF1 = ("contrib", "estimator.inputs", "estimator.tpu")


class Dialects:
    """Use it only once TensorFlow has been imported, since it compares TensorFlow's two APIs."""

    def __init__(self, main_file: str | None, forced: int | None) -> None:
        self._main_file = main_file and os.path.realpath(main_file)
        self._forced = forced
        self._by_module: dict[tuple[str, str | None], int] = {}

    @property
    def program(self) -> int:
        return self._known or 2

    @functools.cached_property
    def _known(self) -> int | None:
        if self._forced:
            return self._forced
        if self._main_file is None:
            return _evidence(_scan_command_line())
        imported = (_evidence_in(path) for path in files_imported_by(self._main_file))
        return _evidence_in(self._main_file) or (1 if 1 in imported else None)

    def of_module(self, module_globals: Mapping[str, Any]) -> int:
        key = module_globals.get("__name__") or "", module_globals.get("__file__")
        if key not in self._by_module:
            self._by_module[key] = self._decide(*key)
        return self._by_module[key]

    def of_file(self, path: str) -> int:
        """For one of the program's own files."""
        if self._forced == 2 or os.path.realpath(path) == self._main_file:
            return self.program
        return _evidence_in(path) or self.program

    def _decide(self, name: str, path: str | None) -> int:
        if name == "__main__" or path is None:
            return self.program if name == "__main__" else 2
        if not is_installed(path) and not _is_library(name):
            if self._known is None and self._main_file and _evidence_in(path) == 1:
                self._known = 1  # The program loads its modules by name, where we could not see.
            return self.of_file(path)
        if name.startswith((*_LIBRARY_PREFIXES, "numpy.")) or path.startswith("<"):
            return 2
        package = sys.modules.get(name.partition(".")[0])
        folders = tuple(getattr(package, "__path__", ()))
        return _evidence_in(path) or _package_dialect(folders)


def _is_library(name: str) -> bool:
    """For a checkout on the path. A program's own `keras_utils.py` is none of these."""
    root = name.partition(".")[0]
    return root in (*_LIBRARY_PREFIXES, "tensorflow_datasets", "tensorflow_hub")


@functools.cache
def _package_dialect(folders: tuple[str, ...]) -> int:
    files = [path for folder in folders for path in pathlib.Path(folder).rglob("*.py")]
    if len(files) > _MOST_FILES_READ:
        return 2
    found = {_evidence_in(str(path)) for path in files if b"tensorflow" in path.read_bytes()}
    return 1 if found - {None} == {1} else 2


@functools.cache
def scan_of(path: str) -> Scan:
    with contextlib.suppress(SyntaxError, OSError):
        return scanner.scan_file(path)
    return Scan()


def _scan_command_line() -> Scan:
    """The program of `python -c`."""
    if sys.argv[:1] != ["-c"]:
        return Scan()
    return scanner.scan_source(sys.orig_argv[-len(sys.argv)])


def files_imported_by(main_file: str) -> set[str]:
    """The program's own files, as far as import statements lead."""
    found, pending = {main_file}, [main_file]
    while pending and len(found) < _MOST_FILES_READ:
        importer = pending.pop()
        for name in scan_of(importer).other_imports:
            new = set(_files_of(name, importer)) - found
            found |= new
            pending += new
    return found


def _files_of(name: str, importer: str) -> Iterator[str]:
    level = len(name) - len(name.lstrip("."))
    folders = [str(pathlib.Path(importer).parents[level - 1])] if level else sys.path
    if not level and _is_library(name):
        return
    for part in name[level:].split("."):
        try:
            spec = importlib.machinery.PathFinder.find_spec(part, folders)
        except (KeyError, ImportError):
            return
        if spec is None or (spec.origin and is_installed(spec.origin)):
            return
        if spec.origin and spec.origin.endswith(".py"):
            yield spec.origin
        folders = list(spec.submodule_search_locations or ())


@functools.cache
def _evidence_in(path: str) -> int | None:
    return _evidence(scan_of(path))


def _evidence(scan: Scan) -> int | None:
    """The one version whose API the code needs, if there is one."""
    if scan.declared_version:
        return scan.declared_version
    needed = {_version_needed(use) for use in scan.uses if not use.is_guarded}
    if 2 in needed and 1 not in needed:
        return 2
    return 1 if 1 in needed or scan.reads_dimension_value else None


def _version_needed(use: Use) -> int | None:
    root, _, path = use.name.partition(".")
    if root != "tensorflow" or path.partition(".")[0] in ("", "compat", "core", "python"):
        return None
    if any(f"{path}.".startswith(f"{each}.") for each in _ONLY_IN_TF1):
        return 1
    tensorflow = sys.modules["tensorflow"]
    in_1, in_2 = (_fit(api, path, use) for api in (tensorflow.compat.v1, tensorflow.compat.v2))
    return None if in_1 == in_2 else 1 if in_1 > in_2 else 2


def _fit(found: Any, path: str, use: Use) -> tuple[int, int]:
    """How many of the name's parts an API has, and then how many of the call's keywords."""
    depth = 0
    for part in path.split("."):
        # Asking any other object may have effects: FLAGS would parse the command line.
        if not isinstance(found, types.ModuleType | type) or not hasattr(found, part):
            return depth, 0
        found, depth = getattr(found, part), depth + 1
    if isinstance(found, types.ModuleType):
        return depth, 0
    return depth, len(use.keywords) - len(unknown_keywords(found, use))


def unknown_keywords(function: Any, use: Use) -> list[str]:
    if not use.keywords:
        return []
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return []
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return []
    return [keyword for keyword in use.keywords if keyword not in parameters]
