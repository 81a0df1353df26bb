"""Makes importable modules of the tables in `names/`. Each name is looked up on first use."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import pkgutil
import sys
import types
from collections.abc import Sequence
from typing import Any

from tpu_trainer.common.errors import UnsupportedError
from tpu_trainer.legacy.names import NAMESPACES
from tpu_trainer.legacy.names.table import Namespace, Refusal


class MissingName(UnsupportedError, AttributeError):
    """An AttributeError, so that `hasattr` and `getattr` with a default still work."""


class MissingModule(UnsupportedError, ImportError):
    """An ImportError, so that a program's own fallback still works."""


class LegacyModule(types.ModuleType):
    def __init__(self, name: str, namespace: Namespace) -> None:
        super().__init__(name)
        self.__namespace = namespace
        self.__path__: list[str] = []

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return [each for each in dir(self) if not each.startswith("_") and hasattr(self, each)]
        if name.startswith("__"):
            raise AttributeError(name)
        full_name = f"{self.__name__}.{name}"
        value = importlib.import_module(full_name) if full_name in NAMESPACES else self.__find(name)
        setattr(self, name, value)
        return value

    def __dir__(self) -> list[str]:
        names = {name for name, target in self.__namespace.names.items() if isinstance(target, str)}
        names.update(name for source in self.__namespace.sources for name in dir(_resolve(source)))
        parents_and_names = (each.rpartition(".")[::2] for each in NAMESPACES)
        return sorted(
            names | {name for parent, name in parents_and_names if parent == self.__name__}
        )

    def __find(self, name: str) -> Any:
        namespace = self.__namespace
        target = namespace.names.get(name)
        if isinstance(target, str):
            return _resolve(target)
        for source in map(_resolve, namespace.sources) if target is None else ():
            if hasattr(source, name):
                return getattr(source, name)
            if getattr(source, "__path__", None) and importlib.util.find_spec(
                f"{source.__name__}.{name}"
            ):
                return importlib.import_module(f"{source.__name__}.{name}")
        remedy = target.remedy if isinstance(target, Refusal) else namespace.remedy
        raise MissingName(f"{as_programs_spell(self.__name__)}.{name} is not supported. {remedy}")


class LegacyFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        parent_name, _, child = name.rpartition(".")
        namespace, parent = NAMESPACES.get(name), sys.modules.get(parent_name)
        if namespace is None and isinstance(parent, LegacyModule):
            try:
                namespace = Namespace(sources=(getattr(parent, child),))
            except MissingName as error:
                raise MissingModule(str(error)) from None
        if namespace is None:
            return None
        return importlib.machinery.ModuleSpec(name, self, loader_state=namespace, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        return LegacyModule(spec.name, spec.loader_state)

    def exec_module(self, module: types.ModuleType) -> None:
        # tensorflow_estimator may be the first thing that a program imports.
        importlib.import_module("tensorflow")


def as_programs_spell(name: str) -> str:
    is_public = name.startswith("tensorflow.") and not name.startswith("tensorflow.python")
    return name.replace("tensorflow", "tf", 1) if is_public else name


def _resolve(target: Any) -> Any:
    return pkgutil.resolve_name(target) if isinstance(target, str) else target
