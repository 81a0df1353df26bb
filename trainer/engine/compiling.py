"""Builds the one `tf.function` that runs many steps of a plan."""

import time
from typing import Any, NamedTuple

import tensorflow as tf

from tpu_trainer.devices import Placement
from tpu_trainer.engine.planning import Plan, Watched
from tpu_trainer.engine.replicas import Values, restore_shapes, run_replicas


class _Progress(NamedTuple):
    """What the loop carries from one step to the next."""

    iterations: tf.Tensor
    global_step: tf.Tensor
    repeats: tf.Tensor  # Runs since the global step last changed.
    exhausted: tf.Tensor
    stopped: tf.Tensor
    secs: tf.Tensor
    input_secs: tf.Tensor  # Of those, the ones spent waiting for batches.
    watched: list[tf.Tensor]


def compile_loop(placement: Placement, plan: Plan) -> tf.types.experimental.ConcreteFunction:
    """Returns `loop(limits, *externals) -> (counts, watched)`.

    `limits` holds the most iterations to run, the global step at which to stop, `repeats`, and the
    milliseconds after which to start no further step.
    `counts` holds the iterations run, the global step, `repeats`, whether the input ended, and the
    microseconds that it all took, and that waiting for input did.
    They are tensors so that a loop of any length runs the same code.
    """

    def loop(limits: tf.Tensor, *externals: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        most, last_step, repeats, milliseconds = tf.unstack(limits)
        most_secs, started = tf.cast(milliseconds, tf.float64) / 1000, _now(placement, plan)
        values = dict(zip((ref for ref, _ in plan.externals), externals, strict=True))

        def goes_on(now: _Progress) -> tf.Tensor:
            within_limits = (now.iterations < most) & (now.global_step < last_step)
            return within_limits & (now.secs <= most_secs) & ~now.stopped

        def iterate(now: _Progress) -> list[_Progress]:
            after = _pull_and_step(placement, plan, dict(values), now)
            with tf.control_dependencies([after.global_step]):
                return [after._replace(secs=_now(placement, plan) - started)]

        no, zero = tf.constant(False), tf.zeros([], tf.float64)
        blanks = [_blank(each) for each in plan.watched]
        start = _Progress(
            tf.constant(0, tf.int64),
            _read_step(plan),
            repeats,
            no,
            no,
            zero,
            zero,
            blanks,
        )
        scalar, unknown = tf.TensorShape([]), tf.TensorShape(None)
        (end,) = tf.while_loop(
            goes_on,
            iterate,
            [start],
            shape_invariants=[_Progress(*[scalar] * 7, [unknown] * len(blanks))],  # type: ignore[call-arg]
            parallel_iterations=1,
        )
        counts = [end.iterations, end.global_step, end.repeats, tf.cast(end.exhausted, tf.int64)]
        with tf.control_dependencies(counts):  # A step may advance the count before it ends.
            all_secs = _now(placement, plan) - started
        counts += [tf.cast(secs * 1e6, tf.int64) for secs in (all_secs, end.input_secs)]
        return tf.stack(counts), end.watched

    specs = [tf.TensorSpec([4], tf.int64), *(spec for _, spec in plan.externals)]
    return tf.function(loop, autograph=False).get_concrete_function(*specs)


def _pull_and_step(placement: Placement, plan: Plan, values: Values, now: _Progress) -> Any:
    """Steps only if every source has a batch.

    A plain `get_next` that fails would still let the ops that need no batch run, the global
    step's increment among them.
    """
    workers = placement.workers
    if not plan.sources and workers.count == 1:
        return _step(placement, plan, values, now)
    types = [
        {
            "output_types": [spec.dtype for _, spec in source.outputs],
            "output_shapes": [spec.shape for _, spec in source.outputs],
        }
        for source in plan.sources
    ]
    optionals, present = [], []
    with tf.control_dependencies([now.secs]):
        asked = _now(placement, plan)
    waiting = _note_waiting(plan, 1, asked)
    for source, attrs in zip(plan.sources, types, strict=True):
        with tf.device(source.host), tf.control_dependencies([waiting]):
            iterator = values[source.iterator]
            optionals.append(tf.raw_ops.IteratorGetNextAsOptional(iterator=iterator, **attrs))
            present.append(tf.raw_ops.OptionalHasValue(optional=optionals[-1]))

    with tf.control_dependencies([_note_waiting(plan, 0, *present)]):
        answered = _now(placement, plan)
    with tf.device(placement.host), tf.control_dependencies([answered]):
        has_batches = tf.identity(present[0]) if len(present) == 1 else tf.reduce_all(present)
        now = now._replace(input_secs=now.input_secs + (answered - asked))
        if workers.count > 1:  # One that has no batch, or has stopped, ends the loop for all.
            has_batches = workers.all_agree(has_batches)

    def step() -> _Progress:
        for source, optional, attrs in zip(plan.sources, optionals, types, strict=True):
            with tf.device(source.host):
                batch = tf.raw_ops.OptionalGetValue(optional=optional, **attrs)
            values.update(zip((ref for ref, _ in source.outputs), batch, strict=True))
        return _step(placement, plan, values, now)

    def stop() -> _Progress:
        return now._replace(exhausted=tf.constant(True), stopped=tf.constant(True))

    return tf.cond(has_batches, step, stop)


def _step(placement: Placement, plan: Plan, values: Values, now: _Progress) -> _Progress:
    values |= {ref: variable.primary.handle for ref, variable in plan.variables}
    if plan.input:
        # A call that has a device would send every host's batches through that one.
        with tf.device(placement.host if len(placement.hosts) == 1 else None):
            plan.input.add_call(values)
        restore_shapes(values, plan.input.outputs, dict(plan.shapes))

    wanted = [ref for _, ref in plan.gathered] + [w.ref for w in plan.watched if w.on_replica]
    replicas = run_replicas(placement, plan, values, (now.global_step, now.repeats), wanted)

    if plan.host:
        with tf.device(placement.host):
            own = [tf.concat([each[ref] for each in replicas], 0) for _, ref in plan.gathered]
            joined = placement.workers.concatenate(own)
            values.update(zip((ref for ref, _ in plan.gathered), joined, strict=True))
            plan.host.add_call(values)

    watched = {w.ref: (replicas[0] if w.on_replica else values)[w.ref] for w in plan.watched}
    global_step = _read_step(plan)
    return _Progress(
        iterations=now.iterations + 1,
        global_step=global_step,
        repeats=(now.repeats + 1) * tf.cast(tf.equal(global_step, now.global_step), tf.int64),
        exhausted=now.exhausted,
        secs=now.secs,
        input_secs=now.input_secs,
        stopped=now.stopped if plan.stop_if is None else tf.reshape(watched[plan.stop_if], []),
        watched=[watched[each.ref] for each in plan.watched],
    )


def _note_waiting(plan: Plan, is_waiting: int, *after: tf.Tensor) -> tf.Operation:
    with tf.control_dependencies(after):
        return plan.awaits_input.primary.assign(is_waiting, read_value=False)


def _now(placement: Placement, plan: Plan) -> tf.Tensor:
    with tf.device(placement.host):
        if not plan.is_deterministic:
            return tf.timestamp()
        # TensorFlow then refuses to tell the time. With no Python to ask, loops run to their end.
        if placement.is_remote:
            return tf.zeros([], tf.float64)
        return tf.ensure_shape(tf.numpy_function(time.time, [], tf.float64), [])


def _read_step(plan: Plan) -> tf.Tensor:
    return tf.raw_ops.ReadVariableOp(resource=plan.global_step.primary.handle, dtype=tf.int64)


def _blank(watched: Watched) -> tf.Tensor:
    if watched.dtype == tf.variant:
        return tf.raw_ops.OptionalNone()
    return tf.zeros([], watched.dtype)
