"""`predict`: writes a row for each example, as CSV or as JSON lines."""

import csv
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tpu_trainer import checkpoints
from tpu_trainer.common import json_text, storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.experiment import named_checkpoint, outputs
from tpu_trainer.experiment.config import ExperimentConfig
from tpu_trainer.experiment.images.inputs import inputs_of
from tpu_trainer.experiment.inputs import Predictions

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def predict(config: ExperimentConfig, paths: Sequence[str]) -> dict[str, Any]:
    paths = [*filter(None, [config.input]), *paths]
    if config.output:
        _check_output(config.output, paths)
    with named_checkpoint.trained(config, "predict") as (run, checkpoint):
        predictions = inputs_of(run).predict(paths, checkpoint)
        with outputs.output(config.output, run.model_dir, "predictions.csv") as output:
            count = write(output, predictions)
    return {
        "global_step": checkpoints.global_step_of(checkpoint),
        "examples": count,
        "skipped": (predictions.expected or count) - count,
        "output": output,
    }


def write(path: str, predictions: Predictions) -> int:
    """Returns how many there were. The file appears only when it is whole."""
    rows = [{str(key): _plain(each) for key, each in row.items()} for row in predictions.rows]
    if path.lower().endswith(_JSON_SUFFIXES):
        content = "".join(json_text.dumps(row) + "\n" for row in rows).encode()
    else:
        text = io.StringIO()
        csv.writer(text, lineterminator="\r\n").writerows(_table(rows, predictions.headings))
        # Excel needs the mark to read an accent, and Kaggle never gets one that it need not.
        encoding = "utf-8" if text.getvalue().isascii() else "utf-8-sig"
        content = text.getvalue().encode(encoding, "backslashreplace")
    storage.make_folder(os.path.dirname(path))
    storage.replace(path, content)
    return len(rows)


def _check_output(path: str, inputs: Sequence[str]) -> None:
    if not path.lower().endswith((".csv", *_JSON_SUFFIXES)) or storage.is_folder(path):
        raise UsageError(f"--output must be a .csv or .jsonl file; received {path!r}.")
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise UsageError(f"--output may not be one of the inputs; received {path!r}. Name another.")


def _plain(value: Any) -> Any:
    """Python's own types. A float32 keeps only the digits that it has."""
    if isinstance(value, np.ndarray):
        return [_plain(each) for each in value] if value.ndim else _plain(value[()])
    if isinstance(value, np.float32 | np.float16):
        return float(str(value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.item() if isinstance(value, np.generic) else value


def _table(
    rows: Sequence[Mapping[str, Any]], headings: Mapping[str, Sequence[str]]
) -> Iterator[list[Any]]:
    """A list gets a column for each item. Where lists differ in length, the rest are empty."""
    cells = [dict(cell for key in row for cell in _cells((key,), row[key])) for row in rows]
    order = {key: number for number, key in enumerate(rows[0] if rows else ())}
    columns = sorted({each for row in cells for each in row}, key=lambda c: (order[c[0]], c[1:]))

    def heading(key: str, *indices: int) -> str:
        if key in headings:
            return headings[key][indices[0]]
        return "_".join(map(str, (key, *indices)))

    if rows:
        yield [_as_text(heading(*column)) for column in columns]
    for row in cells:
        yield [_as_text(row.get(column, "")) for column in columns]


def _cells(place: tuple[Any, ...], value: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    if not isinstance(value, list):
        yield place, value
        return
    for index, each in enumerate(value):
        yield from _cells((*place, index), each)


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that starts as a formula does."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_formula else value
