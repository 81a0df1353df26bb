"""`RuntimeOptions`: the settings that reach every estimator in the process, a program's own too.

This is the one module that reads the `TPU_TRAINER_*` variables of docs/environment.md.
"""

import contextlib
import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tpu_trainer.common.errors import UsageError


@dataclasses.dataclass(frozen=True)
class RuntimeOptions:
    deterministic: bool = False
    bfloat16_products: bool = False
    profile_steps: str | None = None  # As `parse_step_range` reads it.
    num_shards: int | None = None  # For a `TPUConfig` that sets none.
    # In seconds.
    stall_timeout: float | None = None
    join_timeout: float = 45
    tpu_timeout: float = 20 * 60
    pci_devices: str = "/sys/bus/pci/devices"

    # The rest have no variable. Their types belong to the layers above.
    metrics_listener: Callable[[Mapping[str, Any]], None] = lambda metrics: None
    progress_hook: Callable[[], Any] | None = None  # Gives a hook for each call of `train`.
    dry_run: Any = None  # A `DryRun`, which takes the first call of an estimator.
    sidecar: Any = None  # A `ProgramSidecar`, which takes `train` and the first `evaluate`.

    def __post_init__(self) -> None:
        if self.profile_steps is not None:
            parse_step_range(self.profile_steps)
        if self.deterministic and self.bfloat16_products:
            raise UsageError(
                f"--bfloat16_products ({variable_of('bfloat16_products')}) needs oneDNN, which "
                f"--deterministic ({variable_of('deterministic')}) turns off; received both. "
                "Drop one."
            )


_changes: Mapping[str, Any] = {}  # Not a ContextVar, since a program's threads must see them too.


def current() -> RuntimeOptions:
    """The environment's options, with the changes of the `using` blocks that are open."""
    texts = {name: os.environ.get(variable_of(name)) for name in _READERS}
    found = {name: _READERS[name](variable_of(name), text) for name, text in texts.items() if text}
    return RuntimeOptions(**{**found, **_changes})


@contextlib.contextmanager
def using(**changes: Any) -> Iterator[None]:
    """Changes options for the block. A value of None or False leaves its option as it is."""
    global _changes
    outer = _changes
    _changes = {**outer, **{k: v for k, v in changes.items() if v is not None and v is not False}}
    try:
        current()  # Refuses bad values before any work is done.
        yield
    finally:
        _changes = outer


def for_child_processes() -> dict[str, str]:
    """The variables that give another process the open blocks' changes."""
    return {variable_of(name): str(value) for name, value in _changes.items() if name in _READERS}


def variable_of(option: str) -> str:
    return f"TPU_TRAINER_{option.upper()}"


def parse_step_range(text: str) -> range:
    """The global steps at which the steps to profile start. A count leaves out the first step."""
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:[,:-]\s*([0-9]{1,18})\s*)?", text)
    steps = range(0)
    if match:
        first, last = (2, int(match[1]) + 1) if match[2] is None else map(int, match.groups())
        steps = range(max(first, 1) - 1, last)
    if not steps:
        raise UsageError(
            f"--profile_steps must be FIRST,LAST, such as 100,110, or a count; received {text!r}."
        )
    return steps


def _switch(variable: str, text: str) -> bool:
    return text.lower() not in ("0", "false", "no", "off")


def _text(variable: str, text: str) -> str:
    return text


def _count(variable: str, text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,17}", text):
        raise UsageError(f"{variable} must be a positive integer; received {text!r}.")
    return int(text)


def _seconds(variable: str, text: str) -> float:
    try:
        secs = float(text)
    except ValueError:
        secs = math.nan
    if not 0 < secs < 1e9:
        raise UsageError(f"{variable} must be a positive number of seconds; received {text!r}.")
    return secs


_READERS: dict[str, Callable[[str, str], Any]] = {
    "deterministic": _switch,
    "bfloat16_products": _switch,
    "profile_steps": _text,
    "num_shards": _count,
    "stall_timeout": _seconds,
    "join_timeout": _seconds,
    "tpu_timeout": _seconds,
    "pci_devices": _text,
}
