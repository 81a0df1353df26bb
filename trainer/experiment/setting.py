"""Declares a setting as a dataclass field. Its flag, help and checks all follow from that."""

import dataclasses
import math
import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any

from tpu_trainer.common.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Setting:
    """
    Attributes:
        group: Its heading in `--help`. A command takes whole groups.
        kind: What a flag's text is parsed as.
        rule, holds: What a value must be, in words and as a test.
        inherited: A continued run takes it from `run.json`. Those with the same text here are
            alternatives, and none is inherited if one is given.
        is_fixed: The checkpoints depend on it, so a run may not change it.
        is_param: It sets the entry of the same name in the recipe's `params`.
    """

    group: str
    help: str
    default: Any
    kind: type
    rule: str
    holds: Callable[[Any], bool]
    inherited: str | bool = False
    is_fixed: bool = False
    is_param: bool = False

    def checked(self, name: str, value: Any) -> Any:
        if value is None:
            return self.default
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not self.holds(value):
            shown = value if self.kind is not str and not isinstance(value, str) else repr(value)
            raise UsageError(f"--{name} must be {self.rule}; received --{name}={shown}.")
        return value if self.kind is str else self.kind(value)


def settings_of(declared: type) -> dict[str, Setting]:
    """Those of a dataclass, in order."""
    fields = dataclasses.fields(declared)
    return {each.name: each.metadata["setting"] for each in fields if "setting" in each.metadata}


def text(group: str, help: str, **traits: Any) -> Any:
    return _field(group, help, None, str, "text", lambda value: isinstance(value, str), **traits)


def anything(group: str, help: str, **traits: Any) -> Any:
    """Text on the command line. From Python it may be an object, which its reader checks."""
    return _field(group, help, None, str, "anything", lambda value: True, **traits)


def path(group: str, help: str, **traits: Any) -> Any:
    def holds(value: Any) -> bool:
        return isinstance(value, str) and value != ""

    rule = "a path (if it is empty, a shell variable may be unset)"
    return _field(group, help, None, str, rule, holds, **traits)


def switch(group: str, default: bool | None, help: str, **traits: Any) -> Any:
    return _field(
        group, help, default, bool, "true or false", lambda value: isinstance(value, bool), **traits
    )


def count(group: str, default: int | None, help: str, least: int = 1, **traits: Any) -> Any:
    def holds(value: Any) -> bool:
        return _is_a(numbers.Integral, value) and least <= value < 2**62

    rule = f"an integer of at least {least}, and below 2**62"
    return _field(group, help, default, int, rule, holds, **traits)


def amount(group: str, help: str, may_be_zero: bool = False, **traits: Any) -> Any:
    def holds(value: Any) -> bool:
        return _is_a(numbers.Real, value) and 0 <= value < math.inf and (may_be_zero or value > 0)

    rule = "a number of at least 0" if may_be_zero else "a positive number"
    return _field(group, help, None, float, rule, holds, **traits)


def choice(group: str, default: str | None, among: Sequence[str], help: str, **traits: Any) -> Any:
    rule = f"one of {'|'.join(among)}"
    return _field(group, help, default, str, rule, lambda value: value in among, **traits)


def _field(*arguments: Any, **traits: Any) -> Any:
    setting = Setting(*arguments, **traits)
    return dataclasses.field(default=setting.default, metadata={"setting": setting})


def _is_a(kind: type, value: Any) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)
