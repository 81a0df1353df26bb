"""Accounts for a training call's wall time: compute, input, compiling and checkpoints."""

import collections
import contextlib
import time
from collections.abc import Iterator, Mapping

COMPUTE, INPUT, COMPILING, CHECKPOINTS = "compute", "input", "compiling", "checkpoints"
_PHRASES = {
    COMPUTE: "compute",
    INPUT: "waiting for input",
    COMPILING: "compiling",
    CHECKPOINTS: "checkpoints",
    "other": "hooks and the rest",
}


class Stopwatch:
    def __init__(self) -> None:
        self.secs: dict[str, float] = collections.defaultdict(float)
        self._started = time.perf_counter()

    @contextlib.contextmanager
    def timing(self, purpose: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.secs[purpose] += time.perf_counter() - started

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._started += time.perf_counter() - started

    def split(self) -> dict[str, float]:
        """The seconds since the stopwatch was created, by category."""
        rest = max(0, time.perf_counter() - self._started - sum(self.secs.values()))
        return {each: max(0, self.secs.get(each, 0)) for each in _PHRASES} | {"other": rest}


def describe(split: Mapping[str, float]) -> str:
    total = sum(split.values())
    shares = ", ".join(f"{split[key] / total:.0%} {phrase}" for key, phrase in _PHRASES.items())
    return f"Training took {total:,.1f} s: {shares}."
