"""From feature columns to a network's input, or to a linear model's logits."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError

_columns = tf_internals.feature_column


def checked(columns: Iterable[Any] | None) -> tuple[Any, ...]:
    """Returns them in the order of their names, which is that of a network's inputs."""
    if isinstance(columns, Mapping):
        raise UsageError(f"feature_columns must be a list of columns; received {columns!r}.")
    columns = (columns,) if hasattr(columns, "name") else tuple(columns or ())
    names = [getattr(column, "name", None) for column in columns]
    if None in names or len(set(names)) != len(names):
        raise UsageError(
            "feature_columns must be made by tf.feature_column, each with its own name; received "
            f"{[name or column for name, column in zip(names, columns, strict=True)]}."
        )
    return tuple(sorted(columns, key=lambda column: column.name))


def input_layer(features: Any, columns: Sequence[Any], shared_scope: Any) -> tf.Tensor:
    """The columns' values side by side. Shared embeddings are made in `shared_scope`."""
    if not _columns.is_feature_column_v2(columns):
        return v1.feature_column.input_layer(features, columns)
    reader = _ColumnReader(features, shared_scope)
    with v1.variable_scope("input_layer"):
        values = []
        for column in columns:
            with v1.variable_scope(_scope_name(column)):
                values.append(reader.dense(column))
        return tf.concat(values, axis=1)


def linear_model(
    features: Any, columns: Sequence[Any], units: int, combiner: str, shared_scope: Any
) -> tuple[tf.Tensor, Any, list[Any]]:
    """Returns the logits, the bias, and the variables of the other weights."""
    if not _columns.is_feature_column_v2(columns):
        made: dict[Any, Any] = {}
        logits = v1.feature_column.linear_model(
            features, columns, units, combiner, None, True, made
        )
        return logits, tf.concat(made.pop("bias"), 0), tf.nest.flatten(list(made.values()))
    reader = _ColumnReader(features, shared_scope)
    with v1.variable_scope("linear_model"):
        terms, weights = [], []
        for column in columns:
            with v1.variable_scope(_scope_name(column)):
                if isinstance(column, _columns.CategoricalColumn):
                    weights.append(zeros("weights", [column.num_buckets, units]))
                    terms.append(reader.lookup(column, weights[-1], combiner))
                else:
                    values = reader.dense(column)
                    weights.append(zeros("weights", [column.variable_shape.num_elements(), units]))
                    terms.append(tf.matmul(values, weights[-1]))
        bias = zeros("bias_weights", [units])
        return tf.nn.bias_add(tf.add_n(terms), bias, name="weighted_sum"), bias, weights


def zeros(name: str, shape: Sequence[int]) -> Any:
    return v1.get_variable(name, shape, initializer=v1.zeros_initializer())


def _scope_name(column: Any) -> str:
    return re.sub(r"[^A-Za-z0-9_.\-]", "_", column.name)


class _ColumnReader:
    """Reads a batch through columns. As their `StateManager`, it keeps variables and tables."""

    def __init__(self, features: Any, shared_scope: Any) -> None:
        if not isinstance(features, Mapping):
            raise UsageError(
                f"features must be a dictionary of tensors; received {features!r}. Have input_fn "
                "return one with the columns' keys."
            )
        self._cache = _columns.FeatureTransformationCache(features)
        self._shared_scope = shared_scope
        self._state: dict[tuple[Any, str], Any] = {}

    def dense(self, column: Any) -> tf.Tensor:
        """Returns the shape `[batch, size]`."""
        if not isinstance(column, _columns.DenseColumn):
            raise UsageError(
                f"A network's columns must be dense; {column.name} is not. Wrap it in an "
                "embedding_column or an indicator_column."
            )
        column.create_state(self)
        with v1.variable_scope(self._shared_scope, auxiliary_name_scope=False):
            values = column.get_dense_tensor(self._cache, self)
        return tf.reshape(values, [tf.shape(values)[0], column.variable_shape.num_elements()])

    def lookup(self, column: Any, table: Any, combiner: str) -> tf.Tensor:
        """Combines the rows of `table` that a categorical column picks for each example."""
        ids, weights = (
            None if each is None else tf.sparse.reshape(each, [tf.shape(each)[0], -1])
            for each in column.get_sparse_tensors(self._cache, self)
        )
        return tf.nn.safe_embedding_lookup_sparse(table, ids, weights, combiner)

    def create_variable(
        self,
        feature_column: Any,
        name: str,
        shape: Any,
        dtype: Any = None,
        trainable: bool = True,
        use_resource: bool = True,
        initializer: Any = None,
    ) -> Any:
        variable = v1.get_variable(name, shape, dtype, initializer, trainable=trainable)
        self.add_resource(feature_column, name, variable)
        return variable

    def add_resource(self, feature_column: Any, name: str, resource: Any) -> None:
        self._state[feature_column, name] = resource

    def has_resource(self, feature_column: Any, name: str) -> bool:
        return (feature_column, name) in self._state

    def get_resource(self, feature_column: Any, name: str) -> Any:
        return self._state[feature_column, name]

    get_variable = get_resource
