"""The inputs and outputs of a compiled loop, and the thread that calls it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.common.background import Background, Scope
from tpu_trainer.devices import Placement


class Limits(NamedTuple):
    """When to stop. They are passed as a tensor, so changing them does not retrace."""

    iterations: Any
    last_step: Any
    milliseconds: Any
    repeats: Any  # Not a limit: the initial count of iterations since the global step last changed.


class Counts(NamedTuple):
    """What one call did. They are returned as one tensor."""

    iterations: Any
    global_step: Any
    repeats: Any
    input_ended: Any
    microseconds: Any
    input_microseconds: Any  # The part of that time spent waiting for batches.


LIMITS = tf.TensorSpec([len(Limits._fields)], tf.int64)


class CompiledLoop(Protocol):
    """A `tf.function` that runs many steps of a plan. Use it with eager execution on."""

    def run(
        self, limits: tf.Tensor, externals: Sequence[tf.Tensor]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Returns the `Counts`, and the plan's watched tensors as of the last step."""

    def awaits_input(self) -> bool:
        """Whether the running call is blocked on input, or the last one failed on input."""

    def give_up(self) -> None:
        """Abandons the running call. If `awaits_input` is then true, no step is half done."""

    def end_session(self) -> None:
        """Lets go of the last call's arguments, or the session's iterators would outlive it."""


def calling_thread(name: str, placement: Placement, scope: Scope | None = None) -> Background:
    """A thread for long calls, during which other threads can still use the devices."""
    thread = Background(name, scope)
    if placement.is_remote:
        thread.submit(tf_internals.leave_the_remote_stream).result()
    return thread
