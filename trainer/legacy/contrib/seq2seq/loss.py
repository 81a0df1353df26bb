"""The cross-entropy of a batch of sequences."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpu_trainer.common.errors import UsageError


def sequence_loss(
    logits: Any,
    targets: Any,
    weights: Any,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    sum_over_timesteps: bool = False,
    sum_over_batch: bool = False,
    softmax_loss_function: Callable[..., tf.Tensor] | None = None,
    name: str | None = None,
) -> tf.Tensor:
    """The weighted cross-entropy of `[batch, time, classes]` logits.

    Both kinds of reduction divide: `average_across_*` by the total weight, and `sum_over_*` by
    the number of weights that are not zero.
    """
    logits, targets, weights = map(tf.convert_to_tensor, (logits, targets, weights))
    if [each.shape.rank for each in (logits, targets, weights)] != [3, 2, 2]:
        raise UsageError(
            "logits must be [batch, time, classes], and targets and weights [batch, time]; "
            f"received {logits.shape}, {targets.shape} and {weights.shape}."
        )
    averages = average_across_batch, average_across_timesteps
    sums = sum_over_batch, sum_over_timesteps
    if any(averages) and any(sums):
        raise UsageError(
            "sequence_loss takes average_across_* or sum_over_*; received both. The averages are "
            "on by default: set both to False."
        )
    with tf.name_scope(name or "sequence_loss"):
        cross_entropy = softmax_loss_function or tf.nn.sparse_softmax_cross_entropy_with_logits
        flat = cross_entropy(
            labels=tf.reshape(targets, [-1]), logits=tf.reshape(logits, [-1, tf.shape(logits)[2]])
        )
        losses = tf.reshape(flat, tf.shape(weights)) * weights
        axes = [axis for axis in (0, 1) if averages[axis] or sums[axis]]
        if not axes:
            return losses
        counted = weights if any(averages) else tf.cast(tf.not_equal(weights, 0), losses.dtype)
        return tf.math.divide_no_nan(tf.reduce_sum(losses, axes), tf.reduce_sum(counted, axes))
