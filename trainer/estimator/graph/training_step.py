"""Completes and checks the step of a model traced for training."""

import collections

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import TpuRuleError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.engine import is_collective, needed_ops, written_variables
from tpu_trainer.engine.source_lines import users_line
from tpu_trainer.estimator.graph.distribute import TracingStrategy
from tpu_trainer.estimator.graph.model_graph import ModelGraph


def complete_training_step(graph: ModelGraph) -> bool:
    """Adds `train_op`, and the loss as the report. Returns whether it writes the global step."""
    step, trace = graph.step, graph.trace
    graph.run_on_replicas([graph.spec.train_op])
    written = written_variables(needed_ops(step.replica_ops))
    advances = graph.global_step.op.name in written
    if not advances and written & trace.keras_step_counters:
        # A Keras optimizer counts in a variable of its own, and cannot be given the global step.
        graph.run_on_replicas([graph.global_step.assign_add(1, read_value=False)])
        advances = True

    loss = graph.combined_loss()
    step.reports, step.is_training = [loss], True
    # Without the `abs`, Grappler would swap a loss's `tf.Print` with `is_nan`, and print twice.
    step.stop_if = tf.math.is_nan(tf.abs(tf.cast(loss, tf.float32)))

    if graph.replication.replicas > 1:
        _check_replicas_agree(graph)
    forgotten = trace.forgotten_layer_updates(
        [*step.replica_ops, *step.host_ops, graph.spec.loss.op]
    )
    if forgotten:
        logger.warning(
            "train_op never updates %s, so evaluation will use their initial values. Make "
            "train_op depend on tf.get_collection(tf.GraphKeys.UPDATE_OPS) and on the layers' "
            "`updates`.",
            ", ".join(forgotten),
        )
    if graph.strategy:
        _add_collectives(graph, graph.strategy)
    _warn_of_lost_summaries(graph)
    return advances


def _add_collectives(graph: ModelGraph, strategy: TracingStrategy) -> None:
    """Runs every all-reduce in every step, since one that a chief-only hook fetched would hang."""
    graph.run_on_replicas(filter(_may_be_fetched, strategy.collectives.all_reduces))
    step_ops = needed_ops([*graph.step.replica_ops, graph.spec.loss])
    before, after = strategy.synchronize(written_variables(step_ops))
    graph.trace.first_ops += [op.name for op in before]
    graph.trace.ordered_variables |= written_variables(before)
    graph.run_on_replicas([*before, *after])


def _may_be_fetched(total: tf.Tensor) -> bool:
    is_outermost = total.graph is v1.get_default_graph()
    return is_outermost and tf_internals.control_flow_of(total.op) is None


def _warn_of_lost_summaries(graph: ModelGraph) -> None:
    unrun = {getattr(each, "op", each) for each in v1.summary.all_v2_summary_ops()}
    if unrun:  # Most programs have none, and are spared a walk of the whole graph.
        unrun -= set(needed_ops([*graph.step.replica_ops, *graph.step.host_ops]))
    places = map(users_line, [*graph.trace.summaries_with_no_writer(), *unrun])
    if lines := sorted({f"{place[0]}:{place[1]}" for place in places if place}):
        logger.warning(
            "TensorFlow 2's tf.summary writes nothing in a model_fn that gives it no writer, or "
            "never runs it (%s). Use tf.compat.v1.summary, or a host_call that opens a writer and "
            "returns tf.compat.v1.summary.all_v2_summary_ops().",
            some_of(lines, 3),
        )


def _check_replicas_agree(graph: ModelGraph) -> None:
    if graph.trace.per_replica.slices:  # Its replicas are meant to differ.
        return
    if any(map(is_collective, needed_ops(graph.step.replica_ops))) and not _updates_apart(graph):
        return
    remedy = (
        "Wrap the optimizer in CrossShardOptimizer."
        if graph.replication.use_tpu
        else "Under train_distribute, update weights through an optimizer's own apply_gradients."
    )
    raise TpuRuleError(
        f"A training step on {graph.replication.replicas} replicas must sum its gradients across "
        f"them, or each would train its own model; this one sums nothing. {remedy}"
    )


def _updates_apart(graph: ModelGraph) -> bool:
    """Whether no weight update depends on an all-reduce. Those of moving averages do not count."""
    if graph.strategy is None:
        return False
    weights = {each.op.name for each in v1.trainable_variables()}
    writers = collections.defaultdict(list)
    for op in needed_ops(graph.step.replica_ops):
        for name in written_variables([op]):
            writers[name].append(op)
    updates = [op for name in weights for op in writers[name]]
    sources, pending = set(updates), list(updates)
    while pending:
        op = pending.pop()
        # Sparse Adam's gradient reaches a weight only through its slots.
        earlier = writers[op.name] if op.type == "VarHandleOp" else (t.op for t in op.inputs)
        fresh = set(earlier) - sources
        sources |= fresh
        pending += fresh
    return bool(updates) and not any(map(is_collective, sources))
