"""What all heads with one objective share: weights, the loss's reduction, and metrics."""

import abc
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf
import tensorflow.compat.v1 as v1
import tf_keras

from tpu_trainer.canned.heads import checks
from tpu_trainer.canned.heads.base import SUM, SUM_OVER_BATCH_SIZE, Head, Losses, regularized
from tpu_trainer.canned.heads.metrics import Batch, Measure
from tpu_trainer.canned.keys import MetricKeys
from tpu_trainer.common.errors import UsageError

_Reduction = v1.losses.Reduction
# TensorFlow 2's reductions and TensorFlow 1's, each as the latter spells it.
_REDUCTIONS = {
    SUM: _Reduction.SUM,
    SUM_OVER_BATCH_SIZE: _Reduction.SUM_OVER_BATCH_SIZE,
    "auto": _Reduction.SUM_OVER_BATCH_SIZE,
} | {each: each for each in _Reduction.all() if each != _Reduction.NONE}
_LOSS_FN_ARGUMENTS = ("labels", "logits", "features", "loss_reduction")


class LossParts(NamedTuple):
    training_loss: tf.Tensor
    unreduced_loss: tf.Tensor
    weights: tf.Tensor
    processed_labels: tf.Tensor


class SingleHead(Head):
    """A subclass says how to read labels, and what its losses, predictions and metrics are."""

    _auc: ClassVar[Any] = tf_keras.metrics.AUC
    _loss_collection: ClassVar[str | None] = None

    def __init__(
        self,
        logits_dimension: int,
        weight_column: Any,
        loss_reduction: str,
        loss_fn: Callable[..., Any] | None,
        name: str | None,
    ) -> None:
        if loss_reduction not in _REDUCTIONS:
            raise UsageError(
                "loss_reduction must be a tf.losses.Reduction other than NONE; received "
                f"{loss_reduction!r}."
            )
        if loss_fn is not None:
            names = _parameters(loss_fn)
            if not {"labels", "logits"} <= set(names) <= set(_LOSS_FN_ARGUMENTS):
                raise UsageError(
                    "loss_fn must take `labels` and `logits`, and may take only "
                    f"{_LOSS_FN_ARGUMENTS}; it takes {names}."
                )
        self._logits_dimension = logits_dimension
        self._weight_column = weight_column
        self._loss_reduction = loss_reduction
        self._loss_fn = loss_fn
        self._name = name

    @property
    def name(self) -> str | None:
        return self._name

    @property
    def logits_dimension(self) -> int:
        return self._logits_dimension

    @property
    def loss_reduction(self) -> str:
        return self._loss_reduction

    @property
    def _losses_per_example(self) -> int:
        return 1

    @abc.abstractmethod
    def _read_labels(self, labels: Any, logits: tf.Tensor) -> tf.Tensor:
        """Returns them checked, as numbers, with the rank of the logits."""

    @abc.abstractmethod
    def _losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        """Unweighted, of shape `[D0, ..., DN, _losses_per_example]`."""

    @abc.abstractmethod
    def _predict(self, logits: tf.Tensor) -> dict[str, tf.Tensor]: ...

    @abc.abstractmethod
    def _measures(self) -> dict[str, Measure]:
        """Its metrics other than those of the loss."""

    def loss(
        self,
        labels: Any,
        logits: Any,
        features: Any = None,
        mode: str | None = None,
        regularization_losses: Losses = None,
    ) -> tf.Tensor:
        _, losses, weights = self._score(features, logits, labels)
        return regularized(self._reduce(losses, weights), regularization_losses)

    def predictions(self, logits: Any, keys: Sequence[str] | None = None) -> dict[Any, Any]:
        logits = checks.logits_of_width(logits, self._logits_dimension)
        with v1.name_scope("predictions"):
            predictions = self._predict(logits)
        if unknown := [key for key in keys or () if key not in predictions]:
            raise UsageError(f"keys must be among {list(predictions)}; received {unknown}.")
        return {key: predictions[key] for key in keys or predictions}

    def metrics(self, regularization_losses: Losses = None) -> dict[str, Any]:
        metrics = {key: measure.make() for key, measure in self._all_measures().items()}
        if regularization_losses is not None:
            metrics[self._key(MetricKeys.LOSS_REGULARIZATION)] = tf_keras.metrics.Mean()
        return metrics

    def update_metrics(
        self,
        eval_metrics: dict[str, Any],
        features: Any,
        logits: Any,
        labels: Any,
        regularization_losses: Losses = None,
    ) -> dict[str, Any]:
        labels, losses, weights = self._score(features, logits, labels)
        logits = checks.logits_of_width(logits, self._logits_dimension)
        batch = Batch(labels, self._predict(logits), losses)
        for key, measure in self._all_measures().items():
            inputs = measure.inputs(batch)
            spread = tf.broadcast_to(weights, tf.shape(inputs[0]))
            # One value a row, or Keras would average over the last dimension before it weighs.
            *columns, row_weights = (tf.reshape(each, [-1, 1]) for each in (*inputs, spread))
            eval_metrics[key].update_state(*columns, sample_weight=row_weights)
        if regularization_losses is not None:
            total = regularized(tf.constant(0.0), regularization_losses)
            eval_metrics[self._key(MetricKeys.LOSS_REGULARIZATION)].update_state(total)
        return eval_metrics

    def _all_measures(self) -> dict[str, Measure]:
        mean_loss = Measure(tf_keras.metrics.Mean, lambda batch: (batch.losses,))
        measures = {MetricKeys.LOSS_MEAN: mean_loss} | self._measures()
        return {self._key(key): measure for key, measure in measures.items()}

    def _score(
        self, features: Any, logits: Any, labels: Any
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Returns the labels as numbers, the unweighted losses, and their weights."""
        if labels is None:
            raise UsageError(
                "Training and evaluation need labels; received None. Have input_fn return "
                "(features, labels)."
            )
        logits = checks.logits_of_width(logits, self._logits_dimension)
        labels = self._read_labels(labels, logits)
        if self._loss_fn is None:
            losses = self._losses(labels, logits)
        else:
            values = (labels, logits, features, self._loss_reduction)
            offered = dict(zip(_LOSS_FN_ARGUMENTS, values, strict=True))
            losses = self._loss_fn(**{name: offered[name] for name in _parameters(self._loss_fn)})
            losses = checks.aligned_when_run(
                "loss_fn's result", tf.convert_to_tensor(losses), logits, [self._losses_per_example]
            )
        return labels, losses, self._weights(features, logits)

    def _reduce(self, losses: tf.Tensor, weights: tf.Tensor) -> tf.Tensor:
        # This also tells a TF1 optimizer whether to divide the loss between replicas.
        return v1.losses.compute_weighted_loss(
            losses,
            weights if weights.shape.rank == 0 else tf.broadcast_to(weights, tf.shape(losses)),
            loss_collection=self._loss_collection,
            reduction=_REDUCTIONS[self._loss_reduction],
        )

    def _weights(self, features: Any, logits: tf.Tensor) -> tf.Tensor:
        column = self._weight_column
        if column is None:
            return tf.constant(1.0)
        if not isinstance(column, str) and not hasattr(column, "normalizer_fn"):
            raise TypeError(
                f"weight_column must be a feature's key or a numeric_column; received {column!r}."
            )
        key = column if isinstance(column, str) else column.key
        if key not in (features or ()):
            raise UsageError(
                f"The weight_column {key!r} must be among the features; received "
                f"{list(features or ())}. Have input_fn return it."
            )
        what = f"The weights in {key!r}"
        weights = checks.aligned(what, features[key], logits, [1, self._losses_per_example])
        if normalize := getattr(column, "normalizer_fn", None):
            weights = normalize(weights)
        if not (weights.dtype.is_floating or weights.dtype.is_integer or weights.dtype.is_bool):
            raise UsageError(f"{what} must be numbers; received {weights.dtype.name}.")
        return tf.cast(weights, tf.float32)


def _parameters(function: Callable[..., Any]) -> list[str]:
    """Less those that `functools.partial` has already filled."""
    filled = getattr(function, "keywords", None) or {}
    return [name for name in inspect.signature(function).parameters if name not in filled]
