"""Shows how training goes: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from typing import Any, Self

from tqdm import tqdm

from tpu_trainer import Progress, ProgressHook
from tpu_trainer.common import stopwatch
from tpu_trainer.common.log import logger

_SECS_BETWEEN_LINES = 10
_SMOOTHING = 0.3


class ProgressDisplay(ProgressHook):
    def __init__(self, train_steps: int, batch_size: int) -> None:
        self._train_steps = train_steps
        self._batch_size = batch_size
        self._bar: tqdm[Any] | None = None
        self._last_line = -float("inf")
        self._steps_per_sec = 0.0
        self.secs: dict[str, float] = {}  # Of all its calls of `train`, by purpose.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()
        if self.secs:
            logger.info("%s", stopwatch.describe(self.secs))

    def after_training(self, secs: Mapping[str, float]) -> None:
        self.secs = {purpose: self.secs.get(purpose, 0) + each for purpose, each in secs.items()}

    def after_steps(self, progress: Progress) -> None:
        step, status = progress.global_step, self._status(progress)
        if sys.stderr.isatty():
            if self._bar is None:
                layout = "{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}"
                self._bar = tqdm(total=self._train_steps, bar_format=layout, dynamic_ncols=True)
            self._bar.n = step
            self._bar.set_postfix_str(status)
        elif step >= self._train_steps or time.monotonic() - self._last_line >= _SECS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            print(f"step {step}/{self._train_steps}, {status}", file=sys.stderr, flush=True)

    def _status(self, progress: Progress) -> str:
        rate = progress.steps / progress.secs
        if not progress.compiled:
            self._steps_per_sec += (rate - self._steps_per_sec) * (
                _SMOOTHING if self._steps_per_sec else 1
            )
        rate = self._steps_per_sec or rate  # At first there is only one, with compiling in it.
        left = tqdm.format_interval((self._train_steps - progress.global_step) / rate)
        examples = rate * self._batch_size
        shown = f"{examples:,.0f}" if examples >= 10 else f"{examples:.2g}"
        return f"loss {progress.loss:.4f}, {shown} examples/s, {left} left"
