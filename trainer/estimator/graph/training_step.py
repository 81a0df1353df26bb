"""Completes and checks the step of a model traced for training."""

import tensorflow as tf

from tpu_trainer.common.errors import TpuRuleError
from tpu_trainer.common.log import logger
from tpu_trainer.engine import needed_ops, sums_across_replicas, written_variables
from tpu_trainer.estimator.graph.building import ModelGraph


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

    loss = graph.mean_loss()
    step.reports, step.is_training = [loss], True
    step.stop_if = tf.math.is_nan(tf.cast(loss, tf.float32))

    if graph.layout.replicas > 1:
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
    return advances


def _check_replicas_agree(graph: ModelGraph) -> None:
    if sums_across_replicas(graph.step.replica_ops):
        return
    remedy = (
        "Wrap the optimizer in CrossShardOptimizer."
        if graph.layout.use_tpu
        else "Under train_distribute, update weights through an optimizer's own apply_gradients."
    )
    raise TpuRuleError(
        f"A training step on {graph.layout.replicas} replicas must sum its gradients across them, "
        f"or each would train its own model; this one sums nothing. {remedy}"
    )
