"""Runs a worker as a child process, and starts it again when it or another worker is lost.

TensorFlow's collective ops cannot recover from a lost peer within a process.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_trainer.common.errors import DevicesLostError

_SUPERVISED = "TPU_TRAINER_SUPERVISED"
_RESTARTS = "TPU_TRAINER_RESTARTS"
_PAUSE_SECS = 2  # For the other workers to notice, and leave.


def start(
    arguments: Sequence[str], restarts: int, environment: Mapping[str, str], **options: Any
) -> "subprocess.Popen[Any]":
    """Starts `tpu-trainer` with those arguments."""
    marks = {_SUPERVISED: "1", _RESTARTS: str(restarts)}
    command = [sys.executable, "-m", "tpu_trainer", *arguments]
    return subprocess.Popen(command, env={**environment, **marks}, **options)


def is_supervised() -> bool:
    return _SUPERVISED in os.environ


def is_a_restart() -> bool:
    return os.environ.get(_RESTARTS, "0") != "0"


def was_lost(status: int) -> bool:
    """Whether a child with this exit status should restart. Its own errors would only recur."""
    stopped = (128 + signal.SIGTERM, 128 + signal.SIGINT)
    return status < 0 or status in (DevicesLostError.STATUS, *stopped)


def supervise(arguments: Sequence[str], most_restarts: int) -> int:
    """Returns the last child's exit status. A signal is passed on, and ends the job."""
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: signals.append(number))
    for restarts in range(most_restarts + 1):
        if restarts:
            message = (
                f"tpu-trainer: restarting from the last checkpoint ({restarts} of {most_restarts})"
            )
            print(message, file=sys.stderr, flush=True)
            time.sleep(_PAUSE_SECS)
        child = start(arguments, restarts, os.environ)
        while (status := child.poll()) is None:
            if signals:  # A second SIGTERM, unlike a second Ctrl-C, still lets it save.
                child.terminate()
                child.wait()
            time.sleep(0.1)
        if signals and status:
            return 128 + signals[0]
        if not was_lost(status):
            return status
    print(f"tpu-trainer: error: gave up after {most_restarts} restarts.", file=sys.stderr)
    return DevicesLostError.STATUS


def end_with_the_supervisor() -> None:
    """Exits when the parent does. An orphan would hold on to its port and the folder's lease."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(DevicesLostError.STATUS)

    parent = os.getppid()
    threading.Thread(target=watch, name="supervisor", daemon=True).start()
