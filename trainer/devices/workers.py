"""The processes of a multi-worker job, and the collective operations between them."""

import contextlib
import dataclasses
import json
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from tpu_trainer.bootstrap import cluster
from tpu_trainer.common import background, tf_internals
from tpu_trainer.common.errors import DevicesLostError, TrainerError, TransientError, UsageError
from tpu_trainer.devices import collectives, rendezvous
from tpu_trainer.devices.collectives import Channel

T = TypeVar("T")

_MESSAGE_BLOCK = 256  # Messages are padded to this, since the runtime caches state for each size.
_ERRORS = (UsageError, TransientError, TrainerError)  # Each has its own exit status.


@dataclasses.dataclass(frozen=True)
class Workers:
    """Every worker must make the same calls in the same order. A lone worker sends nothing."""

    count: int = 1
    index: int = 0
    have_own_gpus: bool = False  # Whether each has GPUs that no other uses, as NCCL requires.

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    # In a function that is being traced, or eagerly.

    def all_reduce(
        self, tensors: Sequence[tf.Tensor], channel: Channel = Channel.GRADIENTS
    ) -> list[Any]:
        """Sums each tensor over the workers."""
        if self.count == 1:
            return list(tensors)
        return collectives.all_reduce(tensors, _own_cpu(), self.count, channel)

    def all_gather(
        self, tensors: Sequence[tf.Tensor], channel: Channel = Channel.ROWS
    ) -> list[tf.Tensor]:
        """Concatenates each tensor along axis 0, in worker order. Shapes must match."""
        if self.count == 1:
            return list(tensors)
        padded = [
            tf.concat([t if n == self.index else tf.zeros_like(t) for n in range(self.count)], 0)
            for t in tensors
        ]
        return self.all_reduce(padded, channel)

    def logical_and(self, vote: tf.Tensor) -> tf.Tensor:
        """Whether `vote` is true on every worker."""
        (against,) = self.all_reduce([tf.cast(~vote, tf.int32)], Channel.VOTES)
        return tf.equal(against, 0)

    # Between steps.

    def call(self, function: Callable[[], T]) -> T:
        """Runs `function`'s collective ops on a thread, so that signals are still handled."""

        def eagerly() -> T:
            with tf_internals.eager(), tf.device(_own_cpu()):
                return function()

        try:
            return background.start("workers", eagerly).result()
        except tf.errors.OpError as error:
            raise lost(error) from None

    def gather(self, value: Any) -> list[Any]:
        """Every worker's `value`, which must be JSON-serializable. It is also a barrier."""
        if self.count == 1:
            return [value]
        text = json.dumps(value).encode()
        longest = int(self._exchange([len(text)]).max())
        padded = text.ljust(longest + -longest % _MESSAGE_BLOCK)
        rows = self._exchange(np.frombuffer(padded, np.int32))
        return [json.loads(row.tobytes()) for row in rows]

    def last_barrier(self) -> None:
        """Waits for every worker, each of which may exit as soon as this returns."""
        if self.count == 1:
            return
        self._exchange([0])
        # A worker pulls its data from the others, so one that exits can fail another's exchange.
        # None leaves this second one before all have finished the first, and nothing rests on it.
        with contextlib.suppress(DevicesLostError):
            self._exchange([0])

    def _exchange(self, row: Any) -> Any:
        table = np.zeros((self.count, len(row)), np.int32)
        table[self.index] = row
        return self.call(lambda: self.all_reduce([tf.constant(table)], Channel.MESSAGES)[0].numpy())

    def broadcast_from_chief(self, function: Callable[[], T]) -> T:
        """Calls `function` on the chief. Every worker gets its JSON result, or its error."""
        if self.count == 1:
            return function()
        try:
            said: dict[str, Any] = {"result": function() if self.is_chief else None}
        except TrainerError as error:
            kind = next(index for index, each in enumerate(_ERRORS) if isinstance(error, each))
            said = {"error": str(error), "kind": kind}
        said = self.gather(said)[0]
        if "error" in said:
            raise _ERRORS[said["kind"]](said["error"])
        result: T = said["result"]
        return result

    # Earlier names, which programs reach through `Estimator.workers`.
    add_up = all_reduce
    concatenate = all_gather
    all_agree = logical_and
    from_chief = broadcast_from_chief


ALONE = Workers()
_joined: Workers | None = None


def joined() -> Workers:
    """The workers of `TF_CONFIG`. The first call waits until they are all up."""
    global _joined
    if _joined is None and (tasks := cluster.current()).workers > 1:
        rendezvous.join(tasks)
        _joined = Workers(tasks.workers, tasks.index)
        gpus = _joined.gather(_own_gpus())
        in_all = [gpu for own in gpus for gpu in own]
        are_apart = all(gpus) and len(set(in_all)) == len(in_all)
        _joined = dataclasses.replace(_joined, have_own_gpus=are_apart)
    return _joined or ALONE


def lost(error: tf.errors.OpError) -> DevicesLostError:
    return DevicesLostError(
        f"Another worker has gone ({type(error).__name__}). Once all run again, training "
        "continues from the last checkpoint."
    )


def _own_gpus() -> list[str]:
    """Cluster-wide names for this process's GPUs. Empty if they are split into logical GPUs."""
    physical, visible = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    if any(map(tf.config.get_logical_device_configuration, visible)):
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    numbers = listed.split(",") if listed else range(len(physical))
    return [f"{socket.gethostname()}/{numbers[physical.index(gpu)]}" for gpu in visible]


def _own_cpu() -> str:
    return f"{tf_internals.own_task()}device:CPU:0"
