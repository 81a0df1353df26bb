"""Runs a cluster that has parameter servers without them: its workers all-reduce instead."""

import contextlib
import time
from typing import NoReturn

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.checkpoints import finished_marker
from tpu_trainer.common import signals, storage
from tpu_trainer.common.errors import TransientError, UnsupportedError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.engine import is_collective, needed_ops, written_variables
from tpu_trainer.estimator.graph.model_graph import ModelGraph

_POLL_SECS = 1.0
_TABLE_WRITES = ("LookupTableInsert", "LookupTableRemove")


def idle(model_dir: str | None, max_steps: int | None) -> NoReturn:
    """A `ps` task's part. It exits once the chief has, since a launcher may restart it otherwise.

    It never returns: the rest of the program did not run on a parameter server.
    """
    logger.warning(
        "This ps task has nothing to do, since the workers hold the variables themselves. It waits "
        "until training has ended. Remove the ps job from TF_CONFIG to save its machines."
    )
    earlier = model_dir and finished_marker.finish_time(model_dir)
    while True:
        with contextlib.suppress(
            TransientError, *storage.ERRORS
        ):  # An outage must not end the job.
            if model_dir and _has_ended(model_dir, max_steps, earlier):
                raise SystemExit(0)
        time.sleep(_POLL_SECS)
        signals.raise_if_pending()


def _has_ended(model_dir: str, max_steps: int | None, earlier: object) -> bool:
    """An earlier run's ending counts only if it leaves nothing to train."""
    step = finished_marker.final_step(model_dir, planned=None)
    if step is None:
        return False
    return finished_marker.finish_time(model_dir) != earlier or step >= (max_steps or float("inf"))


def refuse_sync_replicas_optimizer() -> None:
    """It applies gradients from a thread of its own, through the servers' accumulators."""
    if any("sync_rep_local_step" in variable.name for variable in v1.local_variables()):
        raise UnsupportedError(
            "SyncReplicasOptimizer is not supported. Use the optimizer that it wraps, and drop its "
            "hook: workers always train synchronously."
        )


def check_workers_can_do_without(graph: ModelGraph) -> None:
    """Refuses a step that shares state through the servers. Otherwise warns of what changes."""
    if not graph.model.config.num_ps_replicas:
        return
    workers = graph.replication.placement.workers.count
    if workers == 1:
        logger.warning("TF_CONFIG's ps tasks stay idle: this worker holds the variables itself.")
        return
    if shared := _written_by_each_worker(graph):
        raise UnsupportedError(
            f"Workers train without their parameter servers, so each would have its own "
            f"{some_of(shared, 3)}, which it writes from its own batch. Make a variable with "
            "aggregation=tf.VariableAggregation.SUM or MEAN. A table needs a single worker."
        )
    logger.warning(
        "TF_CONFIG's ps tasks stay idle, and the %d workers train synchronously. A global step is "
        "now one update from a batch of each, not one worker's batch, so the same max_steps reads "
        "%d times the data. Review it, and any schedule that counts steps.",
        *(workers, workers),
    )


def _written_by_each_worker(graph: ModelGraph) -> list[str]:
    """The saved variables and the tables into which the step writes what no all-reduce combines."""
    # Keras's are batch-norm statistics and the like, for which the chief's stand in.
    plain = {
        variable.op.name
        for variable in v1.global_variables()
        if variable.aggregation == tf.VariableAggregation.NONE
    } - graph.trace.ordered_variables
    own = {placeholder.op for placeholder, _ in graph.step.replica_inputs}
    found: set[str] = set()
    for op in needed_ops(graph.step.replica_ops):
        if is_collective(op) or own.isdisjoint(each.op for each in op.inputs):
            continue
        own.add(op)
        found |= written_variables([op]) & plain
        if op.type.startswith(_TABLE_WRITES):
            found.add(op.inputs[0].op.name)
    return sorted(found)
