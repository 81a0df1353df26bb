"""Runs code of ours just before, or just after, a module's own."""

import importlib.abc
import importlib.machinery
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tpu_trainer.legacy.installed import is_installed

Callback = Callable[[types.ModuleType], None]
OnGlobals = Callable[[dict[str, Any]], None]


def install(before_own_modules: OnGlobals, after: Mapping[str, Callback]) -> None:
    """`after` is by module name. For one that is already imported, it is called at once."""
    place = sys.meta_path.index(importlib.machinery.PathFinder)
    sys.meta_path.insert(place, _Finder(before_own_modules, after))
    for name in after.keys() & sys.modules.keys():
        after[name](sys.modules[name])


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, before_own_modules: OnGlobals, after: Mapping[str, Callback]) -> None:
        self._before_own_modules = before_own_modules
        self._after = after

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path, target)
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        loader, is_own = spec.loader, not is_installed(spec.loader.path)
        if after := self._after.get(name):
            load = loader.exec_module

            def load_and_call(module: types.ModuleType) -> None:
                load(module)
                after(module)

            loader.exec_module = load_and_call  # type: ignore[method-assign]
        elif is_own:
            # Making the module, unlike running it, leaves no frame of ours in its tracebacks.
            def create(spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
                module = types.ModuleType(spec.name)
                module.__file__ = spec.origin
                self._before_own_modules(vars(module))
                return module

            loader.create_module = create  # type: ignore[method-assign]
        return spec
