"""Shows how training goes: a bar on a terminal, and plain lines elsewhere."""

import logging
import sys
import time
from collections.abc import Mapping
from typing import Any, Self

from tqdm import tqdm

from tpu_trainer.common import stopwatch
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.running.hooks import Progress, ProgressHook

_SECS_BETWEEN_LINES = 10
_SMOOTHING = 0.3


class ProgressDisplay(ProgressHook):
    """For any number of calls of `train`. Leaving its block says where their time went."""

    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None
        self._last_line = -float("inf")
        self._steps_per_sec = 0.0
        self._secs: dict[str, float] = {}  # By purpose.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        if self._secs:
            logger.info("%s", stopwatch.describe(self._secs))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def after_training(self, secs: Mapping[str, float]) -> None:
        self._secs = {key: self._secs.get(key, 0) + each for key, each in secs.items()}

    def after_steps(self, progress: Progress) -> None:
        step, target, status = progress.global_step, progress.target_step, self._status(progress)
        if sys.stderr.isatty():
            if self._bar is None:
                layout = "{percentage:3.0f}%|{bar}| step {n}/{total}" if target else "step {n}"
                self._bar = tqdm(total=target, bar_format=layout + "{postfix}", dynamic_ncols=True)
            self._bar.n = step
            self._bar.set_postfix_str(status)
        elif step == target or time.monotonic() - self._last_line >= _SECS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(f"step {step}/{target}, {status}", file=sys.stderr, flush=True)

    def _status(self, progress: Progress) -> str:
        speed = progress.steps / progress.secs
        if not progress.compiled:
            weight = _SMOOTHING if self._steps_per_sec else 1
            self._steps_per_sec += (speed - self._steps_per_sec) * weight
        speed = self._steps_per_sec or speed  # At first there is only one, with compiling in it.
        parts = [f"loss {progress.loss:.4f}"]
        parts += [f"{name} {value:.4g}" for name, value in progress.scalars.items()]
        amount = speed * (progress.batch_size or 1)
        shown = f"{amount:,.0f}" if amount >= 10 else f"{amount:.2g}"
        parts.append(f"{shown} {'examples' if progress.batch_size else 'steps'}/s")
        if progress.target_step:
            secs = max(0, progress.target_step - progress.global_step) / speed
            parts.append(f"{tqdm.format_interval(secs)} left")
        return ", ".join(parts)


class ProgramProgress(ProgressDisplay):
    """A bar for one call of a program's `train`, which steps aside for the program's log."""

    def after_create_session(self, session: Any, coord: Any) -> None:
        self._handlers = [*logging.root.handlers, *logging.getLogger("tensorflow").handlers]
        for handler in self._handlers:
            handler.addFilter(self._clear)

    def after_training(self, secs: Mapping[str, float]) -> None:
        for handler in self._handlers:
            handler.removeFilter(self._clear)

    def end(self, session: Any) -> None:
        self.close()

    def _clear(self, record: logging.LogRecord) -> bool:
        if self._bar is not None:
            self._bar.clear()
        return True
