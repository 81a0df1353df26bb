"""Detects that a remote TPU was preempted or lost. TensorFlow alone may wait for it for ever."""

import contextlib
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from tpu_trainer.common.errors import DevicesLostError
from tpu_trainer.common.log import logger

POLL_SECS = 10.0
EXIT_SECS = 15.0  # How long the main thread gets to raise the error before the process is ended.
_CONNECT_SECS = 5.0
AGAIN = "Run the same command again once it is back: it continues from the last checkpoint."


class Trouble(NamedTuple):
    """A failed health check."""

    problem: str
    is_gone: bool  # Whether the TPU's memory is lost, so that training cannot go on.


class PreemptionMonitor:
    """Runs health checks on a background thread."""

    def __init__(self, checks: Sequence[Callable[[], Trouble | None]]) -> None:
        self._checks = checks
        self._loss: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Polls in the background, for `raise_if_lost`."""
        ended = threading.Event()
        threading.Thread(target=self._watch, args=(ended,), name="TPU health", daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    def raise_if_lost(self) -> None:
        if self._loss:
            raise DevicesLostError(self._loss)

    def _watch(self, ended: threading.Event) -> None:
        said: list[Trouble] = []
        while not self._loss:
            if ended.wait(POLL_SECS):
                return
            troubles = [trouble for check in self._checks if (trouble := check())]
            for trouble in troubles:
                if trouble.is_gone:
                    self._loss = self._loss or f"{trouble.problem}. {AGAIN}"
                elif trouble not in said:
                    logger.warning("%s. Carrying on.", trouble.problem)
            said = troubles
        # Any call to a machine that has vanished, even one that tidies up, may block for ever.
        if not ended.wait(EXIT_SECS):
            print(f"tpu-trainer: error: {self._loss}", file=sys.stderr, flush=True)
            os._exit(DevicesLostError.STATUS)


def check_workers(addresses: Sequence[str]) -> Trouble | None:
    """Connects to each TPU worker. The API still reports a TPU as healthy if one crashes."""
    for address in addresses:
        place = urlsplit(f"//{address}")
        try:
            socket.create_connection((place.hostname, place.port or 0), _CONNECT_SECS).close()
        except ConnectionRefusedError:
            return Trouble(f"The TPU's worker at {address} has ended", is_gone=True)
        except OSError as error:
            return Trouble(f"The TPU's worker at {address} does not answer ({error})", False)
    return None
