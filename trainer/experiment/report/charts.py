"""Line charts as inline SVG, which needs no script and no other file."""

import math
from collections.abc import Sequence

import numpy as np

Points = Sequence[tuple[float, float]]

_WIDTH, _HEIGHT = 460, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 448, 12, 216
_MOST_POINTS = 400


def line_chart(series: Sequence[tuple[str, Points]], last_step: int) -> str:
    """Each series is a CSS class and at least one point."""
    lines = [(name, _thinned(points)) for name, points in series]
    values = [value for _, line in lines for _, value in line]
    heights, steps = ticks(min(0, *values), max(values)), ticks(0, last_step, whole=True)

    def x(step: float) -> str:
        return f"{_LEFT + step / steps[-1] * (_RIGHT - _LEFT):.1f}"

    def y(value: float) -> str:
        return f"{np.interp(value, [heights[0], heights[-1]], [_BOTTOM, _TOP]):.1f}"

    parts = [
        f'<path class="grid" d="M{_LEFT} {y(each)}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 8}" y="{y(each)}" dy="4" text-anchor="end">{each:,.6g}</text>'
        for each in heights
    ]
    parts += [
        f'<text x="{x(each)}" y="{_BOTTOM + 20}" '
        f'text-anchor="{"end" if each == steps[-1] else "middle"}">{each:,.0f}</text>'
        for each in steps
    ]
    for name, line in lines:
        places = [(x(step), y(value)) for step, value in line]
        parts += [f'<polyline class="{name}" points="{" ".join(map(",".join, places))}"/>']
        if len(places) <= 30:
            parts += [f'<circle class="{name}" cx="{a}" cy="{b}" r="2.5"/>' for a, b in places]
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img">{"".join(parts)}</svg>'


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """Two to seven round numbers that span the range."""
    span = (high - low) or 1
    unit = 10.0 ** math.floor(math.log10(span / 5))
    gap = max(next(unit * each for each in (1, 2, 5, 10) if unit * each >= span / 5), whole)
    first = math.floor(low / gap)
    return [each * gap for each in range(first, max(math.ceil(high / gap - 1e-9), first + 1) + 1)]


def _thinned(points: Points) -> list[tuple[float, float]]:
    """Averages neighbours, so that a run of days makes no larger a page."""
    pieces = np.array_split(np.array(points, float), min(len(points), _MOST_POINTS))
    return [(float(piece[:, 0].mean()), float(piece[:, 1].mean())) for piece in pieces]
