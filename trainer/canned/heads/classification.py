"""Heads that choose one class of two, one of many, or any number of many."""

import functools
import numbers
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import tensorflow as tf
import tf_keras

from tpu_trainer.canned.heads import checks
from tpu_trainer.canned.heads.base import DEFAULT_SIGNATURE, PREDICT_SIGNATURE, SUM_OVER_BATCH_SIZE
from tpu_trainer.canned.heads.metrics import Batch, Measure, accuracy_baseline
from tpu_trainer.canned.heads.single import SingleHead
from tpu_trainer.canned.keys import MetricKeys, PredictionKeys
from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator import export

_Inputs = Callable[[Batch], tuple[tf.Tensor, ...]]


class _ClassificationHead(SingleHead):
    _is_above: ClassVar[Any] = staticmethod(tf.greater)  # For the accuracy at a threshold.

    def _set_classes(self, count: Any, fewest: int, vocabulary: Sequence[str] | None) -> None:
        if not isinstance(count, numbers.Integral) or int(count) < fewest:
            raise UsageError(
                f"n_classes must be an integer of at least {fewest}; received {count!r}. "
                "For one choice between two, use BinaryClassHead."
            )
        if vocabulary is not None and (
            not isinstance(vocabulary, list | tuple) or len(vocabulary) != count
        ):
            raise UsageError(
                f"label_vocabulary must be a list or a tuple of {count} strings, one for each "
                f"class; received {vocabulary!r}."
            )
        self._n_classes, self._label_vocabulary = int(count), vocabulary

    def _class_names(self) -> tf.Tensor:
        if self._label_vocabulary:
            return tf.constant(self._label_vocabulary)
        return tf.strings.as_string(tf.range(self._n_classes))

    def _class_ids(self, labels: tf.Tensor, may_be_fractions: bool = False) -> tf.Tensor:
        if self._label_vocabulary:
            if labels.dtype != tf.string:
                raise UsageError(
                    f"Labels of a label_vocabulary must be strings; received {labels.dtype.name}."
                )
            ids = tf.range(self._n_classes, dtype=tf.int64)
            entries = tf.lookup.KeyValueTensorInitializer(self._class_names(), ids)
            labels = tf.lookup.StaticHashTable(entries, default_value=-1).lookup(labels)
            remedy = ", where -1 stands for one that is not in label_vocabulary"
            return checks.labels_within(labels, self._n_classes - 1, remedy)
        if labels.dtype == tf.string or not (may_be_fractions or labels.dtype.is_integer):
            raise UsageError(
                f"labels must be {'numbers' if may_be_fractions else 'integers'}; received "
                f"{labels.dtype.name}. Cast them, or for strings pass a label_vocabulary."
            )
        # A narrow type could not hold the number of classes.
        wide = tf.cast(labels, tf.float32 if may_be_fractions else tf.int64)
        return checks.labels_within(wide, self._n_classes - 1)

    def _choice(self, scores: tf.Tensor) -> dict[str, tf.Tensor]:
        """The predictions of a head that picks one class, given a logit for each."""
        names, ids = self._class_names(), tf.expand_dims(tf.argmax(scores, axis=-1), -1)
        return {
            PredictionKeys.PROBABILITIES: tf.nn.softmax(scores, name="probabilities"),
            PredictionKeys.CLASS_IDS: ids,
            PredictionKeys.CLASSES: tf.gather(names, ids, name="str_classes"),
            PredictionKeys.ALL_CLASS_IDS: _for_each_example(tf.range(self._n_classes), scores),
            PredictionKeys.ALL_CLASSES: _for_each_example(names, scores),
        }

    def _export_outputs(
        self, features: Any, logits: Any, predictions: dict[Any, Any]
    ) -> dict[str, Any]:
        scores = predictions[PredictionKeys.PROBABILITIES]
        output = export.ClassificationOutput(scores, _for_each_example(self._class_names(), scores))
        return {
            DEFAULT_SIGNATURE: output,
            "classification": output,
            PREDICT_SIGNATURE: export.PredictOutput(predictions),
        }

    def _curve_measures(self, roc_key: str, pr_key: str, inputs: _Inputs) -> dict[str, Measure]:
        return {
            roc_key: Measure(self._auc, inputs),
            pr_key: Measure(functools.partial(self._auc, curve="PR"), inputs),
        }

    def _threshold_measures(self, thresholds: Iterable[float], key: str) -> dict[str, Measure]:
        def decisions(threshold: float, batch: Batch) -> tuple[tf.Tensor, ...]:
            decided = self._is_above(batch.predictions[key], threshold)
            return tf.cast(batch.labels, tf.float32), tf.cast(decided, tf.float32)

        measures = {}
        for each in thresholds:
            measures[MetricKeys.ACCURACY_AT_THRESHOLD % each] = Measure(
                tf_keras.metrics.Accuracy, functools.partial(decisions, each)
            )
            for name, metric in (
                (MetricKeys.PRECISION_AT_THRESHOLD, tf_keras.metrics.Precision),
                (MetricKeys.RECALL_AT_THRESHOLD, tf_keras.metrics.Recall),
            ):
                measures[name % each] = Measure(functools.partial(metric, each), _against(key))
        return measures


class BinaryClassHead(_ClassificationHead):
    """Chooses between two classes, from one logit, with the sigmoid cross-entropy.

    Labels are numbers from 0 to 1, or strings of `label_vocabulary`.

    Args:
        weight_column: The key, or the `numeric_column`, of the feature that weighs each example.
        thresholds: Probabilities at which to also report accuracy, precision and recall.
        label_vocabulary: The two classes' names.
        loss_reduction: A `tf.losses.Reduction` other than `NONE`.
        loss_fn: Replaces the loss. Takes `labels` and `logits`, and optionally `features` and
            `loss_reduction`. Returns the shape `[D0, ..., DN, 1]`.
        name: Ends the keys of its metrics and summaries.
    """

    def __init__(
        self,
        weight_column: Any = None,
        thresholds: Iterable[float] | None = None,
        label_vocabulary: Sequence[str] | None = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        loss_fn: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(1, weight_column, loss_reduction, loss_fn, name)
        self._set_classes(2, 2, label_vocabulary)
        self._thresholds = _checked_thresholds(thresholds)

    def _read_labels(self, labels: Any, logits: tf.Tensor) -> tf.Tensor:
        labels = checks.aligned("labels", labels, logits, [1])
        return tf.cast(self._class_ids(labels, may_be_fractions=True), tf.float32)

    def _losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return tf.nn.sigmoid_cross_entropy_with_logits(labels, logits)

    def _predict(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        return {
            PredictionKeys.LOGITS: logits,
            PredictionKeys.LOGISTIC: tf.sigmoid(logits, name="logistic"),
        } | self._choice(tf.concat([tf.zeros_like(logits), logits], axis=-1))

    def _measures(self) -> dict[str, Measure]:
        metrics, logistic = tf_keras.metrics, PredictionKeys.LOGISTIC
        choices = _against(PredictionKeys.CLASS_IDS)
        return {
            MetricKeys.ACCURACY: Measure(metrics.Accuracy, choices),
            MetricKeys.PRECISION: Measure(metrics.Precision, choices),
            MetricKeys.RECALL: Measure(metrics.Recall, choices),
            MetricKeys.PREDICTION_MEAN: Measure(metrics.Mean, lambda b: (b.predictions[logistic],)),
            MetricKeys.LABEL_MEAN: Measure(metrics.Mean, lambda b: (b.labels,)),
            MetricKeys.ACCURACY_BASELINE: Measure(accuracy_baseline, lambda b: (b.labels,)),
            **self._curve_measures(MetricKeys.AUC, MetricKeys.AUC_PR, _against(logistic)),
            **self._threshold_measures(self._thresholds, logistic),
        }

    def _export_outputs(
        self, features: Any, logits: Any, predictions: dict[Any, Any]
    ) -> dict[str, Any]:
        regression = export.RegressionOutput(predictions[PredictionKeys.LOGISTIC])
        return super()._export_outputs(features, logits, predictions) | {"regression": regression}


class MultiClassHead(_ClassificationHead):
    """Chooses one of three or more classes, with the softmax cross-entropy.

    Labels are integers below `n_classes`, or strings of `label_vocabulary`.

    Args:
        n_classes: The number of classes, and of logits.
        weight_column, label_vocabulary, loss_reduction, loss_fn, name: As for `BinaryClassHead`.
    """

    def __init__(
        self,
        n_classes: int,
        weight_column: Any = None,
        label_vocabulary: Sequence[str] | None = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        loss_fn: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> None:
        self._set_classes(n_classes, 3, label_vocabulary)
        super().__init__(self._n_classes, weight_column, loss_reduction, loss_fn, name)

    def _read_labels(self, labels: Any, logits: tf.Tensor) -> tf.Tensor:
        return self._class_ids(checks.aligned("labels", labels, logits, [1]))

    def _losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.squeeze(labels, -1), logits)
        return losses[..., None]

    def _predict(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        return {PredictionKeys.LOGITS: logits} | self._choice(logits)

    def _measures(self) -> dict[str, Measure]:
        choices = _against(PredictionKeys.CLASS_IDS)
        return {MetricKeys.ACCURACY: Measure(tf_keras.metrics.Accuracy, choices)}


class MultiLabelHead(_ClassificationHead):
    """Gives each example any number of classes, with the mean of their sigmoid cross-entropies.

    Labels are a multi-hot tensor, or a `SparseTensor` of class indices or of class names.

    Args:
        n_classes: The number of classes, and of logits.
        weight_column, thresholds, label_vocabulary, loss_reduction, loss_fn, name: As for
            `BinaryClassHead`. `loss_fn` gets multi-hot labels.
        classes_for_class_based_metrics: The indices or names of the classes that also get a mean
            probability and AUCs of their own.
    """

    def __init__(
        self,
        n_classes: int,
        weight_column: Any = None,
        thresholds: Iterable[float] | None = None,
        label_vocabulary: Sequence[str] | None = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        loss_fn: Callable[..., Any] | None = None,
        classes_for_class_based_metrics: Iterable[int | str] | None = None,
        name: str | None = None,
    ) -> None:
        self._set_classes(n_classes, 2, label_vocabulary)
        super().__init__(self._n_classes, weight_column, loss_reduction, loss_fn, name)
        self._thresholds = _checked_thresholds(thresholds)
        self._measured_classes = list(map(self._index_of, classes_for_class_based_metrics or ()))

    def _index_of(self, given: int | str) -> int:
        known: Sequence[Any] = (
            (self._label_vocabulary or ()) if isinstance(given, str) else range(self._n_classes)
        )
        if given not in known:
            raise UsageError(
                f"classes_for_class_based_metrics must be indices below {self._n_classes}, or in "
                f"label_vocabulary; received {given!r}."
            )
        return known.index(given)

    def _read_labels(self, labels: Any, logits: tf.Tensor) -> tf.Tensor:
        if isinstance(labels, tf.SparseTensor | tf.compat.v1.SparseTensorValue):
            labels = tf.SparseTensor.from_value(labels)
            ids = labels.values
            if ids.dtype == tf.string:
                ids = self._class_ids(ids)
            else:  # Indices will do even where there is a vocabulary.
                ids = checks.labels_within(tf.cast(ids, tf.int64), self._n_classes - 1)
            multi_hot = tf.sparse.to_indicator(labels.with_values(ids), self._n_classes)
            labels = tf.cast(multi_hot, tf.int64)
        labels = checks.aligned("Multi-hot labels", labels, logits, [self._n_classes])
        if labels.dtype == tf.string:
            raise UsageError(
                "Class names must come as a SparseTensor; received dense strings. Use "
                "tf.sparse.from_dense."
            )
        return labels if labels.dtype.is_bool else checks.labels_within(labels, 1)

    def _losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        losses = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(labels, tf.float32), logits)
        return tf.reduce_mean(losses, axis=-1, keepdims=True)

    def _predict(self, logits: tf.Tensor) -> dict[str, tf.Tensor]:
        return {
            PredictionKeys.LOGITS: logits,
            PredictionKeys.PROBABILITIES: tf.sigmoid(logits, name="probabilities"),
            PredictionKeys.CLASSES: _for_each_example(self._class_names(), logits),
        }

    def _measures(self) -> dict[str, Measure]:
        key = PredictionKeys.PROBABILITIES
        measures = self._curve_measures(MetricKeys.AUC, MetricKeys.AUC_PR, _against(key))
        measures |= self._threshold_measures(self._thresholds, key)
        for index in self._measured_classes:
            measures |= self._class_measures(index)
        return measures

    def _class_measures(self, index: int) -> dict[str, Measure]:
        def inputs(batch: Batch) -> tuple[tf.Tensor, ...]:
            both = _against(PredictionKeys.PROBABILITIES)(batch)
            return tuple(each[..., index : index + 1] for each in both)

        label = self._label_vocabulary[index] if self._label_vocabulary else f"class{index}"
        mean = Measure(tf_keras.metrics.Mean, lambda batch: inputs(batch)[1:])
        return {MetricKeys.PROBABILITY_MEAN_AT_NAME % label: mean} | self._curve_measures(
            MetricKeys.AUC_AT_NAME % label, MetricKeys.AUC_PR_AT_NAME % label, inputs
        )


def _against(key: str) -> _Inputs:
    """The labels, and one of the predictions."""
    return lambda batch: (batch.labels, batch.predictions[key])


def _for_each_example(row: tf.Tensor, batch: tf.Tensor) -> tf.Tensor:
    return tf.tile(row[None], [tf.shape(batch)[0], 1])


def _checked_thresholds(given: Iterable[float] | None) -> tuple[float, ...]:
    thresholds = () if given is None else tuple(map(float, given))
    if not all(0 < each < 1 for each in thresholds):
        raise UsageError(f"thresholds must lie strictly between 0 and 1; received {thresholds}.")
    return thresholds
