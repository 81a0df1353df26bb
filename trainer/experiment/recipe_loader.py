"""Finds the module that `--config` names, and imports it for the length of one command."""

import contextlib
import dataclasses
import filecmp
import importlib
import importlib.machinery
import importlib.util
import os
import pathlib
import re
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from typing import Any

from tpu_trainer.common.errors import UsageError
from tpu_trainer.experiment.config import nearest
from tpu_trainer.experiment.recipe import Recipe
from tpu_trainer.legacy import installer, vintage
from tpu_trainer.models.catalog import RECIPES

FROM_PYTHON = "<python>"  # What `run.json` calls a recipe that has no module.
_LIBRARY = re.compile(r"-packages|tpu_trainer|contextlib|__autograph")


@dataclasses.dataclass(frozen=True)
class Source:
    """Where a recipe came from, as `run.json` records it."""

    name: str  # One of our aliases, an absolute path, a dotted name or FROM_PYTHON.
    root: str | None = None  # The folder that a dotted name was imported from.

    @property
    def is_a_file(self) -> bool:
        return self.name.endswith(".py")

    @property
    def short_name(self) -> str:
        return os.path.basename(self.name)

    def may_be(self, other: "Source") -> bool:
        """Whether both may be one recipe, which has perhaps moved, or is named in another way."""
        names = self.name, other.name
        if self.name == other.name or FROM_PYTHON in names:
            return True
        if any(name in RECIPES for name in names):
            return False
        if self.is_a_file and other.is_a_file and all(map(os.path.exists, names)):
            return filecmp.cmp(*names, shallow=False)
        return self._module_name() == other._module_name()  # noqa: SLF001

    def _module_name(self) -> str:
        return self.short_name.removesuffix(".py").rpartition(".")[2]


def locate(config: Any, recorded_root: str | None = None) -> Source:
    """Imports nothing. `recorded_root` is one more place to look for a dotted name."""
    if not isinstance(config, str):
        path = getattr(config, "__file__", None)
        return Source(os.path.abspath(path) if path and path.endswith(".py") else FROM_PYTHON)
    if config in RECIPES:
        return Source(config)
    if config.endswith(".py") and os.path.isfile(config):
        return Source(os.path.abspath(config))
    if all(part.isidentifier() for part in config.split(".")):
        places = [*sys.path, recorded_root, ""] if recorded_root else ["", *sys.path]
        for root in map(os.path.abspath, places):
            if _spec_under(root, config):
                return Source(config, root)
    hint = nearest(config, RECIPES, cutoff=0.7)
    raise UsageError(
        f"--config must be a Python file, an importable module or one of {'|'.join(RECIPES)}; "
        f"{config!r} is none of these. {hint or 'Check the path, or PYTHONPATH.'}"
    )


@contextlib.contextmanager
def loaded(config: Any, source: Source) -> Iterator[Recipe]:
    """Its folder is on `sys.path` meanwhile. Afterwards another recipe may reuse its names."""
    try:
        with _imported(config, source) as recipe:
            yield recipe
    except RuntimeError as error:
        if "capture an EagerTensor without building a function" not in str(error):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if not _LIBRARY.search(each.filename)]
        where = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise UsageError(
            "A recipe must make its layers, models, tables and tensors inside its functions, "
            f"since each call has a graph of its own; one that was made outside is used{where}. "
            "Keep only plain data, such as NumPy arrays or a vocabulary, outside them."
        ) from None


@contextlib.contextmanager
def _imported(config: Any, source: Source) -> Iterator[Recipe]:
    if isinstance(config, Recipe):
        yield config
    elif not isinstance(config, str):
        yield Recipe.of_module(config, repr(config))
    elif alias := RECIPES.get(source.name):
        recipe = Recipe.of_module(alias.load(), source.name)
        yield dataclasses.replace(recipe, params={**recipe.params, **alias.params})
    else:
        name, roots, path = _plan(source)
        if source.is_a_file and "." not in name:
            _import_any_package(name)
        with _importing_from(roots), installer.undoing_afterwards():
            if vintage.uses_removed_names(path):
                installer.install_for(path, None)
            module = _run_file(name, path) if source.is_a_file else importlib.import_module(name)
            yield Recipe.of_module(module, source.name)


def _plan(source: Source) -> tuple[str, list[str], str]:
    """The module's name, the folders that its imports need, and its file."""
    if source.root:
        spec = _spec_under(source.root, source.name)
        assert spec is not None and spec.origin is not None
        return source.name, [source.root], spec.origin
    file = pathlib.Path(source.name)
    parts, root = [file.stem], file.parent
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        parts.insert(0, root.name)
        root = root.parent
    return ".".join(parts), [str(file.parent), str(root)], source.name


def _import_any_package(name: str) -> None:
    """Or the folder of `mnist/mnist.py`, once on the path, would hide the package `mnist`."""
    spec = importlib.machinery.PathFinder.find_spec(name)
    if spec and spec.submodule_search_locations and name not in sys.modules:
        importlib.import_module(name)


def _spec_under(root: str, name: str) -> importlib.machinery.ModuleSpec | None:
    *packages, last = name.split(".")
    finder = importlib.machinery.FileFinder(
        os.path.join(root, *packages), (importlib.machinery.SourceFileLoader, [".py"])
    )
    spec = finder.find_spec(last)
    return spec if spec and spec.origin else None


def _run_file(name: str, path: str) -> types.ModuleType:
    """Always from the source, and never in place of a module that is there, such as `random`."""
    name = f"{name}_recipe" if name in sys.modules else name
    loader = importlib.machinery.SourceFileLoader(name, path)
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        exec(loader.source_to_code(loader.get_data(path), path), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


@contextlib.contextmanager
def _importing_from(folders: Sequence[str]) -> Iterator[None]:
    added = [each for each in dict.fromkeys(folders) if each not in sys.path]
    earlier = set(sys.modules)
    sys.path[:0] = added
    importlib.invalidate_caches()
    try:
        yield
    finally:
        own = [each for each in folders if not each.endswith("-packages")]
        for name in [each for each in sys.modules.keys() - earlier if _is_from(own, each)]:
            del sys.modules[name]
        sys.path[:] = [each for each in sys.path if each not in added]


def _is_from(folders: Sequence[str], name: str) -> bool:
    """Whether it was imported from one of them, and not from an environment that lies within."""
    attributes = getattr(sys.modules[name], "__dict__", {})
    place = attributes.get("__file__") or next(iter(attributes.get("__path__") or ()), "")
    top = name.partition(".")[0].removesuffix("_recipe")
    starts = tuple(os.path.join(folder, top) for folder in folders)
    return top != "tpu_trainer" and str(place).startswith(starts) and place.endswith((".py", top))
