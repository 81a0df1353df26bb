"""Estimates how many steps fit in a span of time."""


class Pacer:
    """Starts with one step. The first call includes compiling, so it errs on the short side."""

    def __init__(self) -> None:
        self._secs_per_iteration: float | None = None

    def record(self, iterations: int, secs: float) -> None:
        if iterations and secs > 0:
            self._secs_per_iteration = secs / iterations

    def iterations_in(self, secs: float) -> int:
        if self._secs_per_iteration is None:
            return 1
        return max(1, int(secs / self._secs_per_iteration))
