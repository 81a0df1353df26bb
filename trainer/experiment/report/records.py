"""Gathers all that a folder has recorded: our own files, and anyone's event files."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.checkpoints import run_file
from tpu_trainer.common import storage, tf_internals
from tpu_trainer.estimator.sidecar import results
from tpu_trainer.experiment import metrics_log, run_record

TRAINING, EVALUATION = "training", "evaluation"
SPEED = "examples_per_sec"

Curve = dict[int, float]  # By step.

_SAME_AS = {"examples/sec": SPEED}
_SERIES_OF_FOLDER = {"": TRAINING, "train": TRAINING, "eval": EVALUATION}
_WITHOUT_EVENTS = ("best", "damaged", "export", "features", "plugins", "resume")


class Records:
    """`curves` is by the measurement's name, then by series: training, evaluation or a folder."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.run = run_file.read(folder)
        self.curves: dict[str, dict[str, Curve]] = {}
        self._add_lines(TRAINING, metrics_log.read(folder), metrics_log.MARKS)
        scored = results.Results(os.path.join(folder, "eval")).on_the_last_input()
        self._add_lines(EVALUATION, scored.values(), results.MARKS)
        for name in ["", *_subfolders(folder)]:
            series = _SERIES_OF_FOLDER.get(name, name)
            if not (series == EVALUATION and scored):  # Its events may be of other inputs too.
                self._add_events(series, os.path.join(folder, name))
        if SPEED in self.curves:
            self.curves.pop("global_step/sec", None)

    @property
    def last_step(self) -> int:
        return max((max(curve) for by in self.curves.values() for curve in by.values()), default=0)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return run_record.hyperparameters(self.run or {})

    def last_scores(self) -> tuple[int | None, dict[str, float]]:
        """The step of the last evaluation, and its metrics."""
        found = {series for by in self.curves.values() for series in by}
        names = sorted(each for each in found if each.startswith(("eval", "val", "test")))
        series = EVALUATION if EVALUATION in names else next(iter(names), None)
        curves = {name: by[series] for name, by in self.curves.items() if series in by}
        step = max(map(max, curves.values()), default=None)
        return step, {name: curve[step] for name, curve in curves.items() if step in curve}

    def _add_lines(self, series: str, lines: Iterable[results.Line], marks: Sequence[str]) -> None:
        for line in lines:
            for name, value in line.items():
                if name not in marks and type(value) in (int, float):
                    curve = self.curves.setdefault(name, {}).setdefault(series, {})
                    curve[line["global_step"]] = value

    def _add_events(self, series: str, folder: str) -> None:
        """Our own lines are finer, so they stay. Where steps were done again, the later count."""
        found: dict[str, Curve] = {}
        for tag, step, value in _scalars_in(folder):
            if math.isfinite(value):
                found.setdefault(_SAME_AS.get(tag, tag), {})[step] = value
        for name, curve in found.items():
            self.curves.setdefault(name, {}).setdefault(series, curve)


def runs_in(folder: str) -> list[str]:
    """The folder itself, unless it is only the parent of runs."""
    paths = [folder, *(os.path.join(folder, name) for name in _subfolders(folder))]
    runs = [path for path in paths if not {"run.json", "checkpoint"}.isdisjoint(_names_in(path))]
    return runs if runs and folder not in runs else [folder]


def _names_in(folder: str) -> list[str]:
    return storage.names_in(folder) if storage.is_folder(folder) else []


def _subfolders(folder: str) -> list[str]:
    entries = storage.entries_in(folder) if storage.is_folder(folder) else {}
    names = (name for name, is_folder in entries.items() if is_folder and name[0] != ".")
    return sorted(name for name in names if name.partition("_")[0] not in _WITHOUT_EVENTS)


def _scalars_in(folder: str) -> Iterator[tuple[str, int, float]]:
    """Those of TensorFlow 1's summaries, and of TensorFlow 2's, in the order written."""
    for name in sorted(each for each in storage.names_in(folder) if "tfevents" in each):
        with contextlib.suppress(tf.errors.DataLossError):  # Its writer may be mid-record.
            for record in tf_internals.read_records(os.path.join(folder, name)):
                event = tf.compat.v1.Event.FromString(record)
                for value in event.summary.value:
                    if value.HasField("simple_value"):
                        yield value.tag, event.step, value.simple_value
                    elif _is_a_scalar(value):
                        yield value.tag, event.step, float(tf.make_ndarray(value.tensor))


def _is_a_scalar(value: Any) -> bool:
    if value.metadata.plugin_data.plugin_name not in ("", "scalars") or not value.tensor.dtype:
        return False
    dtype = tf.as_dtype(value.tensor.dtype)
    return not value.tensor.tensor_shape.dim and (dtype.is_floating or dtype.is_integer)
