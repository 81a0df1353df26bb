"""Runs a step many times in one call, and answers hooks' fetches about its last run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.engine.compiling import compile_loop
from tpu_trainer.engine.fetching import Fetches, convert_feeds
from tpu_trainer.engine.planning import Parts, Plan, frontier, make_plan
from tpu_trainer.engine.program.model import Ref
from tpu_trainer.engine.session import Session
from tpu_trainer.engine.step import Step

_NO_LIMIT = 2**62


@dataclasses.dataclass(frozen=True)
class LoopResult:
    iterations: int
    global_step: int
    input_ended: bool
    reports: list[Any] | None = None  # None if no step ran.
    compiled: bool = False  # Whether this was the first run of its variant.


class Loop:
    """The compiled form of a `Step`, in as many variants as hooks' fetches and feeds call for.

    A whole step computes fetches along with everything else, so run it once to fetch from it.
    Otherwise fetches are computed once, by `fetched`, from what replica 0 had in the last step.
    """

    def __init__(self, session: Session, step: Step) -> None:
        self._session = session
        self._step = step
        self._parts = Parts(step)
        self._aliases = {Ref.of(tensor): alias for tensor, alias in step.aliases}
        self._variants: dict[tuple[Any, ...], tuple[Plan, Any]] = {}
        self._repeats = 0
        # Only grows, so that hooks which fetch now and then cause one compilation, not many.
        self._ever_watched: dict[Ref, tf.Tensor] = {}
        self._last_values: dict[Ref, tf.Tensor] = {}

    def run(
        self,
        iterations: int,
        *,
        until_step: int | None = None,
        fetches: Fetches | None = None,
        feed_dict: Mapping[Any, Any] | None = None,
    ) -> LoopResult:
        """Runs until `iterations` are done, the global step is reached, or the input ends."""
        with tf_internals.eager():
            feeds = convert_feeds(self._session.graph, feed_dict)
            known = len(self._variants)
            plan, function = self.compile(fetches, feeds)
            last_step = _NO_LIMIT if until_step is None else until_step
            # An error would take the count of finished steps with it, so those run one at a time.
            at_once, done = 1 if plan.may_run_out else iterations, 0
            while True:
                made, global_step, ended = self._call(plan, function, feeds, at_once, last_step)
                done += made
                if made < at_once or done >= iterations or self._was_told_to_stop(plan):
                    break
            if not done:
                return LoopResult(0, global_step, ended)
            reports = [self._last_values[Ref.of(each)].numpy() for each in self._step.reports]
            return LoopResult(done, global_step, ended, reports, len(self._variants) > known)

    def fetched(self, fetches: Fetches) -> Any:
        """The values of the fetches that were given to the last `run` that made a step."""
        with tf_internals.eager():
            if self._step.is_whole:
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
                values = self._session.compute(
                    fetches.tensors, fetches.ops, known, self._parts.all_ops
                )
            return fetches.rebuild([value.numpy() for value in values])

    def compile(
        self, fetches: Fetches | None = None, feeds: Mapping[Ref, tf.Tensor] | None = None
    ) -> tuple[Plan, Any]:
        """The plan and the concrete function that `run` would call."""
        watch, extra_ops = self._extras(fetches)
        fed = frozenset(feeds or ())
        key = tuple(map(Ref.of, watch)), tuple(extra_ops), fed
        if key not in self._variants:
            state = self._session.state
            with tf_internals.eager():
                plan = make_plan(state, self._step, self._parts, watch, extra_ops, fed)
                function = state.workspace.reuse(plan, lambda: compile_loop(state.placement, plan))
            self._variants[key] = plan, function
        return self._variants[key]

    def _call(
        self, plan: Plan, function: Any, feeds: dict[Ref, tf.Tensor], most: int, last_step: int
    ) -> tuple[int, int, bool]:
        """Returns the steps made, the global step, and whether the input ended."""
        state = self._session.state
        externals = [feeds[r] if r in feeds else state.resource(r) for r, _ in plan.externals]
        try:
            with tf.device(state.placement.host):
                limits = tf.constant([most, last_step, self._repeats], tf.int64)
                counts, watched = function(limits, *externals)
        except tf.errors.OutOfRangeError:
            if not plan.may_run_out:
                raise
            return 0, int(plan.global_step.primary.numpy()), True
        made, global_step, self._repeats, ended = counts.numpy().tolist()
        if made:
            self._last_values = feeds | {
                w.ref: v for w, v in zip(plan.watched, watched, strict=True)
            }
        return made, global_step, bool(ended)

    def _was_told_to_stop(self, plan: Plan) -> bool:
        return plan.stop_if is not None and bool(self._last_values[plan.stop_if])

    def _is_read_afterwards(self, tensor: tf.Tensor) -> bool:
        return Ref.of(tensor) in self._session.state.trace.reference_reads

    def _extras(
        self, fetches: Fetches | None
    ) -> tuple[Sequence[tf.Tensor], Sequence[tf.Operation]]:
        """What the step must return and run, beyond its own work, to answer `fetches`."""
        if self._step.is_whole:
            if fetches is None:
                return (), ()
            return [t for t in fetches.tensors if not self._is_read_afterwards(t)], fetches.ops
        if fetches:
            for tensor in frontier([*fetches.tensors, *fetches.ops], self._parts.all_ops):
                watched = self._aliases.get(Ref.of(tensor), tensor)
                self._ever_watched[Ref.of(watched)] = watched
        return list(self._ever_watched.values()), ()
