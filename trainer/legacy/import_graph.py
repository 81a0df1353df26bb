"""Follows a script's import statements to the program's other files, without running any."""

import ast
import functools
import importlib.machinery
import os
import pathlib
import sys
from collections.abc import Iterator

from tpu_trainer.legacy import notebook, scanner
from tpu_trainer.legacy.installed import is_installed

Import = ast.Import | ast.ImportFrom
_PROVIDED = ("tensorflow", "tensorflow_estimator", "tpu_trainer", *sys.stdlib_module_names)


@functools.cache
def tree_of(path: str) -> ast.Module:
    """Empty if Python cannot read the file."""
    try:
        return scanner.parse_file(path)
    except (SyntaxError, OSError):
        return ast.Module([], [])


@functools.cache
def _imports_in(path: str) -> list[Import]:
    return [node for node in ast.walk(tree_of(path)) if isinstance(node, Import)]


def module_name(node: ast.ImportFrom, member: str = "") -> str:
    """Dots lead if it is relative."""
    return "." * node.level + ".".join(filter(None, (node.module, member)))


class ImportGraph:
    """The files of the program whose main file is `script`.

    Attributes:
        files: All that its imports may lead to, `script` first.
        not_installed: The packages that those import, and that are nowhere to be found.
        folders: Where it looks for a top-level name.
    """

    def __init__(self, script: str) -> None:
        self.script = script
        home, *above = pathlib.Path(os.path.realpath(script)).parents
        # A script within a package is often run by `-m`, from a folder above it.
        self.folders = [str(home), *sys.path, *map(str, above)]
        self._follows_installed = is_installed(script)
        self._packages = {each.name for each in (home, *above)}
        # What is on disk under these names is replaced before it is imported.
        written = notebook.modules_written_by(script)
        self._written = {pathlib.Path(each).parts[0].removesuffix(".py") for each in written}
        self.files = [script]
        self.not_installed: set[str] = set()
        for file in self.files:  # It grows meanwhile.
            for node in _imports_in(file):
                self.files += [each for each in self.run_by(node, file) if each not in self.files]

    def run_by(self, node: Import, importer: str) -> list[str]:
        """The program's files that an import statement runs: packages, then their modules."""
        names = [
            module_name(node, each.name) if isinstance(node, ast.ImportFrom) else each.name
            for each in node.names
        ]
        files = (file for name in names for file in self._files_along(name, importer))
        return list(dict.fromkeys(filter(None, files)))

    def file_of(self, name: str, importer: str) -> str | None:
        """None unless the module is one of the program's, and has a file."""
        files = list(self._files_along(name, importer))
        depth = len(name.lstrip(".").split(".")) if name.strip(".") else 0
        return files[-1] if len(files) == depth + name.startswith(".") else None

    def _files_along(self, name: str, importer: str) -> Iterator[str | None]:
        """The file of each part of the name, as far as there are modules."""
        level = len(name) - len(name.lstrip("."))
        parts, folders = list(filter(None, name.split("."))), self.folders
        if level:
            package = os.path.normpath(os.path.join(importer, *[os.pardir] * level))
            folders, initializer = [package], os.path.join(package, "__init__.py")
            yield os.path.realpath(initializer) if os.path.isfile(initializer) else None
        elif parts[0] in _PROVIDED or parts[0] in self._written or not self._is_own(parts[0]):
            return
        for part in parts:
            file, folders = _find(part, tuple(folders))
            if not file and not folders:
                return
            yield file if file and file.endswith(".py") else None

    def _is_own(self, top_level_name: str) -> bool:
        file, folders = _find(top_level_name, tuple(self.folders))
        if not file and not folders:
            finders = (each for each in sys.meta_path if hasattr(each, "find_spec"))
            if not any(each.find_spec(top_level_name, None) for each in finders):
                self.not_installed.add(top_level_name)
            return False
        is_scripts_package = self._follows_installed and top_level_name in self._packages
        return is_scripts_package or not is_installed(file or folders[0])


@functools.cache
def _find(name: str, folders: tuple[str, ...]) -> tuple[str | None, list[str]]:
    """A module's file, and the folders of its submodules."""
    spec = importlib.machinery.PathFinder.find_spec(name, list(folders))
    if spec is None:
        return None, []
    if spec.origin is None:  # A package with no `__init__.py`.
        candidates = (os.path.join(folder, name) for folder in folders)
        return None, list(filter(os.path.isdir, candidates))
    return os.path.realpath(spec.origin), list(spec.submodule_search_locations or ())
