"""Runs a step many times per call, and serves hooks' fetches from the last iteration."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import tensorflow as tf

from tpu_trainer.common import background, stopwatch, tf_internals
from tpu_trainer.common.errors import DevicesLostError
from tpu_trainer.engine.fetches import Fetches, convert_feeds
from tpu_trainer.engine.ir.program import Ref
from tpu_trainer.engine.loops import CompiledLoop, Counts, Limits, calling_thread, compile_loop
from tpu_trainer.engine.plan import Parts, Plan, frontier, make_plan
from tpu_trainer.engine.session import Session
from tpu_trainer.engine.step import Step

_NO_LIMIT = 2**62
_FOREVER_SECS = 1e9


@dataclasses.dataclass(frozen=True)
class LoopResult:
    """What one `Loop.run` did."""

    iterations: int
    global_step: int
    input_ended: bool
    reports: list[Any] | None = None  # None if no step ran.
    compiled: bool = False  # Whether this was the first run of its variant.
    out_of_time: bool = False  # Whether it stopped only because time ran out.


class _Call(NamedTuple):
    plan: Plan
    loop: CompiledLoop
    outcome: Future[Any]


@contextlib.contextmanager
def _ready_to_call(host: str, options: tf.compat.v1.ConfigProto | None) -> Iterator[None]:
    with tf_internals.eager(), tf_internals.calling_with(options), tf.device(host):
        yield


class Loop:
    """A compiled `Step`, with one variant for each set of hook fetches and feeds.

    An unreplicated step computes its fetches as it runs, so run one iteration at a time to fetch
    from it. For a replicated step, `fetched` computes them afterwards from replica 0's last values.
    """

    def __init__(
        self,
        session: Session,
        step: Step,
        wait: Callable[[Future[Any]], Any] = Future.result,
        watch: stopwatch.Stopwatch | None = None,
        options: tf.compat.v1.ConfigProto | None = None,
    ) -> None:
        """Steps run on a background thread.

        Args:
            wait: Blocks until a call on that thread has finished. Returns its result, or raises.
            watch: Accumulates the time spent computing, compiling and waiting for input.
            options: Merged into the runtime's options for optimizing the step.
        """
        self._session = session
        self._step = step
        self._wait = wait
        self._watch = watch or stopwatch.Stopwatch()
        # A small model's step takes 0.4 ms, so nothing that can be kept is redone for each call.
        placement = session.state.placement
        self._thread = calling_thread("loop", placement, _ready_to_call(placement.host, options))
        self._stacked = functools.lru_cache(1)(functools.partial(tf.constant, dtype=tf.int64))
        self._known_step: tuple[int, int] | None = None  # `state.writes`, and the global step.
        self._last_call: _Call | None = None
        self._is_interrupted = False
        self._waits_for_input = False
        # Called with an input error between two steps. Returns whether to continue.
        self.recover_input: Callable[[tf.errors.OpError], bool] | None = None
        self.batches_taken: collections.Counter[Ref] = collections.Counter()  # By iterator.
        self.unsaveable_ops: set[str] = set()
        self._parts = Parts(step)
        self._aliases = {Ref.of(tensor): alias for tensor, alias in step.aliases}
        self._variants: dict[tuple[Any, ...], tuple[Plan, CompiledLoop]] = {}
        self.repeats = 0  # Runs since the global step last changed.
        # Only grows, so that hooks which fetch occasionally cause one recompilation, not many.
        self._ever_watched: dict[Ref, tf.Tensor] = {}
        self._last_values: dict[Ref, tf.Tensor] = {}

    def close(self) -> None:
        with tf_internals.eager():
            if self._last_call is not None and self._is_interrupted and self.is_idle:
                # The next session may get the same variable.
                self._last_call.plan.interrupted.primary.assign(0)
            for _, compiled in self._variants.values():
                compiled.end_session()
        self.recover_input = None
        self._thread.close()

    @property
    def is_idle(self) -> bool:
        """Whether the last call ran to its end, leaving no step half done."""
        call = self._last_call and self._last_call.outcome
        return not call or (call.done() and call.exception() is None)

    def is_stuck_on_input(self) -> bool:
        """Whether the last call is between steps, waiting for a batch or unable to get one."""
        if self._waits_for_input or self._last_call is None or self.is_idle:
            return self._waits_for_input
        with tf_internals.eager():
            return self._last_call.loop.awaits_input()

    def wait_for_input(self, outcome: Future[Any], most_secs: float | None = None) -> bool:
        """Waits for an iterator operation, with stall detection. Returns whether it finished."""
        self._waits_for_input = True
        try:
            self._wait(
                background.start("input", lambda: concurrent.futures.wait([outcome], most_secs))
            )
        finally:
            self._waits_for_input = False
        return outcome.done()

    def interrupt(self) -> None:
        """Stops the running call once it has used the batches that it has already requested."""
        if self._last_call is not None and not self._is_interrupted:
            self._is_interrupted = True
            with tf_internals.eager():
                self._last_call.plan.interrupted.primary.assign(1)

    def run(
        self,
        iterations: int,
        *,
        secs: float = _FOREVER_SECS,
        until_step: int | None = None,
        fetches: Fetches | None = None,
        feed_dict: Mapping[Any, Any] | None = None,
    ) -> LoopResult:
        """Runs until `iterations` are done, time is up, the step is reached or the input ends."""
        with tf_internals.eager():
            feeds = convert_feeds(self._session.graph, feed_dict)
            known = len(self._variants)
            plan, compiled = self.compile(fetches, feeds)
            self.unsaveable_ops.update(plan.unsaveable_ops)
            last_step = _NO_LIMIT if until_step is None else until_step
            # If the input can raise OutOfRangeError mid-step, the count of finished steps would be
            # lost with it. So such steps run one per call.
            at_once, done, end = 1 if plan.may_run_out else iterations, 0, time.monotonic() + secs
            while True:
                limits = Limits(at_once, last_step, int(max(secs, 0) * 1000), self.repeats)
                made, global_step, ended = self._call(plan, compiled, feeds, limits)
                done += made
                has_more = not ended and done < iterations and global_step < last_step
                has_more = has_more and made > 0 and not self._was_told_to_stop(plan)
                if not (has_more and plan.may_run_out and time.monotonic() < end):
                    break
            if not done:
                return LoopResult(0, global_step, ended)
            reports = [self._last_values[Ref.of(each)].numpy() for each in self._step.reports]
            return LoopResult(
                done, global_step, ended, reports, len(self._variants) > known, has_more
            )

    def fetched(self, fetches: Fetches) -> Any:
        """The values of `fetches`, which must have been given to the last `run` that stepped."""
        if self._step.is_unreplicated:
            late = [tensor for tensor in fetches.tensors if self._is_read_afterwards(tensor)]
            known = dict(self._last_values)
            known.update(zip(map(Ref.of, late), self._session.compute(late), strict=True))
            values = [known[Ref.of(tensor)] for tensor in fetches.tensors]
        else:
            known = self._last_values | {
                ref: self._last_values[Ref.of(alias)]
                for ref, alias in self._aliases.items()
                if Ref.of(alias) in self._last_values
            }
            values = self._session.compute(fetches.tensors, fetches.ops, known, self._parts.all_ops)
        return fetches.rebuild([value.numpy() for value in values])

    def compile(
        self, fetches: Fetches | None = None, feeds: Mapping[Ref, tf.Tensor] | None = None
    ) -> tuple[Plan, CompiledLoop]:
        """The plan and the compiled loop that `run` would use. They are built on first use."""
        watch, extra_ops = self._extras(fetches)
        fed = frozenset(feeds or ())
        key, state = (tuple(map(Ref.of, watch)), tuple(extra_ops), fed), self._session.state
        # A later variant may have given each replica its own copy of a variable that this shares.
        if key not in self._variants or self._variants[key][0].separate != state.separate:
            with tf_internals.eager(), self._watch.timing(stopwatch.COMPILING):
                plan = make_plan(state, self._step, self._parts, watch, extra_ops, fed)
                compiled = state.workspace.reuse(plan, lambda: compile_loop(state.placement, plan))
            self._variants[key] = plan, compiled
        return self._variants[key]

    def _call(
        self, plan: Plan, compiled: CompiledLoop, feeds: dict[Ref, tf.Tensor], limits: Limits
    ) -> tuple[int, int, bool]:
        """Returns the steps made, the global step, and whether the input ended."""
        state = self._session.state
        state.workspace.restore_cache.invalidate()
        externals = [feeds[r] if r in feeds else state.resource(r) for r, _ in plan.externals]
        state.workspace.await_remote_writes()
        writes, known, self._known_step = state.writes, self._known_step, None
        step_before = known[1] if known and known[0] == writes else plan.global_step.read_count()
        started = time.perf_counter()
        is_first = self._last_call is None or self._last_call.plan is not plan
        outcome = self._thread.submit(lambda: compiled.run(self._stacked(limits), externals))
        self._last_call = _Call(plan, compiled, outcome)
        try:
            stacked_counts, watched = self._wait(outcome)
        except DevicesLostError:
            raise
        except BaseException as error:
            compiled.give_up()
            global_step = plan.global_step.read_count()
            # Other workers would be left in the middle of the step.
            may_end = plan.may_run_out and state.placement.workers.count == 1
            if may_end and isinstance(error, tf.errors.OutOfRangeError):
                self._last_call = None
                return 0, global_step, True
            made = global_step - step_before
            self._count_batches(plan, made)
            if not self._recovers_from(error):
                raise
            rest = limits._replace(iterations=max(limits.iterations - made, 1))
            more, global_step, ended = self._call(plan, compiled, feeds, rest)
            # If the retry ran no step, there are no values to report.
            return more and made + more, global_step, ended
        counts = Counts(*stacked_counts.numpy().tolist())
        busy, waiting = counts.microseconds / 1e6, counts.input_microseconds / 1e6
        self._watch.secs[stopwatch.COMPUTE] += busy - waiting
        self._watch.secs[stopwatch.INPUT] += waiting
        if is_first:  # The runtime optimises a function before it first runs it.
            self._watch.secs[stopwatch.COMPILING] += time.perf_counter() - started - busy
        self.repeats, self._known_step = counts.repeats, (writes, counts.global_step)
        self._count_batches(plan, counts.iterations)
        if counts.iterations:
            self._last_values = feeds | {
                w.ref: v for w, v in zip(plan.watched, watched, strict=True)
            }
        return counts.iterations, counts.global_step, bool(counts.input_ended)

    def _recovers_from(self, error: BaseException) -> bool:
        if not isinstance(error, tf.errors.OpError) or self.recover_input is None:
            return False
        return self.is_stuck_on_input() and self.recover_input(error)

    def _count_batches(self, plan: Plan, steps: int) -> None:
        for source in plan.sources:
            self.batches_taken[source.iterator] += steps

    def _was_told_to_stop(self, plan: Plan) -> bool:
        return plan.stop_if is not None and bool(self._last_values[plan.stop_if])

    def _is_read_afterwards(self, tensor: tf.Tensor) -> bool:
        return Ref.of(tensor) in self._session.state.trace.reference_reads

    def _extras(
        self, fetches: Fetches | None
    ) -> tuple[Sequence[tf.Tensor], Sequence[tf.Operation]]:
        """The extra tensors to return and ops to run, so that `fetches` can be served."""
        if self._step.is_unreplicated:
            if fetches is None:
                return (), ()
            return [t for t in fetches.tensors if not self._is_read_afterwards(t)], fetches.ops
        if fetches:
            for tensor in frontier([*fetches.tensors, *fetches.ops], self._parts.all_ops):
                watched = self._aliases.get(Ref.of(tensor), tensor)
                self._ever_watched[Ref.of(watched)] = watched
        return list(self._ever_watched.values()), ()
