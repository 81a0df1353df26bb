"""Saves and restores a loop's iterator positions and RNG state."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.common.log import logger
from tpu_trainer.engine.input_state.iterator import RESTARTS, SavedIterator
from tpu_trainer.engine.input_state.pipelines import pipelines_of
from tpu_trainer.engine.loop import Loop
from tpu_trainer.engine.session import Session

Tensors = dict[str, tf.Tensor]


class Positions:
    """Create it after the iterators are initialised and before a step: it stamps their files."""

    def __init__(self, session: Session, loop: Loop) -> None:
        self._state = session.state
        self._loop = loop
        with tf_internals.eager():
            self._iterators = {
                each.iterator.node: SavedIterator(session, loop, each)
                for each in pipelines_of(session.graph)
                if not each.starts_from_the_global_step
            }

    def capture(self, *, input_is_usable: bool = True) -> tuple[dict[str, Any], Tensors]:
        """Returns notes and tensors to save. Call it between steps.

        Pass `input_is_usable=False` if the input is stuck or has failed, and cannot be serialized.
        """
        tensors, inputs = {}, {}
        with tf_internals.eager():
            for spec in self._state.streams:
                tensors[spec.name] = self._state.variable(spec).primary.read_value()
            for name, iterator in self._iterators.items():
                inputs[name], state = iterator.capture(is_usable=input_is_usable)
                tensors |= state
        notes = {
            "inputs": inputs,
            "repeats": self._loop.repeats,
            "beyond_reach": sorted(self._loop.unsaveable_ops),
        }
        return notes, tensors

    def restore(self, notes: Mapping[str, Any], tensors: Mapping[str, tf.Tensor]) -> None:
        """Restores what `capture` returned. Anything that cannot be restarts, with a warning."""
        self._loop.repeats = notes["repeats"]
        self._loop.recover_input = self._start_again
        self._state.saved_streams = {
            name: tensor for name, tensor in tensors.items() if tensor.dtype != tf.variant
        }
        if notes["beyond_reach"]:
            logger.warning(
                "This run will differ from an uninterrupted one: the position or random numbers "
                "of %s cannot be restored, and start again.",
                ", ".join(notes["beyond_reach"]),
            )
        with tf_internals.eager():
            for name, iterator in self._iterators.items():
                saved = notes["inputs"].get(name)
                change = self._state.placement.workers.gather(iterator.change_since(saved))[0]
                if change or saved is None:
                    logger.warning(RESTARTS, change or iterator.change_since(None))
                elif saved["batches"]:
                    iterator.restore(saved, tensors)

    def _start_again(self, error: tf.errors.OpError) -> bool:
        """Rewinds unverified iterators. A stale state may fail only once its buffers drain."""
        suspects = [each for each in self._iterators.values() if each.is_on_trust]
        for each in suspects:
            each.start_again(error)
        return bool(suspects)
