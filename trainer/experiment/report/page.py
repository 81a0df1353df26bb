"""Fills in the templates, which escape every value."""

import os
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2

from tpu_trainer.experiment.images.outcome import Outcome
from tpu_trainer.experiment.report import charts, mistakes
from tpu_trainer.experiment.report.records import EVALUATION, SPEED, TRAINING, Curve, Records

_TITLES = {
    "loss": "Loss",
    "accuracy": "Accuracy",
    "learning_rate": "Learning rate",
    SPEED: "Examples a second",
    "global_step/sec": "Steps a second",
}
_MOST_CHARTS = 60
_COLOURS = 8  # As many as the style sheet has.


class Chart(NamedTuple):
    title: str
    legend: dict[str, str]  # Each line's name, and its CSS class.
    svg: str


def of_one_run(records: Records, outcome: Outcome | None) -> str:
    scores: Mapping[str, float | None]
    step, scores = records.last_scores()
    if outcome:
        step, scores = outcome.global_step, {"accuracy": outcome.accuracy, "loss": outcome.loss}
    others = {series for by in records.curves.values() for series in by} - {TRAINING, EVALUATION}
    order = [TRAINING, EVALUATION, *sorted(others)]
    styles = {series: f"c{number % _COLOURS}" for number, series in enumerate(order)}
    drawn = [name for name in _in_order(records.curves) if name != "examples"]
    return _render(
        "run.html",
        name=_last_part(records.folder),
        run=records.run,
        last_step=outcome.global_step if outcome else records.last_step,
        scored_step=step,
        scores={name: scores[name] for name in _in_order(scores) if scores[name] is not None},
        speed=_speed(records),
        charts=[
            _chart(_TITLES.get(name, name), records.curves[name], styles, records.last_step)
            for name in drawn[:_MOST_CHARTS]
        ],
        charts_left_out=max(0, len(drawn) - _MOST_CHARTS),
        hyperparameters=records.hyperparameters,
        outcome=outcome,
        **(mistakes.details(outcome, records.run["classes"]) if outcome and records.run else {}),
    )


def of_several_runs(runs: Sequence[Records]) -> str:
    names = _distinct_names([each.folder for each in runs])
    styles = {name: f"c{number % _COLOURS}" for number, name in enumerate(names)}
    last_step = max(each.last_step for each in runs)
    lines: dict[str, dict[str, Curve]] = {}
    for measurement in _in_order({name: None for each in runs for name in each.curves}):
        for name, each in zip(names, runs, strict=True):
            for series, curve in each.curves.get(measurement, {}).items():
                title = f"{_TITLES.get(measurement, measurement)}, {series}"
                if measurement != "examples":
                    lines.setdefault(title, {})[name] = curve
    steps, scores = zip(*(each.last_scores() for each in runs), strict=True)
    settings = _rows([each.hyperparameters for each in runs])
    differing = {key: row for key, row in settings.items() if any(v != row[0] for v in row)}
    return _render(
        "comparison.html",
        names=styles,
        results={
            "steps": [each.last_step for each in runs],
            "scored at step": steps,
            **_rows(scores),
            "examples a second (median)": list(map(_speed, runs)),
        },
        differing=differing,
        hyperparameters={key: row[0] for key, row in settings.items() if key not in differing},
        charts=[_chart(*each, styles, last_step) for each in list(lines.items())[:_MOST_CHARTS]],
        charts_left_out=max(0, len(lines) - _MOST_CHARTS),
    )


def _render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(os.path.dirname(__file__)),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["shown"] = _shown
    return environment.get_template(template).render(**values)


def _shown(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"
    return f"{value:,}" if type(value) is int else str(value)


def _chart(
    title: str, lines: Mapping[str, Curve], styles: Mapping[str, str], last_step: int
) -> Chart:
    points = [(styles[name], sorted(curve.items())) for name, curve in lines.items()]
    legend = {name: styles[name] for name in lines}
    return Chart(title, legend, charts.line_chart(points, max(1, last_step)))


def _in_order(names: Mapping[str, Any]) -> list[str]:
    return [*(each for each in _TITLES if each in names), *sorted(names.keys() - _TITLES.keys())]


def _rows(columns: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for column in columns for name in column)
    return {name: [column.get(name) for column in columns] for name in names}


def _speed(records: Records) -> float | None:
    speeds = records.curves.get(SPEED, {}).get(TRAINING)
    return float(statistics.median(speeds.values())) if speeds else None


def _last_part(folder: str) -> str:
    return os.path.basename(os.path.abspath(folder))


def _distinct_names(folders: Sequence[str]) -> list[str]:
    short = list(map(_last_part, folders))
    return short if len(set(short)) == len(short) else list(folders)
