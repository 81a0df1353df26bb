"""Turns SIGTERM and Ctrl-C into an exception, either at once or after a checkpoint is saved."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

_DEFAULTS: dict[int, Any] = {
    signal.SIGTERM: signal.SIG_DFL,
    signal.SIGINT: signal.default_int_handler,
}


class Stopped(SystemExit):
    """Raised for a signal. Uncaught, it exits quietly with status 128 + the signal's number."""


class _StoppedByKeyboard(Stopped, KeyboardInterrupt):
    """Also a `KeyboardInterrupt`, which notebooks and programs expect from Ctrl-C."""


class _Handler:
    def __init__(self) -> None:
        self.deferrals = 0
        self.pending: tuple[int, float] | None = None  # A signal's number, and when it came.

    def __call__(self, number: int, _: Any) -> None:
        is_insistent = self.pending is not None and number == signal.SIGINT == self.pending[0]
        if is_insistent or not self.deferrals:
            raise _exception_for(number)
        self.pending = self.pending or (number, time.monotonic())


_handler = _Handler()


@contextlib.contextmanager
def catching() -> Iterator[None]:
    """In this block a signal raises `Stopped`, unless the program handles or ignores it."""
    taken = [
        each for each in _DEFAULTS if _can_handle() and signal.getsignal(each) == _DEFAULTS[each]
    ]
    for each in taken:
        signal.signal(each, _handler)
    try:
        yield
    finally:
        for each in taken:
            if signal.getsignal(each) is _handler:
                signal.signal(each, _DEFAULTS[each])


@contextlib.contextmanager
def deferring() -> Iterator[None]:
    """Defers a signal until `raise_if_pending` or the block's end. A second Ctrl-C is immediate."""
    if not _can_handle():
        yield
        return
    _handler.deferrals += 1
    try:
        with catching():
            yield
        raise_if_pending()
    finally:
        _handler.deferrals -= 1
        if not _handler.deferrals:
            _handler.pending = None


def secs_pending() -> float | None:
    """For how long a deferred signal has waited, if one has."""
    pending = _handler.pending
    return time.monotonic() - pending[1] if pending and _can_handle() else None


def raise_if_pending() -> None:
    if _handler.pending and _can_handle():
        raise _exception_for(_handler.pending[0])


def _can_handle() -> bool:
    return threading.current_thread() is threading.main_thread()


def _exception_for(number: int) -> Stopped:
    return (_StoppedByKeyboard if number == signal.SIGINT else Stopped)(128 + number)
