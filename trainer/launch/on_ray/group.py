"""A group of Ray Train workers, and the mailbox through which the driver talks to them."""

import contextlib
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import ray

from tpu_trainer.bootstrap import options
from tpu_trainer.common import background
from tpu_trainer.common.errors import DevicesLostError
from tpu_trainer.launch.on_ray import connection

POLL_SECS = 0.2
STOP = "stop"  # The instruction that ends every worker.
_START_SECS = 120  # Beyond the join timeout, for Ray's own processes to load TensorFlow.


class Mailbox:
    """A Ray actor. It outlives the workers, so restarted ones find the current instruction."""

    def __init__(self) -> None:
        self._order: Any = None
        self._messages: list[Any] = []
        self._last_heard = time.monotonic()
        self._starts: dict[int, int] = {}

    def check_in(self, rank: int) -> int:
        """Returns how often this worker has started before."""
        self._starts[rank] = self._starts.get(rank, -1) + 1
        return self._starts[rank]

    def exchange(self, messages: list[Any]) -> Any:
        """For workers: posts their messages, and returns the driver's current instruction."""
        self._messages += messages
        self._last_heard = time.monotonic()
        return self._order

    def give(self, order: Any) -> None:
        self._order = order

    def collect(self) -> tuple[list[Any], float]:
        """For the driver: takes the messages, and the seconds since any worker was heard."""
        messages, self._messages = self._messages, []
        return messages, time.monotonic() - self._last_heard


class Group:
    """Runs `work(mailbox, rank)` on each worker, and on all of them again if one fails."""

    def __init__(self, mailbox: Any, fit: Callable[[], Any], most_restarts: int) -> None:
        self._mailbox = mailbox
        self._most_restarts = most_restarts
        self._fitting = background.start("Ray Train", fit)

    def give(self, order: Any) -> None:
        ray.get(self._mailbox.give.remote(order))

    def messages(self) -> Iterator[Any]:
        """Yields the workers' messages until they have all ended."""
        while True:
            has_ended = self._fitting.done()
            messages, silence = ray.get(self._mailbox.collect.remote())
            yield from messages
            if has_ended:
                break
            if silence > options.current().join_timeout + _START_SECS:
                raise DevicesLostError(
                    f"Ray has not started the workers for {silence:.0f} s. Run the same command "
                    "again once the cluster has room, or with fewer workers."
                )
            time.sleep(POLL_SECS)
        if error := self._fitting.exception():
            reason = str(error).strip().rpartition("\n")[2]
            raise DevicesLostError(
                f"Gave up after {self._most_restarts} restarts ({reason}). The same command "
                "continues from the last checkpoint."
            )


@contextlib.contextmanager
def started(
    work: Callable[[Any, int], None],
    address: str | None,
    workers: int,
    use_gpu: bool,
    most_restarts: int,
) -> Iterator[Group]:
    with connection.connected(address), tempfile.TemporaryDirectory() as scratch:
        connection.check_room(workers, use_gpu, may_grow=address not in (None, connection.LOCAL))
        from ray import train
        from ray.train.tensorflow import TensorflowTrainer
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        mailbox = ray.remote(num_cpus=0, scheduling_strategy=here)(Mailbox).remote()
        trainer = TensorflowTrainer(
            lambda: work(mailbox, train.get_context().get_world_rank()),
            scaling_config=train.ScalingConfig(num_workers=workers, use_gpu=use_gpu),
            # Checkpoints go to model_dir, so Ray has nothing to store.
            run_config=train.RunConfig(
                storage_path=scratch, failure_config=train.FailureConfig(most_restarts)
            ),
        )
        try:
            yield Group(mailbox, trainer.fit, most_restarts)
        finally:
            ray.kill(mailbox)  # Any worker that is left fails at its next exchange.
