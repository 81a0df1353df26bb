"""What several workers must agree on, so as to train one model. One alone is not held up."""

import contextlib
import hashlib
import os
import time
from collections.abc import Iterator

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer import checkpoints
from tpu_trainer.checkpoints.lease import claims_on
from tpu_trainer.common import signals
from tpu_trainer.common.errors import DevicesLostError, UnsupportedError, UsageError
from tpu_trainer.devices.collectives import Channel
from tpu_trainer.devices.workers import Workers
from tpu_trainer.engine import Session, needed_ops, written_variables
from tpu_trainer.engine.program.reading import variable_spec
from tpu_trainer.estimator.graph.building import ModelGraph
from tpu_trainer.estimator.running.runner import Runner

SHARING_SECS = 10.0  # A network file system may take a while to show a new file.


class WorkerStoppedError(DevicesLostError):
    """Another worker got a signal, and all have stopped between two steps."""


@contextlib.contextmanager
def holding(workers: Workers, lease: checkpoints.Lease, model_dir: str) -> Iterator[None]:
    """The chief holds the lease. At the end, the others wait until it has written everything."""
    with contextlib.ExitStack() as held:
        workers.from_chief(lambda: bool(held.enter_context(lease)))
        if workers.count > 1:
            _check_shared(workers, model_dir)
        yield
    workers.gather(None)


def recover(workers: Workers, model_dir: str) -> str | None:
    """The checkpoint to continue from. Workers may know the folder by different paths."""
    chiefs, path = workers.from_chief(lambda: (model_dir, checkpoints.recover(model_dir)))
    if path and not workers.is_chief and path.startswith(chiefs):
        return os.path.join(model_dir, path.removeprefix(chiefs).lstrip("/"))
    return path


def check_same_step(graph: ModelGraph) -> None:
    """Workers with different steps would wait for each other for ever."""
    workers = graph.layout.placement.workers
    if workers.count == 1:
        return
    sent = [tensor for _, tensor in graph.step.host_inputs]
    ops = needed_ops(graph.step.replica_ops)
    sums = [op.outputs[0] for op in ops if "ReplicaSum" in op.type]
    # Sums are paired by their order, which a program's `set` of variables would scramble.
    updated = [name for op in ops for name in sorted(written_variables([op]))]
    shapes = [(str(each.shape), each.dtype.name) for each in [*sent, *sums, *_weights(graph)]]
    digest = hashlib.sha256(repr([graph.layout.replicas, shapes, updated]).encode()).hexdigest()
    digests = workers.gather(digest)
    if others := [index for index, each in enumerate(digests) if each != digests[0]]:
        raise UsageError(
            f"Every worker must build the same model, for as many devices; worker {others[0]} "
            "differs from the chief. Give them the same program, flags and hardware, and "
            "keep variables in lists, not sets."
        )


def copy_chiefs_weights(graph: ModelGraph, session: Session) -> None:
    workers, state = graph.layout.placement.workers, session.state
    if workers.count == 1:
        return
    specs = [variable_spec(each.handle.op) for each in _weights(graph)]
    specs = [spec for spec in specs if spec.name in state.initialized]

    def copy() -> None:
        values = [state.variable(spec).primary.read_value() for spec in specs]
        own = values if workers.is_chief else list(map(tf.zeros_like, values))
        for spec, value in zip(specs, workers.add_up(own, Channel.STATE), strict=True):
            state.variable(spec).primary.assign(value)
        state.note_written(specs)

    workers.call(copy)


def add_up_metrics(graph: ModelGraph, session: Session) -> None:
    """After each worker has evaluated its share. `tf.metrics` keep totals and counts."""
    workers, state = graph.layout.readers, session.state
    ops = needed_ops([*graph.step.host_ops, *graph.step.replica_ops])
    totals = written_variables(op for op in ops if op.type == "AssignAddVariableOp")
    others = written_variables(op for op in ops if op.type != "AssignAddVariableOp")
    if others & graph.trace.host_variables:
        raise UnsupportedError(
            f"Workers can share an evaluation only if its metrics are sums; {sorted(others)} are "
            "not. Use evaluate."
        )
    names = sorted(totals & graph.trace.host_variables)
    specs = [variable_spec(session.graph.get_operation_by_name(name)) for name in names]

    def add_up() -> None:
        variables = [state.variable(spec).primary for spec in specs]
        sums = workers.add_up([each.read_value() for each in variables], Channel.STATE)
        for variable, value in zip(variables, sums, strict=True):
            variable.assign(value)

    workers.call(add_up)


class Lockstep:
    """Workers vote before each step. A call of `train` ends at the first vote that fails."""

    def __init__(self, workers: Workers, runner: Runner) -> None:
        self._workers, self._runner = workers, runner
        self._was_interrupted = False

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        try:
            yield
        except signals.Stopped:
            if self._runner.loop.is_idle:
                with contextlib.suppress(DevicesLostError):
                    self._leave("signal")
            raise
        self._leave("done")
        if self._was_interrupted:
            raise WorkerStoppedError(
                "Another worker was stopped by a signal. Once all run again, training continues "
                "from this step."
            )

    @contextlib.contextmanager
    def until_saved(self) -> Iterator[None]:
        """Keeps an interrupted worker there until the chief has its checkpoint."""
        try:
            yield
        finally:
            if self._was_interrupted:
                with contextlib.suppress(DevicesLostError):
                    self._workers.gather(None)

    def _leave(self, reason: str) -> None:
        workers, runner = self._workers, self._runner
        if workers.count == 1:
            return
        if not runner.input_ended:
            workers.call(lambda: workers.all_agree(tf.constant(False)))
        elif reason == "done":
            reason = "outvoted"
        reasons = set(workers.gather(reason))
        self._was_interrupted = "signal" in reasons
        runner.input_ended = reasons == {"outvoted"}


def _weights(graph: ModelGraph) -> list[tf.Variable]:
    variables = graph.trace.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
    on_host = graph.trace.host_variables
    return [v for v in variables if v.dtype != tf.string and v.handle.op.name not in on_host]


def _check_shared(workers: Workers, model_dir: str) -> None:
    def claims() -> list[str]:
        return list(map(os.path.basename, claims_on(model_dir)))

    chiefs, deadline = set(workers.from_chief(claims)), time.monotonic() + SHARING_SECS
    while chiefs.isdisjoint(claims()) and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = workers.gather([model_dir, not chiefs.isdisjoint(claims())])
    for index, (path, is_shared) in enumerate(seen):
        if not is_shared:
            raise UsageError(
                f"Every worker must see the same model_dir; worker {index}'s {path} is not the "
                f"chief's {seen[0][0]}. Use a gs:// folder, or a file system that all have mounted."
            )
