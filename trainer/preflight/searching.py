"""Finds the largest batch that fits, in as few compilations as it can."""

from collections.abc import Callable

from tpu_trainer.preflight.advice import TILE_ROWS
from tpu_trainer.preflight.compiling import Compiled

MOST_PER_CORE = 2**16
_CLOSE_ENOUGH = 1.05
_MOST_GROWTH = 16


def largest_share(compile_at: Callable[[int], Compiled], start: int, capacity: int) -> int:
    """The largest batch for one core, within 5% or a tile. It is 0 if not even 1 fits.

    Memory grows about linearly, so each guess is where a line through the last two meets the limit.
    """
    fits, fails = 0, MOST_PER_CORE + TILE_ROWS
    share, earlier = min(start, MOST_PER_CORE), (0, 0)
    while True:
        result = compile_at(share)
        if result.usable_bytes is None:
            fits = share
        else:
            fails, capacity = share, result.usable_bytes
        least = _next_size(fits)
        if least >= fails:
            return fits
        slope = (result.hbm_bytes - earlier[1]) / (share - earlier[0])
        guess = share + (capacity - result.hbm_bytes) / slope if slope > 0 else fails
        if fails <= MOST_PER_CORE and not fits / _CLOSE_ENOUGH < guess < fails:
            guess = (fits + fails) / 2
        earlier = share, result.hbm_bytes
        most = min(fails / _CLOSE_ENOUGH, fails - 1) if fails <= MOST_PER_CORE else MOST_PER_CORE
        share = max(least, _rounded(min(guess, most, share * _MOST_GROWTH)))


def _rounded(share: float) -> int:
    return int(share) if share < TILE_ROWS else int(share) // TILE_ROWS * TILE_ROWS


def _next_size(share: int) -> int:
    step = 1 if share < TILE_ROWS else TILE_ROWS
    return max(_rounded(share + step), _rounded(share * _CLOSE_ENOUGH))
