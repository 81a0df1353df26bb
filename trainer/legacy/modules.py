"""Makes importable modules of the tables in `names/`. Each name is looked up on first use.

A name that we lack is an error where it is used. Where it is only declared, as by an import or a
base class, it is a `StandIn`, and the error waits for a call.
"""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import pkgutil
import sys
import traceback
import types
from collections.abc import Sequence
from typing import Any, NoReturn

from tpu_trainer.common.errors import UnsupportedError
from tpu_trainer.legacy import guards, typos
from tpu_trainer.legacy.names import NAMESPACES
from tpu_trainer.legacy.names.table import Namespace, Refusal

_IMPORT_MACHINERY = (
    "importlib",
    "tpu_trainer.legacy.installer",
    "tpu_trainer.legacy.tf1",
    __name__,
)


class MissingName(UnsupportedError, AttributeError):
    """An AttributeError, so that `hasattr` and `getattr` with a default still work."""


class MissingModule(UnsupportedError, ImportError):
    """An ImportError, so that a program's own fallback still works."""


class StandIn(types.ModuleType):
    """May be imported from, subclassed or given to `isinstance`. Any other use is refused."""

    def __init__(self, name: str, refusal: str) -> None:
        super().__init__(name)
        self.__refusal = refusal
        self.__path__: list[str] = []

    def __refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(self.__refusal)

    __call__ = __getitem__ = __iter__ = __float__ = __index__ = __refuse
    __hash__ = types.ModuleType.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str | bytes | int | float):  # It was a constant, of unknown value.
            self.__refuse()
        return self is other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _stand_in_or_raise(f"{self.__name__}.{name}", self.__refusal)

    def __mro_entries__(self, bases: tuple[Any, ...]) -> tuple[type]:
        name = self.__name__.rpartition(".")[2]
        return (type(name, (), {"__new__": self.__refuse, "refusal": self.__refusal}),)

    def __instancecheck__(self, value: object) -> bool:
        return False

    __subclasscheck__ = __instancecheck__

    def __repr__(self) -> str:
        return f"<{self.__refusal}>"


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
        try:
            is_module = full_name in NAMESPACES
            value = importlib.import_module(full_name) if is_module else self.__find(name)
        except MissingName as error:
            return _stand_in_or_raise(full_name, str(error))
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
        shown = f"{as_programs_spell(self.__name__)}.{name}"
        if isinstance(target, Refusal):
            raise MissingName(f"{shown} is not supported. {target.remedy}")
        typo = typos.explain(shown, dir(self))
        raise MissingName(typo or f"{shown} is not supported. {namespace.remedy}")


class LegacyFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        parent_name, _, child = name.rpartition(".")
        parent = sys.modules.get(parent_name)
        contents: Namespace | StandIn | None = NAMESPACES.get(name)
        if contents is None and isinstance(parent, LegacyModule | StandIn):
            try:
                found = getattr(parent, child)
            except MissingName as error:
                if _has_a_fallback(_programs_frame()):
                    raise MissingModule(str(error)) from None
                found = StandIn(name, str(error))
            contents = found if isinstance(found, StandIn) else Namespace(sources=(found,))
        if contents is None:
            return None
        return importlib.machinery.ModuleSpec(name, self, loader_state=contents, is_package=True)

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> types.ModuleType:
        contents = spec.loader_state
        return contents if isinstance(contents, StandIn) else LegacyModule(spec.name, contents)

    def exec_module(self, module: types.ModuleType) -> None:
        # tensorflow_estimator may be the first thing that a program imports.
        importlib.import_module("tensorflow")


def as_programs_spell(name: str) -> str:
    is_public = name.startswith("tensorflow.") and not name.startswith("tensorflow.python")
    return name.replace("tensorflow", "tf", 1) if is_public else name


def _stand_in_or_raise(name: str, refusal: str) -> StandIn:
    frame = _programs_frame()
    may_go_unused = guards.of_frame(frame).declares(frame.f_lineno) or _is_importing(frame)
    if may_go_unused and not _has_a_fallback(frame):
        return StandIn(name, refusal)
    raise MissingName(refusal) from None


def _programs_frame() -> types.FrameType:
    frame = sys._getframe()  # noqa: SLF001
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_IMPORT_MACHINERY):
        frame = frame.f_back
    return frame


def _has_a_fallback(frame: types.FrameType) -> bool:
    return guards.of_frame(frame).catches(frame.f_lineno, AttributeError, ImportError)


def _is_importing(frame: types.FrameType) -> bool:
    frames = (each for each, _ in traceback.walk_stack(frame))
    return any(each.f_globals.get("__name__") == "importlib._bootstrap" for each in frames)


def _resolve(target: Any) -> Any:
    return pkgutil.resolve_name(target) if isinstance(target, str) else target
