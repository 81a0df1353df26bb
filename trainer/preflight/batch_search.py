"""Finds the largest batch that fits, in as few compilations as it can."""

from collections.abc import Callable

from tpu_trainer.preflight.advice import TILE_ROWS
from tpu_trainer.preflight.compiler import Compiled

MOST_PER_CORE = 2**16
_CLOSE_ENOUGH = 1.05
_MOST_GROWTH = 16


def largest_per_core_batch(compile_at: Callable[[int], Compiled], start: int, capacity: int) -> int:
    """The largest per-core batch that fits, to within 5% or one tile. 0 if not even 1 fits.

    Memory grows about linearly with the batch, so this is a secant search.
    """
    fits, fails = 0, MOST_PER_CORE + TILE_ROWS
    per_core, earlier = min(start, MOST_PER_CORE), (0, 0)
    while True:
        result = compile_at(per_core)
        if result.usable_bytes is None:
            fits = per_core
        else:
            fails, capacity = per_core, result.usable_bytes
        least = _next_size(fits)
        if least >= fails:
            return fits
        slope = (result.hbm_bytes - earlier[1]) / (per_core - earlier[0])
        guess = per_core + (capacity - result.hbm_bytes) / slope if slope > 0 else fails
        if fails <= MOST_PER_CORE and not fits / _CLOSE_ENOUGH < guess < fails:
            guess = (fits + fails) / 2
        earlier = per_core, result.hbm_bytes
        most = min(fails / _CLOSE_ENOUGH, fails - 1) if fails <= MOST_PER_CORE else MOST_PER_CORE
        per_core = max(least, _rounded(min(guess, most, per_core * _MOST_GROWTH)))


def _rounded(per_core: float) -> int:
    return int(per_core) if per_core < TILE_ROWS else int(per_core) // TILE_ROWS * TILE_ROWS


def _next_size(per_core: int) -> int:
    step = 1 if per_core < TILE_ROWS else TILE_ROWS
    return max(_rounded(per_core + step), _rounded(per_core * _CLOSE_ENOUGH))
