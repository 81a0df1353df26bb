"""Keeps a copy of an object on each Ray worker, and calls its methods on all of them at once."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray

from tpu_trainer.common.background import Background
from tpu_trainer.common.errors import DevicesLostError, TrainerError
from tpu_trainer.launch.on_ray import group


@contextlib.contextmanager
def served(
    target: Any, address: str | None, workers: int, use_gpu: bool, most_restarts: int
) -> Iterator[Callable[..., Any]]:
    """Yields `call(method, *arguments)`, which runs on every worker, for the chief's result.

    Restarted workers repeat the last call, so it must be idempotent.
    """
    work, numbers = functools.partial(_serve, target), itertools.count()
    with group.started(work, address, workers, use_gpu, most_restarts) as team:

        def call(method: str, *arguments: Any) -> Any:
            number, results = next(numbers), {}
            team.give((number, method, arguments))
            for answered, rank, result in team.messages():
                if answered == number:
                    results[rank] = result
                    if isinstance(result, Exception):
                        raise result
                    if len(results) == workers:
                        team.give(None)
                        return results[0]
            raise TrainerError("The workers have ended. Make a new trainer, and restore it.")

        try:
            yield call
        finally:
            team.give(group.STOP)
            with contextlib.suppress(DevicesLostError):
                list(team.messages())


def _serve(target: Any, mailbox: Any, rank: int) -> None:
    thread, done = Background("served"), None
    while (order := ray.get(mailbox.exchange.remote([]))) != group.STOP:
        time.sleep(group.POLL_SECS)
        if order is None or order[0] == done:
            continue
        done, method, arguments = order
        running = thread.submit(functools.partial(getattr(target, method), *arguments))
        while not running.done():
            if ray.get(mailbox.exchange.remote([])) == group.STOP:
                return
            time.sleep(group.POLL_SECS)
        if isinstance(error := running.exception(), DevicesLostError):
            raise error
        ray.get(mailbox.exchange.remote([(done, rank, error or running.result())]))
