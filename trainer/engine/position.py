"""Saves and restores how far a loop has got in its input and in its random numbers."""

import dataclasses
import functools
import hashlib
import time
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.common.log import logger
from tpu_trainer.engine.loop import Loop
from tpu_trainer.engine.program import reading
from tpu_trainer.engine.program.model import Program, Ref
from tpu_trainer.engine.session import Session

Tensors = dict[str, tf.Tensor]

_IGNORE_OTHER_STATE, _FAIL_ON_OTHER_STATE = 1, 2  # SerializeIterator's external_state_policy.
_MOST_REPLAY_SECS = 300
_RESTARTS = "The input starts again from its beginning: %s."


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """One of the graph's iterators, and what builds its dataset."""

    iterator: Ref
    program: Program

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the pipeline's ops, constants and shapes, and not with their names."""
        digest = hashlib.sha256()
        for node in self.program.walk():
            digest.update(node.op.encode())
            for key in node.attrs.keys() & {"value", "output_shapes"}:
                digest.update(node.attrs[key].SerializeToString(deterministic=True))
        return digest.hexdigest()

    def has_op(self, start: str) -> bool:
        return any(node.op.startswith(start) for node in self.program.walk())


def pipelines_of(graph: tf.Graph) -> list[Pipeline]:
    found = {}
    for op in graph.get_operations():
        if op.type == "OneShotIterator":
            found[op.name] = reading.read_function(graph, op.get_attr("dataset_factory").name)
        elif op.type == "MakeIterator" and reading.is_resource_source(op.inputs[1].op):
            found[op.inputs[1].op.name] = _program_of(reading.needed_ops([op.inputs[0]]))
    return [Pipeline(Ref(name), program) for name, program in found.items()]


def pipeline_of(ops: Iterable[tf.Operation]) -> Pipeline:
    """For ops that no iterator reads yet."""
    return Pipeline(Ref(""), _program_of(ops))


def _program_of(ops: Iterable[tf.Operation]) -> Program:
    return Program({}, [reading.read_op(op) for op in ops if op.type != "Placeholder"], [], [])


class Positions:
    """An iterator saves itself where it can. Where it cannot, its batches are counted.

    So are those of several workers, since only the chief writes.
    """

    def __init__(self, session: Session, loop: Loop) -> None:
        self._state = session.state
        self._loop = loop
        self._workers = session.state.placement.workers
        step = Ref.of(tf.compat.v1.train.get_global_step(session.graph).handle)
        # A pipeline that reads the global step, as ours do, finds its own place.
        self._pipelines = [
            each
            for each in pipelines_of(session.graph)
            if not any(step in node.inputs for node in each.program.nodes)
        ]

    def capture(self, *, input_is_usable: bool = True) -> tuple[dict[str, Any], Tensors]:
        """Call between steps. An input that is stuck or has failed cannot be asked its place."""
        loop, tensors, inputs = self._loop, {}, {}
        with tf_internals.eager():
            for spec in self._state.streams:
                tensors[spec.name] = self._state.variable(spec).primary.read_value()
            for pipeline in self._pipelines:
                name, taken = pipeline.iterator.node, loop.batches_taken[pipeline.iterator]
                inputs[name] = {
                    "fingerprint": pipeline.fingerprint,
                    "batches": taken,
                    "exact": True,
                }
                # Saving a cache would copy it whole, or split its file.
                is_alone = self._workers.count == 1
                if taken and input_is_usable and is_alone and not pipeline.has_op("Cache"):
                    state, inputs[name]["exact"] = self._serialize(pipeline)
                    tensors |= {} if state is None else {name: state}
        notes = {
            "inputs": inputs,
            "repeats": loop.repeats,
            "beyond_reach": sorted(loop.beyond_reach),
        }
        return notes, tensors

    def restore(self, notes: Mapping[str, Any], tensors: Mapping[str, tf.Tensor]) -> None:
        """Call once the iterators are initialised. Warns of whatever cannot be restored."""
        self._loop.repeats = notes["repeats"]
        self._state.saved_streams = dict(tensors)
        if notes["beyond_reach"]:
            logger.warning(
                "This run will differ from an uninterrupted one: the position or random numbers "
                "of %s cannot be restored, and start again.",
                ", ".join(notes["beyond_reach"]),
            )
        with tf_internals.eager():
            for pipeline in self._pipelines:
                name = pipeline.iterator.node
                saved = notes["inputs"].get(name)
                is_same = saved is not None and saved["fingerprint"] == pipeline.fingerprint
                if not self._workers.gather(is_same)[0] or saved is None:
                    logger.warning(_RESTARTS, "input_fn has changed since the checkpoint")
                elif saved["batches"]:
                    self._restore_input(pipeline, saved, tensors.get(name))

    def _serialize(self, pipeline: Pipeline) -> tuple[tf.Tensor | None, bool]:
        handle = self._state.resource(pipeline.iterator)
        for policy in (_FAIL_ON_OTHER_STATE, _IGNORE_OTHER_STATE):
            try:
                with tf.device(self._state.host_of(pipeline.iterator)):
                    state = tf.raw_ops.SerializeIterator(
                        resource_handle=handle, external_state_policy=policy
                    )
            except tf.errors.OpError:
                continue
            return state, policy == _FAIL_ON_OTHER_STATE or not _draws_or_calls_python(pipeline)
        return None, True

    def _restore_input(
        self, pipeline: Pipeline, saved: Mapping[str, Any], state: tf.Tensor | None
    ) -> None:
        handle, batches = self._state.resource(pipeline.iterator), saved["batches"]
        try:
            with tf.device(self._state.host_of(pipeline.iterator)):
                if state is None:
                    batches = self._replay(pipeline, handle, batches)
                else:
                    tf.raw_ops.DeserializeIterator(resource_handle=handle, serialized=state)
        except (
            tf.errors.NotFoundError,
            tf.errors.FailedPreconditionError,
            tf.errors.InvalidArgumentError,
            tf.errors.DataLossError,
        ) as error:
            if state is None:
                raise
            logger.warning(_RESTARTS, f"its saved position no longer fits ({error.message})")
            return
        self._loop.batches_taken[pipeline.iterator] = batches
        if not saved["exact"]:
            logger.warning(
                "The input continues where it was, but the random numbers or Python state in its "
                "functions cannot be restored, so this run will differ from an uninterrupted one."
            )

    def _replay(self, pipeline: Pipeline, handle: tf.Tensor, batches: int) -> int:
        logger.warning(
            "The input's position cannot be saved, so its first %d batches are being read again "
            "and skipped. That restores it only if it gives the same batches on every run.",
            batches,
        )
        op = self._state.trace.graph.get_operation_by_name(pipeline.iterator.node)
        types = {key: op.get_attr(key) for key in ("output_types", "output_shapes")}
        deadline = time.monotonic() + _MOST_REPLAY_SECS
        for done in range(batches):
            if time.monotonic() > deadline:
                logger.warning(
                    "That takes too long: the input continues from batch %d instead.", done
                )
                return done
            tf.raw_ops.IteratorGetNextAsOptional(iterator=handle, **types)
        return batches


def _draws_or_calls_python(pipeline: Pipeline) -> bool:
    """Of all that TensorFlow calls state, tables and assertions are the same on every run."""
    bodies = (body for node in pipeline.program.nodes for body in node.all_bodies())
    return any(
        node.is_stateful and ("seed2" in node.attrs or node.op.endswith("PyFunc"))
        for body in bodies
        for node in body.walk()
    )
