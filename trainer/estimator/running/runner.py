"""A session, its hooks and its loop: what training, evaluation and prediction have in common."""

import contextlib
import dataclasses
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import signals, stopwatch
from tpu_trainer.common.errors import DevicesLostError, TrainerError
from tpu_trainer.devices import Placement, session_config, workers
from tpu_trainer.engine import (
    Fetches,
    Loop,
    LoopResult,
    Session,
    Workspace,
    check_variables_fit,
    error_messages,
)
from tpu_trainer.estimator.graph.model_graph import ModelGraph
from tpu_trainer.estimator.running.hooks import Hooks, Request
from tpu_trainer.estimator.running.session_init import SessionInit
from tpu_trainer.estimator.running.watchdog import Watchdog
from tpu_trainer.estimator.specs import Hook

# A long loop is run in calls of about this length, to show progress between them.
_CALL_SECS = 2.0
_TPU_CALL_SECS = 8.0
_OWN_FETCH = -1  # No hook has this number.


@dataclasses.dataclass(frozen=True)
class Round:
    """The steps between one `before_run` and its `after_run`."""

    iterations: int
    global_step: int
    reports: list[Any] | None
    fetched: Any = None


class Runner:
    def __init__(
        self,
        graph: ModelGraph,
        hooks: Sequence[Hook],
        checkpoint: str | None,
        watch: stopwatch.Stopwatch | None = None,
    ) -> None:
        """Call within `trace.building()`. It finishes the graph."""
        self._graph, self._checkpoint = graph, checkpoint
        graph.trace.leave_masters_on_host(graph.step)
        self._session_init = SessionInit(
            graph.trace, graph.model, graph.spec.scaffold, checkpoint, graph.mode
        )
        self.hooks = Hooks(hooks)
        self.hooks.begin()
        self._session_init.finalize()
        self.watchdog = Watchdog(graph.model.config, graph.replication.placement)
        self._coordinator = tf.train.Coordinator()
        self._stop_requested = False
        self._has_stepped = False
        self._idle_at: int | None = None  # The global step, if the last round made no step.
        self.watch = watch or stopwatch.Stopwatch()
        self.input_ended = False

    @contextlib.contextmanager
    def running(
        self, workspace: Workspace, before_hooks: Callable[[], None] = lambda: None
    ) -> Iterator[None]:
        """Starts the session and the hooks. Hooks' `end` is called only if nothing is raised.

        `before_hooks` is called once the variables have values, which hooks may go on to copy.
        """
        placement, config = self._graph.replication.placement, self._graph.model.config
        options = session_config.step_options(config.session_config, placement.kind)
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(_detecting_lost_devices(placement))
            self.session = cleanup.enter_context(Session(self._graph.trace, workspace))
            check_variables_fit(self.session.state)
            self.loop = Loop(
                self.session, self._graph.step, self._wait_for_steps, self.watch, options
            )
            cleanup.callback(self.loop.close)
            # Joining raises whatever a queue runner's thread raised.
            cleanup.callback(self._coordinator.join, ignore_live_threads=True)
            cleanup.callback(self._coordinator.request_stop)
            with self._as_default():
                with self.watch.timing(stopwatch.CHECKPOINTS):
                    self.saver = self._session_init.run(self.session, self._checkpoint)
                before_hooks()
                self.session.run(self._graph.feed.initializers)
                for each in v1.get_collection(v1.GraphKeys.QUEUE_RUNNERS):
                    each.create_threads(self.session, self._coordinator, daemon=True, start=True)
                self.hooks.after_create_session(self.session, self._coordinator)
            yield
            with self._as_default():
                self.hooks.end(self.session)

    @property
    def should_stop(self) -> bool:
        signals.raise_if_pending()
        return self._stop_requested or self.input_ended or self._coordinator.should_stop()

    def run_round(
        self,
        original_fetches: Any,
        *,
        most: int = sys.maxsize,
        until_step: int | None = None,
        fetch: Any = None,
        after_call: Callable[[LoopResult, float], bool] | None = None,
        before_hooks: Callable[[int], None] | None = None,
    ) -> Round:
        """Runs one round, or less of it to stay within `most` iterations and `until_step`.

        A signal ends it early, and so does `after_call` by returning True.
        """
        replication = self._graph.replication
        call_secs = _TPU_CALL_SECS if replication.placement.is_tpu else _CALL_SECS
        with self._as_default():
            request = self.hooks.before_run(self.session, original_fetches)
            wanted = request.fetches | ({} if fetch is None else {_OWN_FETCH: fetch})
            fetches = Fetches(self.session.graph, wanted) if wanted else None

            runs, secs = self._until_hooks_are_due(request)
            length, end, done, reports = min(most, runs), time.perf_counter() + secs, 0, None
            goes_on = True
            while goes_on:
                start = time.perf_counter()
                result = self._run_loop(
                    length - done, min(call_secs, end - start), until_step, fetches, request.feeds
                )
                done += result.iterations
                goes_on = (
                    result.out_of_time
                    and time.perf_counter() < end
                    and signals.secs_pending() is None
                )
                if result.iterations:
                    reports, self._has_stepped = result.reports, True
                    if after_call and after_call(result, time.perf_counter() - start):
                        break

            self.input_ended = result.input_ended
            self._check_progress(done, result.global_step, until_step)
            values = self.loop.fetched(fetches) if done and fetches else {}
            if done:
                if before_hooks:
                    before_hooks(result.global_step)
                self.hooks.after_run(request, values)
                if replication.loop_length is None:
                    self.hooks.count_unseen(done - 1)
            self._stop_requested |= request.context.stop_requested
            return Round(done, result.global_step, reports, values.get(_OWN_FETCH))

    def _check_progress(self, done: int, step: int, until_step: int | None) -> None:
        """One round may run no step, if a hook moved the global step. Two would loop for ever."""
        if not done and step == self._idle_at:
            raise TrainerError(
                f"A round must run at least one step; two in a row ran none, at step {step}, on "
                f"the way to step {until_step}. Check what else writes the global step."
            )
        self._idle_at = None if done else step

    def _until_hooks_are_due(self, request: Request) -> tuple[int, float]:
        """The steps and the seconds until the hooks must next be called."""
        length = self._graph.replication.loop_length
        if length is None:
            return self.hooks.steps_until_due(request)
        return length.most_iterations, length.secs or math.inf

    def _run_loop(
        self, count: int, secs: float, until_step: int | None, fetches: Fetches | None, feeds: Any
    ) -> LoopResult:
        try:
            return self.loop.run(
                count, secs=secs, until_step=until_step, fetches=fetches, feed_dict=feeds
            )
        except tf.errors.OpError as error:
            raise error_messages.explained(error, self.session.graph) from None

    def _wait_for_steps(self, call: Future[Any]) -> Any:
        loop = self.loop
        return self.watchdog.wait(call, self._describe_wait, loop.is_stuck_on_input, loop.interrupt)

    def _describe_wait(self) -> str:
        if self.loop.is_stuck_on_input():
            return "input_fn to give the next batch"
        devices = self._graph.replication.placement.describe()
        step = "a step" if self._has_stepped else "the first step, which includes compiling,"
        return f"{step} to finish ({devices})"

    def _as_default(self) -> Any:
        # Hooks look their tensors up in the default graph.
        return self._graph.trace.graph.as_default()


@contextlib.contextmanager
def _detecting_lost_devices(placement: Placement) -> Iterator[None]:
    """Turns the errors caused by a lost TPU or worker into `DevicesLostError`."""
    try:
        with placement.watching():
            yield
    except tf.errors.OpError as error:
        is_silence = isinstance(error, tf.errors.UnavailableError | tf.errors.AbortedError)
        if placement.workers.count > 1 and (is_silence or "Collective" in error.message):
            raise workers.lost(error) from None
        if not (is_silence and placement.is_remote):
            raise
        raise DevicesLostError(
            f"The TPU has stopped answering ({type(error).__name__}). Run the same command again "
            "once it is back: it continues from the last checkpoint."
        ) from None
