"""The networks that give the canned estimators their logits.

They make their variables with `get_variable`, since scopes are what name them in checkpoints.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1
import tf_keras

from tpu_trainer.canned import columns
from tpu_trainer.common.errors import UsageError

_BATCH_NORM_MOMENTUM = 0.999
_BATCH_NORM_EPSILON = 1e-3


@dataclasses.dataclass(frozen=True)
class Context:
    """How a network is to be built, in the variable scope that is open."""

    units: int
    is_training: bool
    summary_scope: str = ""  # Empty, or ends with a slash.
    input_partitioner: Any = None
    shared_scope: Any = None  # For shared embeddings. By default they go with the other columns.

    def summarize(self, tag: str, value: Any, summary: Any = v1.summary.scalar) -> None:
        with v1.get_default_graph().name_scope(self.summary_scope):
            summary(tag, value)

    def summarize_activations(self, values: tf.Tensor) -> None:
        layer = v1.get_variable_scope().name
        self.summarize(f"{layer}/fraction_of_zero_values", tf.math.zero_fraction(values))
        self.summarize(f"{layer}/activation", values, v1.summary.histogram)


class Baseline:
    """A bias alone, which learns the labels' average."""

    scope = "baseline"

    def __call__(self, features: Any, context: Context) -> tf.Tensor:
        values = list(features.values()) if isinstance(features, Mapping) else [features]
        if not values:
            raise UsageError("A baseline needs a feature, to tell the batch's size; received none.")
        batch_size = tf.shape(values[0])[0]
        return tf.ones([batch_size, 1]) * columns.zeros("bias", [context.units])


class Linear:
    scope = "linear"

    def __init__(self, feature_columns: Any, sparse_combiner: str) -> None:
        if sparse_combiner not in ("sum", "mean", "sqrtn"):
            raise UsageError(
                f"sparse_combiner must be 'sum', 'mean' or 'sqrtn'; received {sparse_combiner!r}."
            )
        self.columns = columns.checked(feature_columns)
        self._combiner = sparse_combiner

    def __call__(self, features: Any, context: Context) -> tf.Tensor:
        _check_has_columns(self.columns)
        shared_scope = context.shared_scope or v1.get_variable_scope()
        logits, bias, weights = columns.linear_model(
            features, self.columns, context.units, self._combiner, shared_scope
        )
        if context.units == 1:
            context.summarize("bias", tf.reshape(bias, []))
        else:
            context.summarize("bias", bias, v1.summary.histogram)
        sizes = [float(each.shape.num_elements()) for each in weights]
        zeros = [tf.math.zero_fraction(each) for each in weights]
        context.summarize("fraction_of_zero_weights", tf.tensordot(zeros, sizes, 1) / sum(sizes))
        return logits


class DNN:
    scope = "dnn"

    def __init__(
        self,
        hidden_units: Sequence[int] | None,
        feature_columns: Any,
        activation_fn: Callable[[tf.Tensor], tf.Tensor] | str | None,
        dropout: float | None,
        batch_norm: bool,
    ) -> None:
        self.columns = columns.checked(feature_columns)
        if hidden_units is None and self.columns:
            raise UsageError("A DNN needs hidden_units, the size of each layer; received None.")
        self._hidden_units = () if hidden_units is None else tuple(map(int, hidden_units))
        self._activation = tf_keras.activations.get(activation_fn)
        self._dropout = dropout
        self._batch_norm = batch_norm

    def __call__(self, features: Any, context: Context) -> tf.Tensor:
        _check_has_columns(self.columns)
        partitioner = context.input_partitioner
        with v1.variable_scope("input_from_feature_columns", partitioner=partitioner) as scope:
            values = columns.input_layer(features, self.columns, context.shared_scope or scope)
        for index, units in enumerate(self._hidden_units):
            with v1.variable_scope(f"hiddenlayer_{index}"):
                values = self._activation(_dense(values, units))
                if self._dropout and context.is_training:
                    values = tf.nn.dropout(values, rate=self._dropout)
                if self._batch_norm:
                    values = _batch_norm(values, f"batchnorm_{index}", context.is_training)
                context.summarize_activations(values)
        with v1.variable_scope("logits"):
            logits = _dense(values, context.units)
            context.summarize_activations(logits)
        return logits


Network = Baseline | Linear | DNN


def _dense(values: tf.Tensor, units: int) -> tf.Tensor:
    shape = [values.shape.as_list()[-1], units]
    kernel = v1.get_variable("kernel", shape, initializer=v1.glorot_uniform_initializer())
    return tf.nn.bias_add(tf.matmul(values, kernel), columns.zeros("bias", [units]))


def _batch_norm(values: tf.Tensor, name: str, is_training: bool) -> tf.Tensor:
    """Leaves the moving averages' updates in `UPDATE_OPS`."""
    shape = values.shape[-1:]
    with v1.variable_scope(name) as scope:
        gamma = v1.get_variable("gamma", shape, initializer=v1.ones_initializer())
        beta = columns.zeros("beta", shape)
        scope.set_partitioner(None)
        averages = [
            v1.get_variable(
                average, shape, initializer=initializer, trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
                aggregation=tf.VariableAggregation.MEAN,
            )
            for average, initializer in (
                ("moving_mean", v1.zeros_initializer()), ("moving_variance", v1.ones_initializer())
            )
        ]  # fmt: skip
        moments = tf.nn.moments(values, [0]) if is_training else averages
        for average, moment in zip(averages, moments, strict=True) if is_training else ():
            update = average.assign_sub((average - moment) * (1 - _BATCH_NORM_MOMENTUM))
            v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, update)
        beta, gamma = map(tf.convert_to_tensor, (beta, gamma))
        return tf.nn.batch_normalization(values, *moments, beta, gamma, _BATCH_NORM_EPSILON)


def _check_has_columns(feature_columns: Sequence[Any]) -> None:
    if not feature_columns:
        raise UsageError("feature_columns must hold at least one column; received none.")
