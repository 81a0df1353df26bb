"""Runs several of `predict`'s batches in a call, which for a small model costs more than a step."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.engine import Fetches, Session
from tpu_trainer.engine.ir.program import Ref
from tpu_trainer.engine.read_ahead import may_run_ahead
from tpu_trainer.estimator.graph.model_graph import ModelGraph
from tpu_trainer.estimator.running.runner import Runner

# How far `predict` may run ahead of the program that reads its results.
_MOST_SECS_AHEAD = 0.1
_MOST_BYTES_AHEAD = 2**25


def backlog_if_safe(graph: ModelGraph, predictions: Any) -> "Backlog | None":
    fetches = Fetches(graph.trace.graph, predictions)
    # A reference variable is fetched after the step, which may have written it.
    has_variable = any(Ref.of(each) in graph.trace.reference_reads for each in fetches.tensors)
    is_safe = may_run_ahead(graph.trace.graph) and fetches.tensors and not has_variable
    return Backlog(graph, fetches) if is_safe else None


class Backlog:
    """Each step leaves its predictions in a queue, where they survive a later step's error."""

    def __init__(self, graph: ModelGraph, fetches: Fetches) -> None:
        """Call within `trace.building()`."""
        self._fetches = fetches
        with graph.trace.on_host():
            self._queue = tf.queue.FIFOQueue(-1, [each.dtype for each in self._fetches.tensors])
            graph.run_on_host([self._queue.enqueue(self._fetches.tensors)])

    def batches(self, runner: Runner) -> Iterator[Any]:
        most = 1  # The first prediction waits for no other.
        while not runner.should_stop:
            start = time.perf_counter()
            try:
                # One call only, in case its batches are much slower than the last call's were.
                runner.run_round(None, most=most, after_call=lambda result, secs: True)
            except tf.errors.OpError:
                yield from map(self._fetches.rebuild, self._take_all(runner.session))
                raise
            secs, taken = time.perf_counter() - start, self._take_all(runner.session)
            size = sum(_bytes_in(value) for batch in taken for value in batch)
            growth = min(2, _MOST_SECS_AHEAD / secs, _MOST_BYTES_AHEAD / max(size, 1))
            most = max(int(len(taken) * growth), 1)
            yield from map(self._fetches.rebuild, taken)

    def _take_all(self, session: Session) -> list[list[Any]]:
        with tf_internals.eager():
            handle = session.state.resource(Ref.of(self._queue.queue_ref))
            take = functools.partial(
                tf.raw_ops.QueueDequeueV2, handle=handle, component_types=self._queue.dtypes
            )
            count = int(tf.raw_ops.QueueSizeV2(handle=handle))
            return [[value.numpy() for value in take()] for _ in range(count)]


def _bytes_in(value: Any) -> int:
    if isinstance(value, bytes):
        return len(value)
    return sum(map(len, value.flat)) if value.dtype == object else int(value.nbytes)
