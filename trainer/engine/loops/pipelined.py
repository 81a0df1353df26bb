"""The loop that keeps an accelerator busy. Its iteration n does three things at once:

    the devices run step n;
    batch n+1 is read, and copied to them;
    the host finishes step n-1, with its loss, its `host_call` and its metrics.

Nothing in it waits for a value from step n. It need not see the global step to stop in time, since
the plan knows how far one step can move that.
"""

import concurrent.futures
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tpu_trainer.devices import Placement
from tpu_trainer.engine.ir.program import Ref
from tpu_trainer.engine.loops import host
from tpu_trainer.engine.loops.exchange import Values
from tpu_trainer.engine.loops.infeed import Delivery, Infeed
from tpu_trainer.engine.loops.interface import LIMITS, Counts, Limits
from tpu_trainer.engine.loops.lockstep import on_device
from tpu_trainer.engine.loops.replicas import CLOCK, run_replicas
from tpu_trainer.engine.plan import Plan

_DRAIN_SECS = 10.0  # How long the last step may take to end, once we have given up on its input.


class PipelinedLoop:
    """A `CompiledLoop`. After an error in a step, or `give_up`, it cannot run again."""

    def __init__(self, placement: Placement, plan: Plan) -> None:
        self._plan = plan
        self._infeed = Infeed(placement, plan)
        loop = tf.function(_Pipeline(placement, plan, self._infeed).loop, autograph=False)
        self._function = loop.get_concrete_function(LIMITS, *host.signature(plan))
        # For the last call: whether its steps ended cleanly, and the infeed's result.
        self._drained: concurrent.futures.Future[bool] = concurrent.futures.Future()
        self._feeding: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._has_given_up = False

    def run(self, limits: tf.Tensor, externals: Sequence[tf.Tensor]) -> Any:
        self._drained, self._feeding = concurrent.futures.Future(), self._infeed.start(externals)
        try:
            results = self._function(limits, *externals)
        except BaseException:
            self._drained.set_result(False)
            self._infeed.stop()
            raise
        self._drained.set_result(True)
        self._feeding.result()
        if self._has_given_up:  # The infeed may have read a batch that no step took.
            raise concurrent.futures.CancelledError
        return results

    def awaits_input(self) -> bool:
        if self._drained.done():
            has_failed = self._feeding.done() and self._feeding.exception() is not None
            return self._drained.result() and (self._has_given_up or has_failed)
        return not self._has_given_up and bool(self._plan.awaits_input.read_count())

    def give_up(self) -> None:
        if not self._drained.done() and self.awaits_input():
            self._has_given_up = True
            self._infeed.deliver_nothing()
            concurrent.futures.wait([self._drained], _DRAIN_SECS)

    def end_session(self) -> None:
        """Does nothing: this loop keeps no argument between calls."""


class _Finished(NamedTuple):
    """What the host knows of the last step that it finished."""

    clock: tf.Tensor
    stopped: tf.Tensor
    watched: Values


class _Progress(NamedTuple):
    """What the loop carries from one iteration to the next."""

    iterations: tf.Tensor
    secs: tf.Tensor
    input_secs: tf.Tensor
    input_ended: tf.Tensor
    next_input: Delivery  # Its batches are on the devices.
    outputs: list[Values]  # Of the last step, still on the devices.
    last_for_host: Values  # What came with that step's batches.
    finished: _Finished


class _Pipeline:
    """Traces the loop."""

    def __init__(self, placement: Placement, plan: Plan, infeed: Infeed) -> None:
        assert plan.overlap is not None
        self._placement, self._plan, self._infeed = placement, plan, infeed
        self._overlap = plan.overlap
        self._specs = dict(plan.shapes)
        # Hooks may watch large tensors, which stay on the device until the call is over.
        self._left_on_device = [w.ref for w in plan.watched if w.on_replica and not w.is_report]
        self._output_dtypes = {ref: self._specs[ref].dtype for _, ref in plan.gathered}
        self._output_dtypes |= {w.ref: w.dtype for w in plan.watched if w.on_replica}

    def loop(
        self, stacked_limits: tf.Tensor, *externals: tf.Tensor
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        placement, plan = self._placement, self._plan
        self._externals, self._started = host.bind(plan, externals), host.now(placement, plan)
        global_step = host.read(plan.global_step)
        with tf.device(placement.host):
            limits = Limits(*tf.unstack(stacked_limits))
            self._limits = limits._replace(iterations=self._sure_iterations(limits, global_step))
            clock = tf.stack([global_step, limits.repeats])

        start = self._start(clock)
        shapes = tf.nest.map_structure(lambda _: tf.TensorShape(None), start)
        (end,) = tf.while_loop(
            lambda now: tf.reshape(now.next_input.has_batch, []),
            lambda now: [self._iterate(now)],
            [start],
            [shapes],
            parallel_iterations=1,
        )
        self._infeed.stop()
        finished = self._finish_last_step(end) if self._overlap.lags_host else end.finished

        secs = host.now(placement, plan, finished.clock) - self._started
        with tf.device(placement.host):
            global_step, repeats = tf.unstack(finished.clock, 2)
            counts = Counts(
                end.iterations, global_step, repeats, end.input_ended, secs * 1e6,
                end.input_secs * 1e6,
            )  # fmt: skip
            watched = end.outputs[0] | finished.watched
            return host.stack_counts(counts), [watched[each.ref] for each in plan.watched]

    def _sure_iterations(self, limits: Limits, global_step: tf.Tensor) -> tf.Tensor:
        """The iterations that cannot overshoot `last_step`. The caller runs any remainder."""
        steps, stride = limits.last_step - global_step, self._overlap.stride
        if stride == 0:
            return tf.where(steps > 0, limits.iterations, tf.zeros_like(steps))
        return tf.minimum(limits.iterations, (steps + stride - 1) // stride)

    def _start(self, clock: tf.Tensor) -> _Progress:
        placement, plan = self._placement, self._plan
        with tf.device(placement.host):
            none, zero, no = tf.zeros([], tf.int64), tf.zeros([], tf.float64), tf.constant(False)
            watched = {
                each.ref: host.blank(each.dtype)
                for each in plan.watched
                if each.ref not in self._left_on_device
            }
            outputs = {ref: host.blank(dtype) for ref, dtype in self._output_dtypes.items()}
            is_wanted = host.may_go_on(plan, self._limits, none, zero, no)
        first, input_ended = self._fetch_if(is_wanted)
        waited = host.now(placement, plan, first.has_batch) - self._started
        with tf.device(placement.host):  # A loop variable stays where its first value was made.
            waited, for_host = tf.nest.map_structure(tf.identity, (waited, first.for_host))
        return _Progress(
            iterations=none,
            secs=waited,
            input_secs=waited,
            input_ended=input_ended,
            next_input=first,
            outputs=self._on_devices([outputs | {CLOCK: clock}] * placement.local_replicas),
            last_for_host=for_host,
            finished=_Finished(clock, no, watched),
        )

    def _iterate(self, now: _Progress) -> _Progress:
        placement, plan = self._placement, self._plan
        finished = self._finish_last_step(now) if self._overlap.lags_host else None

        batches = self._on_devices(now.next_input.replicas)
        for replica, batch in enumerate(batches):
            for name, sources in plan.scattered:
                batch[name].set_shape(self._specs[sources[replica]].shape)
            batch[CLOCK] = now.outputs[replica][CLOCK]
            batch[CLOCK].set_shape([2])
        wanted = [*self._output_dtypes, CLOCK]
        outputs = self._on_devices(run_replicas(placement, plan, self._externals, batches, wanted))
        finished = finished or self._finish(outputs, now.next_input.for_host)

        with tf.device(placement.host):
            iterations = now.iterations + 1
            # `stop_if` is seen late: up to two more steps run, without their host part.
            is_wanted = host.may_go_on(
                plan, self._limits, iterations, now.secs, now.finished.stopped
            )
        next_input, input_ended = self._fetch_if(is_wanted)

        fetched = host.now(placement, plan, next_input.has_batch)
        # On hardware an op returns once it is enqueued, so time the copy of its results instead.
        stepped = host.now(placement, plan, finished.clock, outputs[0][CLOCK])
        with tf.device(placement.host):
            return _Progress(
                iterations=iterations,
                secs=tf.maximum(fetched, stepped) - self._started,
                input_secs=now.input_secs + tf.maximum(fetched - stepped, 0),
                input_ended=input_ended,
                next_input=next_input,
                outputs=outputs,
                last_for_host=now.next_input.for_host,
                finished=finished,
            )

    def _fetch_if(self, is_wanted: tf.Tensor) -> tuple[Delivery, tf.Tensor]:
        """Returns the next step's input, and whether the input has ended."""
        placement = self._placement

        def fetch() -> Delivery:
            delivery = self._infeed.fetch()
            if placement.workers.count == 1:
                return delivery
            # A worker that has no batch, or has stopped, ends the loop for all.
            return delivery._replace(has_batch=placement.workers.logical_and(delivery.has_batch))

        delivery = tf.cond(tf.reshape(is_wanted, []), fetch, self._infeed.nothing)
        with tf.device(placement.host):
            has_batch, for_host = tf.nest.map_structure(
                tf.identity, (delivery.has_batch, delivery.for_host)
            )
            in_vain = is_wanted & ~has_batch
        return Delivery(has_batch, self._on_devices(delivery.replicas), for_host), in_vain

    def _finish_last_step(self, now: _Progress) -> Any:
        with tf.device(self._placement.host):
            outputs = [
                {ref: tf.identity(each[ref]) for ref in each if self._is_for_host(replica, ref)}
                for replica, each in enumerate(now.outputs)
            ]
            is_due = tf.reshape((now.iterations > 0) & ~now.finished.stopped, [])
            return tf.cond(
                is_due, lambda: self._finish(outputs, now.last_for_host), lambda: now.finished
            )

    def _finish(self, outputs: list[Values], from_input: Values) -> _Finished:
        placement, plan, values = self._placement, self._plan, self._externals | from_input
        ends = host.finish_step(placement, plan, values, outputs)
        with tf.device(placement.host):
            with tf.control_dependencies(ends):
                clock = tf.identity(outputs[0][CLOCK])
            watched = {
                each.ref: tf.identity((outputs[0] if each.on_replica else values)[each.ref])
                for each in plan.watched
                if each.ref not in self._left_on_device
            }
            stopped = tf.constant(False) if plan.stop_if is None else watched[plan.stop_if]
            return _Finished(clock, tf.reshape(stopped, []), watched)

    def _is_for_host(self, replica: int, ref: Ref) -> bool:
        is_gathered = any(ref == sent for _, sent in self._plan.gathered)
        return is_gathered or (replica == 0 and ref not in self._left_on_device)

    def _on_devices(self, replicas: list[Values]) -> list[Values]:
        return [
            {ref: on_device(self._placement, replica, tensor) for ref, tensor in values.items()}
            for replica, values in enumerate(replicas)
        ]
