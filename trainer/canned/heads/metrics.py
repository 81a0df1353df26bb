"""How a head describes a metric, and the metrics that tf-keras lacks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras

_EPSILON = 1e-6


class Batch(NamedTuple):
    """What metrics are computed from. Each tensor has the rank of the logits."""

    labels: tf.Tensor
    predictions: dict[str, tf.Tensor]
    losses: tf.Tensor


class Measure(NamedTuple):
    make: Callable[[], Any]  # Gives a new metric.
    inputs: Callable[[Batch], tuple[tf.Tensor, ...]]  # Gives what its `update_state` takes.


# These replace a stock metric's result. tf-keras would wrap a subclass's update in a tf.function,
# which cannot return the op that a graph needs.


def accuracy_baseline() -> Any:
    """The accuracy of always predicting the commoner of two classes, given the labels."""
    metric = tf_keras.metrics.Mean()
    positives = metric.result
    metric.result = lambda: 0.5 + tf.abs(positives() - 0.5)
    return metric


def trapezoidal_auc(curve: str = "ROC") -> Any:
    """The area that TensorFlow 1's `tf.metrics.auc` gives, in which a hit rate of 0 / 0 is 1."""
    metric = tf_keras.metrics.AUC(curve=curve)

    def result() -> tf.Tensor:
        hits, false_alarms = metric.true_positives + _EPSILON, metric.false_positives
        recall = hits / (hits + metric.false_negatives)
        if curve == "PR":
            x, y = recall, hits / (hits + false_alarms)
        else:
            x, y = false_alarms / (false_alarms + metric.true_negatives + _EPSILON), recall
        return tf.reduce_sum((x[:-1] - x[1:]) * (y[:-1] + y[1:]) / 2)

    metric.result = result
    return metric
