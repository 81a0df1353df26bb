"""Writes logs from a background thread, so that training never waits for a disk or a bucket."""

import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from tpu_trainer.common import signals, storage
from tpu_trainer.common.log import logger

T = TypeVar("T")

# Cloud Storage has no append, so each batch uploads the whole file again.
BUCKET_INTERVAL_SECS = 15.0

_writers: "weakref.WeakSet[BatchWriter[Any]]" = weakref.WeakSet()
_writers_lock = threading.Lock()


class BatchWriter(Generic[T]):
    """Passes added items to `write` in order: at once on a disk, at intervals in a bucket.

    A failed write is only a warning, since a lost log is no reason to stop training. In a bucket, a
    failed batch is retried with the next one.

    Args:
        path: The file or folder that `write` writes to.
        write: Writes a list of items.
    """

    def __init__(self, path: str, write: Callable[[list[T]], None]) -> None:
        self._path = path
        self._write = write
        self._interval_secs = BUCKET_INTERVAL_SECS if storage.in_bucket(path) else 0
        self._changed = threading.Condition()
        self._waiting: list[T] = []
        self._refused: list[T] = []
        self._is_working = False
        self._is_hurried = False
        self._written_at = -math.inf
        self._has_warned = False
        with _writers_lock:
            _writers.add(self)

    def add(self, item: T) -> None:
        with self._changed:
            self._waiting.append(item)
            self._start()

    def hurry(self) -> None:
        """Starts writing pending items now, ignoring the interval."""
        with self._changed:
            if self._waiting or self._refused or self._is_working:
                self._is_hurried = True
                self._start()
                self._changed.notify_all()

    def wait(self) -> None:
        """Blocks until a write has been attempted for every item added before `hurry`."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_hurried)

    def _start(self) -> None:
        if not self._is_working:
            threading.Thread(target=self._work, name="log writer", daemon=True).start()
            self._is_working = True

    def _work(self) -> None:
        while True:
            with self._changed:
                secs = self._written_at + self._interval_secs - time.monotonic()
                was_hurried = self._changed.wait_for(lambda: self._is_hurried, max(0, secs))
                batch, self._refused, self._waiting = self._refused + self._waiting, [], []
            refused = self._try(batch) if batch else []
            with self._changed:
                self._written_at, self._refused = time.monotonic(), refused
                if not self._waiting and (was_hurried or not refused):
                    self._is_working = self._is_hurried = False
                    self._changed.notify_all()
                    return

    def _try(self, batch: list[T]) -> list[T]:
        """Writes `batch`. Returns the items to retry."""
        try:
            self._write(batch)
        except Exception as error:
            if not self._has_warned:
                logger.warning("Could not write to %s: %s", self._path, storage.reason(error))
            self._has_warned = True
            return batch if self._interval_secs else []
        self._has_warned = False
        return []


def hurry_all() -> None:
    for writer in _all():
        writer.hurry()


def flush_all() -> None:
    """Returns once this process's logs are written."""
    hurry_all()
    for writer in _all():
        writer.wait()


@contextlib.contextmanager
def flushing() -> Iterator[None]:
    """Flushes all logs when the block exits, even on an error. Signals wait for the flush."""
    try:
        yield
    finally:
        with signals.deferring():
            flush_all()


def _all() -> list[BatchWriter[Any]]:
    with _writers_lock:
        return list(_writers)
