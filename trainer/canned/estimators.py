"""The canned estimators, in TensorFlow 2's form. Each picks a head and its networks."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.canned.base import CannedEstimator, Part
from tpu_trainer.canned.heads.base import SUM_OVER_BATCH_SIZE, Head
from tpu_trainer.canned.networks import DNN, Baseline, Linear
from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator.estimator import Path
from tpu_trainer.estimator.run_config import BaseRunConfig

Activation = Callable[[tf.Tensor], tf.Tensor] | str | None

# The learning rates of optimizers that are given by name.
_BASELINE_RATE = 0.3
_LINEAR_RATE = 0.2
_V1_DNN_RATE = 0.05  # TensorFlow 2's form leaves the optimizer its own default.
_COMBINED_DNN_RATE = 0.001
_COMBINED_LINEAR_RATE = 0.005


def _linear(network: Linear, optimizer: Any) -> Part:
    if optimizer is None:
        return Part(network, "Ftrl", _for_many_columns(_LINEAR_RATE, network))
    return Part(network, optimizer, _LINEAR_RATE)


def _dnn(network: DNN, optimizer: Any, is_v1: bool) -> Part:
    return Part(network, optimizer, _V1_DNN_RATE if is_v1 else None)


def _combined(deep: DNN, dnn_optimizer: Any, wide: Linear, linear_optimizer: Any) -> list[Part]:
    if not deep.columns and not wide.columns:
        raise UsageError(
            "linear_feature_columns or dnn_feature_columns must hold a column; both are empty."
        )
    parts = [Part(deep, dnn_optimizer, _COMBINED_DNN_RATE)] if deep.columns else []
    if wide.columns:
        parts.append(Part(wide, linear_optimizer, _for_many_columns(_COMBINED_LINEAR_RATE, wide)))
    return parts


def _for_many_columns(rate: float, network: Linear) -> float:
    return min(rate, 1 / math.sqrt(len(network.columns) or 1))


class LinearClassifier(CannedEstimator):
    """Classifies by a weighted sum of feature columns.

    For example:

        colour = tf.feature_column.categorical_column_with_hash_bucket("colour", 100)
        LinearClassifier([colour], "/tmp/model", n_classes=3).train(input_fn, steps=1000)

    Args:
        feature_columns: Columns of `tf.feature_column`, categorical or dense.
        model_dir, config, warm_start_from: As for `Estimator`.
        n_classes: The number of classes.
        weight_column: The key, or the `numeric_column`, of the feature that weighs each example.
        label_vocabulary: The classes' names, if labels are strings.
        optimizer: An optimizer, a function that makes one, or one of "Adagrad", "Adam", "Ftrl",
            "RMSProp" and "SGD".
        loss_reduction: A `tf.losses.Reduction` other than `NONE`.
        sparse_combiner: How a column's several values are combined: "sum", "mean" or "sqrtn".
    """

    def __init__(
        self,
        feature_columns: Iterable[Any],
        model_dir: Path | None = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Sequence[str] | None = None,
        optimizer: Any = "Ftrl",
        config: BaseRunConfig | None = None,
        warm_start_from: Any = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        sparse_combiner: str = "sum",
    ) -> None:
        head = self._classifier_head(n_classes, weight_column, label_vocabulary, loss_reduction)
        part = _linear(Linear(feature_columns, sparse_combiner), optimizer)
        super().__init__(head, [part], model_dir, config, warm_start_from)


class LinearRegressor(CannedEstimator):
    """Predicts `label_dimension` numbers for an example, and is otherwise a `LinearClassifier`."""

    def __init__(
        self,
        feature_columns: Iterable[Any],
        model_dir: Path | None = None,
        label_dimension: int = 1,
        weight_column: Any = None,
        optimizer: Any = "Ftrl",
        config: BaseRunConfig | None = None,
        warm_start_from: Any = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        sparse_combiner: str = "sum",
    ) -> None:
        head = self._regression_head(label_dimension, weight_column, loss_reduction)
        part = _linear(Linear(feature_columns, sparse_combiner), optimizer)
        super().__init__(head, [part], model_dir, config, warm_start_from)


class LinearEstimator(CannedEstimator):
    """Has any `head`. The other arguments are those of `LinearClassifier`."""

    def __init__(
        self,
        head: Head,
        feature_columns: Iterable[Any],
        model_dir: Path | None = None,
        optimizer: Any = "Ftrl",
        config: BaseRunConfig | None = None,
        sparse_combiner: str = "sum",
        warm_start_from: Any = None,
    ) -> None:
        part = _linear(Linear(feature_columns, sparse_combiner), optimizer)
        super().__init__(head, [part], model_dir, config, warm_start_from)


class DNNClassifier(CannedEstimator):
    """Classifies with fully connected layers.

    Args:
        hidden_units: The size of each hidden layer.
        feature_columns: Dense columns of `tf.feature_column`.
        model_dir, n_classes, weight_column, label_vocabulary, optimizer, config, warm_start_from,
            loss_reduction: As for `LinearClassifier`.
        activation_fn: Follows each hidden layer.
        dropout: The probability of dropping a hidden unit in training.
        batch_norm: Whether batch normalization ends each hidden layer.
    """

    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Any],
        model_dir: Path | None = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Sequence[str] | None = None,
        optimizer: Any = "Adagrad",
        activation_fn: Activation = tf.nn.relu,
        dropout: float | None = None,
        config: BaseRunConfig | None = None,
        warm_start_from: Any = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        batch_norm: bool = False,
    ) -> None:
        head = self._classifier_head(n_classes, weight_column, label_vocabulary, loss_reduction)
        network = DNN(hidden_units, feature_columns, activation_fn, dropout, batch_norm)
        part = _dnn(network, optimizer, self._is_v1)
        super().__init__(head, [part], model_dir, config, warm_start_from)


class DNNRegressor(CannedEstimator):
    """Predicts `label_dimension` numbers for an example, and is otherwise a `DNNClassifier`."""

    def __init__(
        self,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Any],
        model_dir: Path | None = None,
        label_dimension: int = 1,
        weight_column: Any = None,
        optimizer: Any = "Adagrad",
        activation_fn: Activation = tf.nn.relu,
        dropout: float | None = None,
        config: BaseRunConfig | None = None,
        warm_start_from: Any = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        batch_norm: bool = False,
    ) -> None:
        head = self._regression_head(label_dimension, weight_column, loss_reduction)
        network = DNN(hidden_units, feature_columns, activation_fn, dropout, batch_norm)
        part = _dnn(network, optimizer, self._is_v1)
        super().__init__(head, [part], model_dir, config, warm_start_from)


class DNNEstimator(CannedEstimator):
    """Has any `head`. The other arguments are those of `DNNClassifier`."""

    def __init__(
        self,
        head: Head,
        hidden_units: Sequence[int],
        feature_columns: Iterable[Any],
        model_dir: Path | None = None,
        optimizer: Any = "Adagrad",
        activation_fn: Activation = tf.nn.relu,
        dropout: float | None = None,
        config: BaseRunConfig | None = None,
        warm_start_from: Any = None,
        batch_norm: bool = False,
    ) -> None:
        network = DNN(hidden_units, feature_columns, activation_fn, dropout, batch_norm)
        part = _dnn(network, optimizer, self._is_v1)
        super().__init__(head, [part], model_dir, config, warm_start_from)


class DNNLinearCombinedClassifier(CannedEstimator):
    """Classifies by the sum of a linear model's logits and a DNN's: "wide and deep".

    Args:
        linear_feature_columns, linear_optimizer, linear_sparse_combiner: The linear part's, as for
            `LinearClassifier`. Without columns there is no such part.
        dnn_feature_columns, dnn_optimizer, dnn_hidden_units, dnn_activation_fn, dnn_dropout,
            batch_norm: The DNN's, as for `DNNClassifier`. Without columns there is no such part.
        model_dir, n_classes, weight_column, label_vocabulary, config, warm_start_from,
            loss_reduction: As for `LinearClassifier`.
    """

    def __init__(
        self,
        model_dir: Path | None = None,
        linear_feature_columns: Iterable[Any] | None = None,
        linear_optimizer: Any = "Ftrl",
        dnn_feature_columns: Iterable[Any] | None = None,
        dnn_optimizer: Any = "Adagrad",
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Activation = tf.nn.relu,
        dnn_dropout: float | None = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Sequence[str] | None = None,
        config: BaseRunConfig | None = None,
        warm_start_from: Any = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
    ) -> None:
        head = self._classifier_head(n_classes, weight_column, label_vocabulary, loss_reduction)
        deep = DNN(
            dnn_hidden_units, dnn_feature_columns, dnn_activation_fn, dnn_dropout, batch_norm
        )
        wide = Linear(linear_feature_columns, linear_sparse_combiner)
        parts = _combined(deep, dnn_optimizer, wide, linear_optimizer)
        super().__init__(head, parts, model_dir, config, warm_start_from, is_combined=True)


class DNNLinearCombinedRegressor(CannedEstimator):
    """Predicts `label_dimension` numbers for an example.

    The other arguments are those of `DNNLinearCombinedClassifier`.
    """

    def __init__(
        self,
        model_dir: Path | None = None,
        linear_feature_columns: Iterable[Any] | None = None,
        linear_optimizer: Any = "Ftrl",
        dnn_feature_columns: Iterable[Any] | None = None,
        dnn_optimizer: Any = "Adagrad",
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Activation = tf.nn.relu,
        dnn_dropout: float | None = None,
        label_dimension: int = 1,
        weight_column: Any = None,
        config: BaseRunConfig | None = None,
        warm_start_from: Any = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
    ) -> None:
        head = self._regression_head(label_dimension, weight_column, loss_reduction)
        deep = DNN(
            dnn_hidden_units, dnn_feature_columns, dnn_activation_fn, dnn_dropout, batch_norm
        )
        wide = Linear(linear_feature_columns, linear_sparse_combiner)
        parts = _combined(deep, dnn_optimizer, wide, linear_optimizer)
        super().__init__(head, parts, model_dir, config, warm_start_from, is_combined=True)


class DNNLinearCombinedEstimator(CannedEstimator):
    """Has any `head`. The other arguments are those of `DNNLinearCombinedClassifier`."""

    def __init__(
        self,
        head: Head,
        model_dir: Path | None = None,
        linear_feature_columns: Iterable[Any] | None = None,
        linear_optimizer: Any = "Ftrl",
        dnn_feature_columns: Iterable[Any] | None = None,
        dnn_optimizer: Any = "Adagrad",
        dnn_hidden_units: Sequence[int] | None = None,
        dnn_activation_fn: Activation = tf.nn.relu,
        dnn_dropout: float | None = None,
        config: BaseRunConfig | None = None,
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
    ) -> None:
        deep = DNN(
            dnn_hidden_units, dnn_feature_columns, dnn_activation_fn, dnn_dropout, batch_norm
        )
        wide = Linear(linear_feature_columns, linear_sparse_combiner)
        parts = _combined(deep, dnn_optimizer, wide, linear_optimizer)
        super().__init__(head, parts, model_dir, config, is_combined=True)


class BaselineClassifier(CannedEstimator):
    """Classifies without features, by how common each class is: the score to beat.

    Args:
        model_dir, n_classes, weight_column, label_vocabulary, optimizer, config, loss_reduction:
            As for `LinearClassifier`.
    """

    def __init__(
        self,
        model_dir: Path | None = None,
        n_classes: int = 2,
        weight_column: Any = None,
        label_vocabulary: Sequence[str] | None = None,
        optimizer: Any = "Ftrl",
        config: BaseRunConfig | None = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
    ) -> None:
        head = self._classifier_head(n_classes, weight_column, label_vocabulary, loss_reduction)
        super().__init__(head, [Part(Baseline(), optimizer, _BASELINE_RATE)], model_dir, config)


class BaselineRegressor(CannedEstimator):
    """Predicts `label_dimension` numbers for an example.

    The other arguments are those of `BaselineClassifier`.
    """

    def __init__(
        self,
        model_dir: Path | None = None,
        label_dimension: int = 1,
        weight_column: Any = None,
        optimizer: Any = "Ftrl",
        config: BaseRunConfig | None = None,
        loss_reduction: str = SUM_OVER_BATCH_SIZE,
    ) -> None:
        head = self._regression_head(label_dimension, weight_column, loss_reduction)
        super().__init__(head, [Part(Baseline(), optimizer, _BASELINE_RATE)], model_dir, config)


class BaselineEstimator(CannedEstimator):
    """Has any `head`. The other arguments are those of `BaselineClassifier`."""

    def __init__(
        self,
        head: Head,
        model_dir: Path | None = None,
        optimizer: Any = "Ftrl",
        config: BaseRunConfig | None = None,
    ) -> None:
        super().__init__(head, [Part(Baseline(), optimizer, _BASELINE_RATE)], model_dir, config)
