"""`results.jsonl`, which docs/files.md describes."""

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

from tpu_trainer.common import json_files, storage

FORMAT_VERSION = 1
MARKS = (
    "format_version",
    "global_step",
    "checkpoint",
    "weights",
    "input",
    "rescored",
)  # No scores.

Line = Mapping[str, Any]


def merit(scores: Line, metric: str, higher_is_better: bool) -> float:
    """Is higher for better scores, and lowest if the metric is missing or NaN."""
    value = scores.get(metric)
    if not isinstance(value, numbers.Real) or math.isnan(value):
        return -math.inf
    return float(value) if higher_is_better else -float(value)


class Results:
    """A line for each checkpoint, and for each input that it was scored on."""

    def __init__(self, eval_dir: str) -> None:
        self._eval_dir = eval_dir
        self.path = os.path.join(eval_dir, "results.jsonl")

    def lines(self) -> list[Line]:
        lines = json_files.read_lines(self.path, FORMAT_VERSION)
        return [line for line in lines if "global_step" in line]

    def by_step(self) -> dict[int, Line]:
        """The scores that training went by: each checkpoint's first.

        Where a run went back and reached a step again, the later weights count.
        """
        return {line["global_step"]: line for line in self.lines() if not line.get("rescored")}

    def on_the_last_input(self) -> dict[int, Line]:
        """Scores that can be compared with each other, by step."""
        lines = self.lines()
        inputs = (None, lines[-1].get("input")) if lines else ()
        return {line["global_step"]: line for line in lines if line.get("input") in inputs}

    def add(self, line: Line) -> None:
        storage.make_folder(self._eval_dir)
        json_files.append_line(self.path, FORMAT_VERSION, line)
