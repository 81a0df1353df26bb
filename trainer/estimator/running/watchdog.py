"""Waits for a step or a write, with a warning when it stalls and an optional timeout."""

import concurrent.futures
import time
from collections.abc import Callable
from typing import TypeVar

from tpu_trainer.common import signals
from tpu_trainer.common.errors import TrainerError
from tpu_trainer.common.log import logger
from tpu_trainer.devices import Placement
from tpu_trainer.estimator.run_config import BaseRunConfig

T = TypeVar("T")

_POLL_SECS = 0.25
# After a signal, how long to wait for a blocked input. A spot pod gets 15 seconds' notice in all.
STEP_GRACE_SECS = 4.0
_LAST_CHANCE_SECS = 5.0


class StallError(TrainerError, TimeoutError):
    pass


class Watchdog:
    def __init__(self, config: BaseRunConfig, placement: Placement) -> None:
        self._placement = placement
        self._warning_secs = config.stall_warning_secs
        self._timeout_secs = config.stall_timeout_secs

    def wait(
        self,
        future: concurrent.futures.Future[T],
        describe: Callable[[], str],
        may_abandon: Callable[[], bool] = lambda: False,
        hurry: Callable[[], None] = lambda: None,
    ) -> T:
        """Returns `future`'s result, while watching for stalls, signals and preemption.

        Args:
            future: The call to wait for.
            describe: Says what is being waited for, in messages.
            may_abandon: Whether it is safe to stop waiting, once a signal's grace period is over.
            hurry: Called after a signal, to end the call early.
        """
        started, next_warning = time.monotonic(), self._warning_secs
        self._placement.raise_if_lost()
        while not _is_done(future):
            self._placement.raise_if_lost()
            secs = time.monotonic() - started
            if (since_signal := signals.secs_pending()) is not None:
                hurry()
                if since_signal > STEP_GRACE_SECS and may_abandon():
                    signals.raise_if_pending()
            if self._timeout_secs and secs > self._timeout_secs:
                raise StallError(
                    f"No progress for {secs:.0f} s, the stall timeout: "
                    f"still waiting for {describe()}."
                )
            if next_warning and secs > next_warning:
                next_warning *= 2
                logger.warning("No progress for %.0f s: waiting for %s.", secs, describe())
        return future.result()


def _is_done(future: concurrent.futures.Future[T]) -> bool:
    try:
        future.exception(_POLL_SECS)  # Quicker than `concurrent.futures.wait`.
    except TimeoutError:
        return False
    except BaseException:
        # A signal. Exiting under a call that is about to end could crash TensorFlow.
        concurrent.futures.wait([future], _LAST_CHANCE_SECS)
        raise
    return True
