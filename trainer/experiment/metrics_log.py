"""`metrics.jsonl`: a line for each stretch of a recipe's training."""

import functools
import os
import time
from collections.abc import Mapping
from typing import Any

from tpu_trainer.common import json_files
from tpu_trainer.common.batch_writer import BatchWriter
from tpu_trainer.estimator.running.hooks import Progress, ProgressHook

FORMAT_VERSION = 1
MARKS = ("format_version", "global_step", "time")  # The entries that are no measurement.


def read(model_dir: str) -> list[dict[str, Any]]:
    """In order of step. Where a restart did steps again, the later attempt counts."""
    lines: list[dict[str, Any]] = []
    for line in json_files.read_lines(_path(model_dir), FORMAT_VERSION):
        while lines and lines[-1]["global_step"] >= line["global_step"]:
            lines.pop()
        lines.append(line)
    return lines


class MetricsLog(ProgressHook):
    def __init__(self, model_dir: str) -> None:
        append = functools.partial(json_files.append_lines, _path(model_dir), FORMAT_VERSION)
        self._lines = BatchWriter[Mapping[str, Any]](_path(model_dir), append)

    def after_steps(self, progress: Progress) -> None:
        examples = progress.steps * (progress.batch_size or 0)
        self._lines.add(
            {
                "global_step": progress.global_step,
                "loss": progress.loss,
                "examples_per_sec": round(examples / progress.secs, 1),
                "time": round(time.time(), 3),
                **progress.scalars,
            }
        )


def _path(model_dir: str) -> str:
    return os.path.join(model_dir, "metrics.jsonl")
