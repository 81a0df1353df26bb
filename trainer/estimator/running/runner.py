"""A session, its hooks and its loop: what training, evaluation and prediction have in common."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.engine import Fetches, Loop, LoopResult, Pacer, Session, Workspace
from tpu_trainer.estimator.graph.building import ModelGraph
from tpu_trainer.estimator.running.hooks import Hooks
from tpu_trainer.estimator.running.startup import Startup
from tpu_trainer.estimator.specs import Hook

# Off a TPU, a long loop is run in calls of about this length, to show progress between them.
_CALL_SECS = 2.0
_OWN_FETCH = -1  # No hook has this number.


@dataclasses.dataclass(frozen=True)
class Round:
    """The steps between one `before_run` and its `after_run`."""

    iterations: int
    global_step: int
    reports: list[Any] | None
    fetched: Any = None


class Runner:
    def __init__(self, graph: ModelGraph, hooks: Sequence[Hook], checkpoint: str | None) -> None:
        """Call within `trace.building()`. It finishes the graph."""
        self._graph = graph
        self._startup = Startup(
            graph.trace, graph.model, graph.spec.scaffold, checkpoint, graph.mode
        )
        self.hooks = Hooks(hooks)
        self.hooks.begin()
        self._startup.finalize()
        self._coordinator = tf.train.Coordinator()
        self._pacer = Pacer()
        self._stop_requested = False
        self.input_ended = False

    @contextlib.contextmanager
    def running(self, workspace: Workspace) -> Iterator[None]:
        """Starts the session and the hooks. Hooks see the end only if nothing went wrong."""
        with Session(self._graph.trace, workspace) as self.session:
            with self._as_default():
                self.saver = self._startup.run(self.session)
                self.session.run(self._graph.feed.initializers)
            self._loop = Loop(self.session, self._graph.step)
            try:
                with self._as_default():
                    for queue_runner in tf.compat.v1.get_collection(
                        tf.compat.v1.GraphKeys.QUEUE_RUNNERS
                    ):
                        queue_runner.create_threads(
                            self.session, self._coordinator, daemon=True, start=True
                        )
                    self.hooks.after_create_session(self.session, self._coordinator)
                yield
                with self._as_default():
                    self.hooks.end(self.session)
            finally:
                self._coordinator.request_stop()
                self._coordinator.join(ignore_live_threads=True)  # Raises what a thread raised.

    @property
    def should_stop(self) -> bool:
        return self._stop_requested or self.input_ended or self._coordinator.should_stop()

    def round_length(self) -> int:
        """The most iterations that may run before the hooks are called again."""
        length = self._graph.layout.loop_length
        if length is not None:
            return length.iterations or self._pacer.iterations_in(length.secs or 0)
        return 1 if self.hooks.watch_runs else self._pacer.iterations_in(_CALL_SECS)

    def run_round(
        self,
        original_fetches: Any,
        *,
        most: int = sys.maxsize,
        until_step: int | None = None,
        fetch: Any = None,
        after_call: Callable[[LoopResult, float], None] | None = None,
        before_hooks: Callable[[int], None] | None = None,
    ) -> Round:
        """Runs one round, or less of it to stay within `most` iterations and `until_step`."""
        with self._as_default():
            request = self.hooks.before_run(self.session, original_fetches)
            wanted = request.fetches | ({} if fetch is None else {_OWN_FETCH: fetch})
            fetches = Fetches(self.session.graph, wanted) if wanted else None

            length, done, reports = min(most, self.round_length()), 0, None
            on_tpu = self._graph.layout.placement.is_tpu
            while True:
                count = min(
                    length - done, length if on_tpu else self._pacer.iterations_in(_CALL_SECS)
                )
                start = time.perf_counter()
                result = self._loop.run(
                    count, until_step=until_step, fetches=fetches, feed_dict=request.feeds
                )
                secs = time.perf_counter() - start
                self._pacer.record(result.iterations, secs)
                done += result.iterations
                if result.iterations:
                    reports = result.reports
                    if after_call:
                        after_call(result, secs)
                reached = until_step is not None and result.global_step >= until_step
                if done == length or reached or result.iterations < count:
                    break

            self.input_ended = result.input_ended
            values = self._loop.fetched(fetches) if done and fetches else {}
            if done:
                if before_hooks:
                    before_hooks(result.global_step)
                self.hooks.after_run(request, values)
            self._stop_requested |= request.context.stop_requested
            return Round(done, result.global_step, reports, values.get(_OWN_FETCH))

    def _as_default(self) -> Any:
        # Hooks look their tensors up in the default graph.
        return self._graph.trace.graph.as_default()
