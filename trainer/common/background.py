"""Threads for calls that may block, so that the caller can continue or stop waiting."""

import contextlib
import functools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any, TypeVar

S = TypeVar("S")
T = TypeVar("T")
Scope = contextlib.AbstractContextManager[Any]


class Background:
    """Runs calls in order on a daemon thread. Unlike an executor, it never blocks exit.

    The thread enters `scope` before its first call, and leaves it after its last.
    """

    def __init__(self, name: str, scope: Scope | None = None) -> None:
        self._scope = scope or contextlib.nullcontext()
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = (
            queue.SimpleQueue()
        )
        threading.Thread(target=self._serve, name=name, daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        with self._scope:
            while item := self._calls.get():
                call, future = item
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
                del item, call, future  # They may hold a copy of every weight.


def start(name: str, call: Callable[[], T]) -> Future[T]:
    """Runs `call` on a new thread."""
    thread = Background(name)
    future = thread.submit(call)
    thread.close()
    return future


def map_in_threads(function: Callable[[S], T], items: Sequence[S], most_threads: int) -> list[T]:
    """Like `map`, in parallel. If a call fails, its error is raised after all have finished."""
    threads = [Background("worker") for _ in items[:most_threads]]
    futures = [
        threads[index % len(threads)].submit(functools.partial(function, item))
        for index, item in enumerate(items)
    ]
    for thread in threads:
        thread.close()
    wait(futures)
    return [future.result() for future in futures]
