"""The loop that reads a batch, steps, and finishes on the host, one after the other.

On a CPU these share the same cores, so there is nothing to gain by overlapping them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tpu_trainer.devices import Placement
from tpu_trainer.engine.loops import host
from tpu_trainer.engine.loops.exchange import Values
from tpu_trainer.engine.loops.interface import LIMITS, Counts, Limits
from tpu_trainer.engine.loops.replicas import CLOCK, run_replicas, tick
from tpu_trainer.engine.loops.unthreaded import Unthreaded
from tpu_trainer.engine.plan import Plan


class SerialLoop:
    """A `CompiledLoop`."""

    def __init__(self, placement: Placement, plan: Plan) -> None:
        self._plan = plan
        loop = tf.function(functools.partial(_loop, placement, plan), autograph=False)
        self._function = loop.get_concrete_function(LIMITS, *host.signature(plan))
        # `Unthreaded` runs inside a dataset, which would mistake OutOfRangeError for its own end.
        is_unthreaded = plan.is_unthreaded and not plan.may_run_out
        self._unthreaded = Unthreaded(self._function, placement.host) if is_unthreaded else None

    def run(self, limits: tf.Tensor, externals: Sequence[tf.Tensor]) -> Any:
        if self._unthreaded is None:
            return self._function(limits, *externals)
        counts, *watched = self._unthreaded(limits, *externals)
        return counts, watched

    def awaits_input(self) -> bool:
        return bool(self._plan.awaits_input.read_count())

    def give_up(self) -> None:
        """Does nothing: this loop waits for input only between steps."""

    def end_session(self) -> None:
        if self._unthreaded:
            self._unthreaded.forget_arguments()


class _Progress(NamedTuple):
    """What the loop carries from one step to the next."""

    iterations: tf.Tensor
    global_step: tf.Tensor
    repeats: tf.Tensor
    input_ended: tf.Tensor
    stopped: tf.Tensor
    secs: tf.Tensor
    input_secs: tf.Tensor
    watched: list[tf.Tensor]


def _loop(
    placement: Placement, plan: Plan, stacked_limits: tf.Tensor, *externals: tf.Tensor
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    limits, started = Limits(*tf.unstack(stacked_limits)), host.now(placement, plan)

    def goes_on(now: _Progress) -> tf.Tensor:
        with tf.device(placement.host):
            is_short = now.global_step < limits.last_step
            return is_short & host.may_go_on(plan, limits, now.iterations, now.secs, now.stopped)

    def iterate(now: _Progress) -> list[_Progress]:
        after = _pull_and_step(placement, plan, host.bind(plan, externals), now)
        return [after._replace(secs=host.now(placement, plan, after.global_step) - started)]

    no, zero = tf.constant(False), tf.zeros([], tf.float64)
    start = _Progress(
        iterations=tf.constant(0, tf.int64),
        global_step=_read_step(placement, plan),
        repeats=limits.repeats,
        input_ended=no,
        stopped=no,
        secs=zero,
        input_secs=zero,
        watched=[host.blank(each.dtype) for each in plan.watched],
    )
    shapes = tf.nest.map_structure(lambda _: tf.TensorShape([]), start)
    shapes = shapes._replace(watched=[tf.TensorShape(None)] * len(plan.watched))
    (end,) = tf.while_loop(goes_on, iterate, [start], [shapes], parallel_iterations=1)
    # A step may advance the global step before it ends.
    secs = host.now(placement, plan, end.iterations, end.global_step) - started
    counts = Counts(
        end.iterations, end.global_step, end.repeats, end.input_ended, secs * 1e6,
        end.input_secs * 1e6,
    )  # fmt: skip
    return host.stack_counts(counts), end.watched


def _pull_and_step(placement: Placement, plan: Plan, values: Values, now: _Progress) -> Any:
    workers = placement.workers
    if not plan.sources and workers.count == 1:
        return _step(placement, plan, values, now)
    asked = host.now(placement, plan, now.secs)
    batch = host.NextBatch(placement, plan, values, after=asked)
    answered = host.now(placement, plan, batch.are_there)
    with tf.device(placement.host), tf.control_dependencies([answered]):
        has_batches = tf.identity(batch.are_there)
        now = now._replace(input_secs=now.input_secs + (answered - asked))
        if workers.count > 1:  # One that has no batch, or has stopped, ends the loop for all.
            has_batches = workers.logical_and(has_batches)

    def step() -> _Progress:
        batch.unpack(values)
        return _step(placement, plan, values, now)

    def stop() -> _Progress:
        return now._replace(input_ended=tf.constant(True), stopped=tf.constant(True))

    return tf.cond(has_batches, step, stop)


def _step(placement: Placement, plan: Plan, values: Values, now: _Progress) -> _Progress:
    prepared = host.prepare_batches(placement, plan, values)
    # The input may read the model's variables, so all of it comes before the replicas.
    with tf.device(placement.host), tf.control_dependencies(prepared):
        clock = tf.stack([now.global_step, now.repeats])
    inputs = [
        {CLOCK: clock} | {ref: values[refs[replica]] for ref, refs in plan.scattered}
        for replica in range(placement.local_replicas)
    ]
    wanted = [ref for _, ref in plan.gathered] + [w.ref for w in plan.watched if w.on_replica]
    replicas = run_replicas(placement, plan, values, inputs, wanted)
    with tf.control_dependencies(host.finish_step(placement, plan, values, replicas)):
        stepped = _read_step(placement, plan)
    global_step, repeats = tick((now.global_step, now.repeats), stepped)

    watched = {w.ref: (replicas[0] if w.on_replica else values)[w.ref] for w in plan.watched}
    return now._replace(
        iterations=now.iterations + 1,
        global_step=global_step,
        repeats=repeats,
        stopped=now.stopped if plan.stop_if is None else tf.reshape(watched[plan.stop_if], []),
        watched=[watched[each.ref] for each in plan.watched],
    )


def _read_step(placement: Placement, plan: Plan) -> tf.Tensor:
    global_step = host.read(plan.global_step)
    with tf.device(placement.host):
        return tf.ensure_shape(global_step, [])
