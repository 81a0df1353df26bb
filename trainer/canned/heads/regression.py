"""Heads that predict numbers."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from tpu_trainer.canned.heads import checks
from tpu_trainer.canned.heads.base import DEFAULT_SIGNATURE, PREDICT_SIGNATURE, SUM_OVER_BATCH_SIZE
from tpu_trainer.canned.heads.metrics import Measure
from tpu_trainer.canned.heads.single import SingleHead
from tpu_trainer.canned.keys import MetricKeys, PredictionKeys
from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator import export


class RegressionHead(SingleHead):
    """Predicts `label_dimension` numbers, with the squared error.

    Args:
        label_dimension: The number of targets of an example, and of logits.
        weight_column: The key, or the `numeric_column`, of the feature that weighs each example,
            or each target.
        loss_reduction: A `tf.losses.Reduction` other than `NONE`.
        loss_fn: Replaces the loss. Takes `labels` and `logits`, and optionally `features` and
            `loss_reduction`. Returns the shape of the logits.
        inverse_link_fn: Turns logits into predictions. By default they are the same.
        name: Ends the keys of its metrics and summaries.
    """

    def __init__(
        self,
        label_dimension: int = 1,
        weight_column: Any = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        loss_fn: Callable[..., Any] | None = None,
        inverse_link_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
        name: str | None = None,
    ) -> None:
        if label_dimension < 1:
            raise UsageError(f"label_dimension must be positive; received {label_dimension}.")
        super().__init__(label_dimension, weight_column, loss_reduction, loss_fn, name)
        self._inverse_link_fn = inverse_link_fn

    @property
    def _losses_per_example(self) -> int:
        return self.logits_dimension

    def _read_labels(self, labels: Any, logits: tf.Tensor) -> tf.Tensor:
        labels = checks.aligned("labels", labels, logits, [self.logits_dimension])
        if labels.dtype == tf.string:
            raise UsageError("labels must be numbers; received strings. Use tf.strings.to_number.")
        return tf.cast(labels, tf.float32)

    def _losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.math.squared_difference(labels, logits)

    def _predict(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        if self._inverse_link_fn is None:
            return {PredictionKeys.PREDICTIONS: logits}
        return {
            PredictionKeys.PREDICTIONS: self._inverse_link_fn(logits),
            PredictionKeys.LOGITS: logits,
        }

    def _measures(self) -> dict[str, Measure]:
        mean, key = tf_keras.metrics.Mean, PredictionKeys.PREDICTIONS
        return {
            MetricKeys.PREDICTION_MEAN: Measure(mean, lambda batch: (batch.predictions[key],)),
            MetricKeys.LABEL_MEAN: Measure(mean, lambda batch: (batch.labels,)),
        }

    def _export_outputs(
        self, features: Any, logits: Any, predictions: dict[Any, Any]
    ) -> dict[str, Any]:
        output = export.RegressionOutput(predictions[PredictionKeys.PREDICTIONS])
        return {
            DEFAULT_SIGNATURE: output,
            "regression": output,
            PREDICT_SIGNATURE: export.PredictOutput(predictions),
        }


class PoissonRegressionHead(RegressionHead):
    """Predicts counts, as `exp(logits)`, with `tf.nn.log_poisson_loss`.

    Args:
        label_dimension, weight_column, loss_reduction, name: As for `RegressionHead`.
        compute_full_loss: Whether the loss includes the constant term, `log(label!)`.
    """

    def __init__(
        self,
        label_dimension: int = 1,
        weight_column: Any = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        compute_full_loss: bool = True,
        name: str | None = None,
    ) -> None:
        super().__init__(label_dimension, weight_column, loss_reduction, None, tf.exp, name)
        self._compute_full_loss = compute_full_loss

    def _losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        counts = checks.labels_within(labels, None)
        return tf.nn.log_poisson_loss(counts, logits, self._compute_full_loss)


class LogisticRegressionHead(RegressionHead):
    """Predicts a number from 0 to 1, as `sigmoid(logits)`, with the sigmoid cross-entropy.

    Args:
        weight_column, loss_reduction, name: As for `RegressionHead`.
    """

    def __init__(
        self,
        weight_column: Any = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        name: str | None = None,
    ) -> None:
        super().__init__(1, weight_column, loss_reduction, None, tf.sigmoid, name)

    def _losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.sigmoid_cross_entropy_with_logits(checks.labels_within(labels, 1), logits)
