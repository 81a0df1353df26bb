"""Keeps several workers in step as they train one model. With one worker it does nothing."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Iterator

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer import checkpoints
from tpu_trainer.bootstrap.cluster import TaskType
from tpu_trainer.checkpoints import claims_on
from tpu_trainer.common import signals
from tpu_trainer.common.errors import DevicesLostError, UnsupportedError, UsageError
from tpu_trainer.devices import Channel, Workers
from tpu_trainer.engine import Session, is_collective, needed_ops, written_variables
from tpu_trainer.engine.ir.graph_reader import variable_spec
from tpu_trainer.estimator.graph.model_graph import ModelGraph
from tpu_trainer.estimator.run_config import BaseRunConfig
from tpu_trainer.estimator.running.runner import Runner

SHARING_SECS = 10.0  # A network file system may take a while to show a new file.


class WorkerStoppedError(DevicesLostError):
    """Another worker got a signal, and all have stopped between two steps."""


def check_may_train(config: BaseRunConfig, workers: Workers) -> None:
    if config.task_type in (TaskType.EVALUATOR, TaskType.PS):
        raise UsageError(
            f"TF_CONFIG's {config.task_type} task may not train. Call train_and_evaluate, which "
            "gives each task its part."
        )
    if config.num_worker_replicas not in (1, workers.count):
        raise UsageError(
            f"The config was made for {config.num_worker_replicas} workers, and the estimator for "
            f"{workers.count}. Make both under the same TF_CONFIG."
        )


@contextlib.contextmanager
def holding(workers: Workers, lease: checkpoints.Lease, model_dir: str) -> Iterator[None]:
    """The chief holds the lease. At the end, the others wait until it has written everything."""
    with contextlib.ExitStack() as held:
        workers.broadcast_from_chief(lambda: bool(held.enter_context(lease)))
        if workers.count > 1:
            _check_shared(workers, model_dir)
        yield
    workers.last_barrier()


def recover(workers: Workers, model_dir: str) -> str | None:
    """The checkpoint to continue from. Workers may know the folder by different paths."""
    chiefs, path = workers.broadcast_from_chief(lambda: (model_dir, checkpoints.recover(model_dir)))
    if path and not workers.is_chief and path.startswith(chiefs):
        return os.path.join(model_dir, path.removeprefix(chiefs).lstrip("/"))
    return path


def check_same_step(graph: ModelGraph) -> None:
    """Raises if the workers traced different steps, which would deadlock."""
    workers = graph.replication.placement.workers
    if workers.count == 1:
        return
    sent = [tensor for _, tensor in graph.step.host_inputs]
    ops = needed_ops(graph.step.replica_ops)
    exchanged = [tensor for op in ops if is_collective(op) for tensor in op.outputs]
    # Collectives are matched by their order, which iterating over a `set` of variables would
    # scramble.
    updated = [name for op in ops for name in sorted(written_variables([op]))]
    shapes = [(str(each.shape), each.dtype.name) for each in [*sent, *exchanged, *_weights(graph)]]
    digest = hashlib.sha256(
        repr([graph.replication.replicas, shapes, updated]).encode()
    ).hexdigest()
    digests = workers.gather(digest)
    if others := [index for index, each in enumerate(digests) if each != digests[0]]:
        raise UsageError(
            f"Every worker must build the same model, for as many devices; worker {others[0]} "
            "differs from the chief. Give them the same program, flags and hardware, and "
            "keep variables in lists, not sets."
        )


def copy_chiefs_weights(graph: ModelGraph, session: Session) -> None:
    workers, state = graph.replication.placement.workers, session.state
    if workers.count == 1:
        return
    specs = [variable_spec(each.handle.op) for each in _weights(graph)]
    specs = [spec for spec in specs if spec.name in state.initialized]

    def copy() -> None:
        values = [state.storage(spec).read_value() for spec in specs]
        own = values if workers.is_chief else list(map(tf.zeros_like, values))
        for spec, value in zip(specs, workers.all_reduce(own, Channel.STATE), strict=True):
            state.storage(spec).assign(value)
        state.note_written(specs)

    workers.call(copy)


def all_reduce_metrics(graph: ModelGraph, session: Session) -> None:
    """Sums the metrics' totals and counts, once each worker has evaluated its shard."""
    workers, state = graph.replication.readers, session.state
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

    def all_reduce() -> None:
        variables = [state.variable(spec).primary for spec in specs]
        all_reduces = workers.all_reduce([each.read_value() for each in variables], Channel.STATE)
        for variable, value in zip(variables, all_reduces, strict=True):
            variable.assign(value)

    workers.call(all_reduce)


class Lockstep:
    """Workers vote before each step. A call of `train` ends at the first vote that fails."""

    def __init__(self, workers: Workers, runner: Runner) -> None:
        self._workers, self._runner = workers, runner
        self._was_interrupted = False
        self._is_paused = False

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        try:
            yield
        except signals.Stopped:
            if self._runner.loop.is_idle and not self._is_paused:
                with contextlib.suppress(DevicesLostError):
                    self._leave("signal")
            raise
        self._leave("done")
        if self._was_interrupted:
            raise WorkerStoppedError(
                "Another worker was stopped by a signal. Once all run again, training continues "
                "from this step."
            )

    def pause_for(self, work: Callable[[], bool]) -> bool:
        """Has all workers do `work` between two steps. Returns whether training is to stop."""
        workers = self._workers
        if workers.count > 1 and not workers.call(lambda: workers.logical_and(tf.constant(True))):
            self._runner.input_ended = True  # As after any other vote that fails.
            return True
        self._is_paused = True  # It stays so after an error, since the others are not voting.
        should_stop = work()
        self._is_paused = False
        return should_stop

    @contextlib.contextmanager
    def until_saved(self) -> Iterator[None]:
        """Keeps an interrupted worker alive until the chief has saved its checkpoint."""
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
            workers.call(lambda: workers.logical_and(tf.constant(False)))
        elif reason == "done":
            reason = "outvoted"
        reasons = set(workers.gather(reason))
        self._was_interrupted = "signal" in reasons
        runner.input_ended = reasons == {"outvoted"}


def _weights(graph: ModelGraph) -> list[tf.Variable]:
    variables = graph.trace.graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
    on_host = graph.trace.host_variables - graph.trace.per_replica.masters
    return [v for v in variables if v.dtype != tf.string and v.handle.op.name not in on_host]


def _check_shared(workers: Workers, model_dir: str) -> None:
    def claims() -> list[str]:
        return list(map(os.path.basename, claims_on(model_dir)))

    chiefs, deadline = set(workers.broadcast_from_chief(claims)), time.monotonic() + SHARING_SECS
    while chiefs.isdisjoint(claims()) and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = workers.gather([model_dir, not chiefs.isdisjoint(claims())])
    for index, (path, is_shared) in enumerate(seen):
        if not is_shared:
            raise UsageError(
                f"Every worker must see the same model_dir; worker {index}'s {path} is not the "
                f"chief's {seen[0][0]}. Use a gs:// folder, or a file system that all have mounted."
            )
