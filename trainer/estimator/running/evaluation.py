"""The body of `Estimator.evaluate`."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.engine import Trace, Workspace
from tpu_trainer.estimator.graph.model_fn import Model
from tpu_trainer.estimator.graph.model_graph import ModelGraph
from tpu_trainer.estimator.graph.replication import InputMode, Replication
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.running import multi_worker
from tpu_trainer.estimator.running.runner import Runner
from tpu_trainer.estimator.running.summary_relay import SummaryRelay
from tpu_trainer.estimator.specs import Hook


def evaluate(
    model: Model,
    input_fn: Callable[..., Any],
    replication: Replication,
    workspace: Workspace,
    hooks: Sequence[Hook],
    checkpoint: str | None,
    steps: int | None,
) -> dict[str, Any]:
    """Returns the metrics, `global_step`, and `loss`, which is the mean of the batches' losses."""
    if replication.use_tpu and not replication.fits_batches:
        # As on the original, which required `steps`: metric functions may need a static batch size.
        full = steps is not None or replication.replicas == 1
        replication = dataclasses.replace(replication, full_steps_only=full)
    trace = Trace(model.config.tf_random_seed)
    with trace.building():
        graph = ModelGraph(trace, model, input_fn, replication, ModeKeys.EVAL)
        metrics = complete_step(graph)
        relay = SummaryRelay(graph)
        runner = Runner(graph, [*hooks, *graph.spec.evaluation_hooks], checkpoint)

    with relay.running(), runner.running(workspace):
        updates = [update for _, update in metrics.values()]
        limit, done = steps or sys.maxsize, 0
        while done < limit and not runner.should_stop:
            done += runner.run_round(updates, most=limit - done).iterations
        in_turn = replication.input_mode is InputMode.IN_TURN and replication.replicas > 1
        if in_turn and replication.full_steps_only and runner.input_ended:
            logger.warning(
                "The evaluation input ended after %d of %d steps. Any last batches that were too "
                "few for the %d replicas are left out; steps=None counts them.",
                done, limit, replication.replicas,
            )  # fmt: skip
        if replication.readers.count > 1 and graph.feed.is_sharded:
            done = sum(replication.readers.gather(done))
            multi_worker.all_reduce_metrics(graph, runner.session)
        if not done and runner.input_ended:
            raise UsageError(
                "The evaluation input must give at least one batch; it gave none. Check its "
                "files, and that drop_remainder does not drop the only batch."
            )
        values = {name: value for name, (value, _) in sorted(metrics.items())}
        return dict(runner.session.run({**values, "global_step": graph.global_step}))


def complete_step(graph: ModelGraph) -> dict[str, tuple[Any, Any]]:
    """Adds the updates of the metrics and the loss. Returns each one's value and update."""
    metrics = dict(graph.spec.eval_metric_ops)
    for name in metrics.keys() & {"loss", "global_step"}:
        raise UsageError(
            f"No metric may be named {name!r}, which evaluate itself reports. Rename it."
        )
    weight = graph.feed.real_replicas if graph.feed.real_rows is None else graph.feed.real_rows
    with graph.trace.on_host():
        metrics["loss"] = tf.compat.v1.metrics.mean(
            graph.combined_loss(), 1.0 if weight is None else weight
        )
    graph.run_on_host(update for _, update in metrics.values())
    return metrics
