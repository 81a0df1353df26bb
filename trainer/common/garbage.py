"""Runs the garbage collector to free the graphs of earlier calls.

A graph is full of reference cycles, and most of its memory is native, which Python does not count.
Left alone, the collector lets a dozen graphs pile up.
"""

import gc
import time

_MOST_FRACTION_OF_TIME = 0.05

_next_due = 0.0


def collect_if_affordable() -> None:
    """Collects, unless that would take more than 5% of the process's time."""
    global _next_due
    started = time.monotonic()
    if started >= _next_due and gc.isenabled():
        gc.collect()
        _next_due = started + (time.monotonic() - started) / _MOST_FRACTION_OF_TIME


def overlook_imports() -> None:
    """Exempts existing objects from collection. Call it once TensorFlow has loaded."""
    gc.freeze()
