"""Saves one iterator's position without blocking on its input, and restores it if that is safe."""

import concurrent.futures
import functools
import re
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tpu_trainer.common import background, storage, tf_internals
from tpu_trainer.common.log import logger
from tpu_trainer.engine import python_calls
from tpu_trainer.engine.input_state import definition, file_names, state_size
from tpu_trainer.engine.input_state.file_stamps import FileStamps
from tpu_trainer.engine.input_state.pipelines import Pipeline
from tpu_trainer.engine.input_state.probe import Probe, raise_if_transient
from tpu_trainer.engine.ir import graph_reader
from tpu_trainer.engine.loop import Loop
from tpu_trainer.engine.session import Session

T = TypeVar("T")

MOST_STATE_BYTES = 2**26
_ESTIMATE_MARGIN = 4  # An estimate within this factor of the bound is checked by measuring.
MOST_SAVE_SECS = 3.0
MOST_PYTHON_SECS = 2.0  # How long to wait for py_funcs to return before serializing.
MOST_SKIP_SECS = 300.0
# How long a skip waits for a batch. A live source may produce none until training resumes.
MOST_QUIET_SECS = 15.0
_SKIP_CALL_SECS = 0.5
_IGNORE_OTHER_STATE, _FAIL_ON_OTHER_STATE = 1, 2  # SerializeIterator's external_state_policy.
RESTARTS = "The input starts again from its beginning: %s."


class _Saved(NamedTuple):
    state: tf.Tensor
    batches: int  # Batches consumed when the state was serialized.
    is_exact: bool


class SavedIterator:
    """An iterator's position: its last serialized state, if any, and batches to skip after it.

    Create it once the iterator is initialised, and use it with eager execution on.
    """

    def __init__(self, session: Session, loop: Loop, pipeline: Pipeline) -> None:
        self._session, self._loop, self.pipeline = session, loop, pipeline
        self._name, self._state = pipeline.iterator.node, session.state
        workers = self._state.placement.workers
        self._probe = Probe(self._state, pipeline)
        self._names = file_names.FileNames()
        if workers.is_chief:
            self._names = file_names.find(pipeline.program, self._probe)
        self._files = FileStamps.of(self._names)
        self._definition = definition.digest(pipeline, session.graph, session.fed_to_iterators)
        # With several workers only the chief could save a state. Serializing a cache would copy all
        # of it, or split its file.
        self._has_state = workers.count == 1 and not (
            pipeline.has_op("Cache") or pipeline.has_op("GeneratorDataset")
        )
        self._calls_python = python_calls.has_stateful_python(pipeline.program)
        # Calls from an abandoned pipeline may never return.
        self._others_calls = python_calls.running()
        self._blocked_calls: set[FrameType] = set()
        self._asking: Future[_Saved | None] | None = None
        self._is_too_large = False
        self._last: _Saved | None = None
        self._beginning: _Saved | None = None
        # Whether its state was restored although its files could not be fully verified.
        self.is_on_trust = False

    def capture(self, *, is_usable: bool) -> tuple[dict[str, Any], dict[str, tf.Tensor]]:
        """Returns JSON notes and tensors to save. The iterator is touched only if `is_usable`."""
        taken = self._loop.batches_taken[self.pipeline.iterator]
        if taken and is_usable and self._names.has_all_streamed:
            self._last = self._ask(taken) or self._last
        notes = {
            "fingerprint": self.pipeline.fingerprint,
            "definition": self._definition,
            "files": self._files.as_notes(),
            "on_trust": self.is_on_trust,
            "batches": taken,
            "exact": self._last is None or self._last.is_exact,
        }
        if self._last is None:
            return notes, {}
        if self._last.batches == taken:
            return notes, {self._name: self._last.state}
        # An older release would not skip the remaining batches, so use a key that it ignores.
        notes["earlier_batches"] = self._last.batches
        return notes, {f"{self._name}/earlier": self._last.state}

    def change_since(self, notes: Mapping[str, Any] | None) -> str | None:
        """Why the position saved in `notes` is no longer valid, or None if it is."""
        if notes is None or notes["fingerprint"] != self.pipeline.fingerprint:
            return "input_fn has changed since the checkpoint"
        if notes.get("definition", self._definition) != self._definition:
            return "input_fn, its tables or what it is fed have changed since the checkpoint"
        if "files" in notes and notes["batches"]:
            change = self._files.change_since(FileStamps.from_notes(notes["files"]))
            return change and f"its data has changed since the checkpoint ({change})"
        return None

    def restore(self, notes: Mapping[str, Any], tensors: Mapping[str, tf.Tensor]) -> None:
        """Restores the serialized state if it is usable, then skips to the saved batch count."""
        if self._is_fed:
            self._beginning = self._ask(0)
        saved = self._usable_state(notes, tensors)
        try:
            if saved is not None:
                self._wait_for(functools.partial(self._deserialize, saved.state))
            taken = self._skip(saved.batches if saved else 0, notes["batches"])
        except tf.errors.OpError as error:
            self.start_again(error)
            return
        self._loop.batches_taken[self.pipeline.iterator], self._last = taken, saved
        if saved is not None and not saved.is_exact:
            logger.warning(
                "The input continues where it was, but the random numbers or Python state in its "
                "functions cannot be restored, so this run will differ from an uninterrupted one."
            )

    def start_again(self, error: tf.errors.OpError) -> None:
        """Rewinds after an `error` that a stale state may have caused, or re-raises it."""
        raise_if_transient(error)
        if self._beginning is not None:
            self._wait_for(functools.partial(self._deserialize, self._beginning.state))
        elif not self._is_fed:
            self._wait_for(self._initialize)
        elif not isinstance(error, tf.errors.OutOfRangeError):
            raise error
        cause = re.sub(r"\{\{.*?\}\} ?| \[Op:.*", "", storage.reason(error))
        logger.warning(RESTARTS, f"its saved position no longer fits ({cause})")
        self._loop.batches_taken[self.pipeline.iterator] = 0
        self._last, self.is_on_trust = None, False

    # Saving.

    def _ask(self, taken: int) -> _Saved | None:
        """Serializes on a thread, with a timeout: the op waits for pending reads to finish."""
        is_still_asking = self._asking is not None and not self._asking.done()
        if not self._has_state or self._is_too_large or is_still_asking or self._is_blocked():
            return None
        self._asking = self._start(lambda: self._serialize(taken))
        is_done = concurrent.futures.wait([self._asking], MOST_SAVE_SECS).done
        return self._asking.result() if is_done else None

    def _is_blocked(self) -> bool:
        """Whether a py_func is stuck. Serializing then would also block prefetched batches."""
        if self._calls_python and not self._blocked_calls & python_calls.running():
            self._blocked_calls = python_calls.blocked(MOST_PYTHON_SECS, self._others_calls)
        return bool(self._blocked_calls)

    def _serialize(self, taken: int) -> _Saved | None:
        if taken and self._estimated_bytes > MOST_STATE_BYTES * _ESTIMATE_MARGIN:
            self._note_too_large(self._estimated_bytes)
            return None
        for policy in (_FAIL_ON_OTHER_STATE, _IGNORE_OTHER_STATE):
            try:
                state = tf.raw_ops.SerializeIterator(
                    resource_handle=self._handle, external_state_policy=policy
                )
                size = state_size.measure(state)
            except tf.errors.OpError:
                continue
            if size > MOST_STATE_BYTES:
                self._note_too_large(size)
                return None
            is_exact = policy == _FAIL_ON_OTHER_STATE or not _has_rng_or_python_state(self.pipeline)
            return _Saved(state, taken, is_exact)
        return None

    @functools.cached_property
    def _estimated_bytes(self) -> int:
        return state_size.estimate(self.pipeline.program, self._probe, MOST_STATE_BYTES)

    def _note_too_large(self, size: int) -> None:
        self._is_too_large = True
        logger.info(
            "The input's buffers hold about %d MiB, too much to save with each checkpoint. A "
            "restart will skip forward instead.",
            size >> 20,
        )

    # Restoring.

    @functools.cached_property
    def _is_fed(self) -> bool:
        """Whether initialising it needs a feed or a choice that only the user's hook can make."""
        initializers = self.pipeline.initializers
        ops = graph_reader.needed_ops(initializers)
        return len(initializers) > 1 or any(op.type.startswith("Placeholder") for op in ops)

    def _usable_state(
        self, notes: Mapping[str, Any], tensors: Mapping[str, tf.Tensor]
    ) -> _Saved | None:
        state = tensors.get(self._name, tensors.get(f"{self._name}/earlier"))
        is_alone = self._state.placement.workers.count == 1
        if state is None or not is_alone or (self._is_fed and self._beginning is None):
            return None
        if "files" in notes:
            before = FileStamps.from_notes(notes["files"])
            if not self._files.vouches_for(self._names.unchecked, before):
                return None
            is_sure = self._files.vouches_for(self._names.every, before)
            self.is_on_trust = notes["on_trust"] or not is_sure
        else:  # The first release recorded no file stamps.
            self.is_on_trust = bool(self._names.every) or not self._names.has_all_streamed
        return _Saved(state, notes.get("earlier_batches", notes["batches"]), notes["exact"])

    def _skip(self, done: int, wanted: int) -> int:
        """Discards batches until `wanted` are consumed, or time runs out. Returns the count."""
        if done < wanted:
            logger.warning(
                "The input's position could not be saved, so %s %d batches are being read again "
                "and skipped. That restores it only if it gives the same batches on every run.",
                "its last" if done else "its first",
                wanted - done,
            )
        deadline, most_secs = time.monotonic() + MOST_SKIP_SECS, MOST_SKIP_SECS
        while done < wanted:
            skipping = self._start(functools.partial(self._take, wanted - done))
            has_answered = self._loop.wait_for_input(skipping, most_secs)
            done += skipping.result() if has_answered else 0
            if done < wanted and (not has_answered or time.monotonic() > deadline):
                logger.warning(
                    "That takes too long: the input continues from about batch %d instead.", done
                )
                break
            if self._calls_python:  # Only the first batch waits for buffers to fill.
                most_secs = MOST_QUIET_SECS
        return done

    def _take(self, most: int) -> int:
        op = self._session.graph.get_operation_by_name(self._name)
        types = {key: op.get_attr(key) for key in ("output_types", "output_shapes")}
        handle, taken, end = self._handle, 0, time.monotonic() + _SKIP_CALL_SECS
        while taken < most and (not taken or time.monotonic() < end):
            tf.raw_ops.IteratorGetNext(iterator=handle, **types)
            taken += 1
        return taken

    def _deserialize(self, state: tf.Tensor) -> None:
        tf.raw_ops.DeserializeIterator(resource_handle=self._handle, serialized=state)

    def _initialize(self) -> None:
        if self.pipeline.initializers:
            self._session.run(self.pipeline.initializers[0])
        else:
            (dataset,) = self._state.lift(self.pipeline.program).run({})
            tf.raw_ops.MakeIterator(dataset=dataset, iterator=self._handle)

    @property
    def _handle(self) -> tf.Tensor:
        return self._state.resource(self.pipeline.iterator)

    def _wait_for(self, call: Callable[[], None]) -> None:
        outcome = self._start(call)
        self._loop.wait_for_input(outcome)
        outcome.result()

    def _start(self, call: Callable[[], T]) -> Future[T]:
        placement = self._state.placement
        if placement.is_remote:
            tf_internals.drain_the_remote_stream()

        def on_its_host() -> T:
            if placement.is_remote:
                tf_internals.leave_the_remote_stream()
            with tf_internals.eager(), tf.device(self._state.host_of(self.pipeline.iterator)):
                return call()

        return background.start("input state", on_its_host)


def _has_rng_or_python_state(pipeline: Pipeline) -> bool:
    """Whether its functions have random ops or py_funcs, whose state cannot be serialized."""
    bodies = (body for node in pipeline.program.nodes for body in node.all_bodies())
    return any(
        node.is_stateful and ("seed2" in node.attrs or node.op.endswith("PyFunc"))
        for body in bodies
        for node in body.walk()
    )
