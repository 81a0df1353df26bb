"""The `tf.io.parse_example` specs of a canned estimator's features, weights and labels."""

from collections.abc import Iterable
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError


def classifier_parse_example_spec(
    feature_columns: Iterable[Any],
    label_key: str,
    label_dtype: tf.DType = tf.int64,
    label_default: Any = None,
    weight_column: Any = None,
) -> dict[str, Any]:
    """Returns the spec that parses a classifier's input from `tf.train.Example`s.

    Args:
        feature_columns: The estimator's columns.
        label_key: The feature that holds the label.
        label_dtype: `tf.string` if there is a `label_vocabulary`.
        label_default: The label of an example that has none. By default that is an error.
        weight_column: The key, or the `numeric_column`, of the examples' weights.
    """
    return regressor_parse_example_spec(
        feature_columns, label_key, label_dtype, label_default, 1, weight_column
    )


def regressor_parse_example_spec(
    feature_columns: Iterable[Any],
    label_key: str,
    label_dtype: tf.DType = tf.float32,
    label_default: Any = None,
    label_dimension: int = 1,
    weight_column: Any = None,
) -> dict[str, Any]:
    """Returns the spec that parses a regressor's input from `tf.train.Example`s.

    Args:
        feature_columns, label_key, label_dtype, label_default, weight_column: As for
            `classifier_parse_example_spec`.
        label_dimension: The number of targets of an example.
    """
    if label_key is None:
        raise UsageError("label_key must name the feature that holds the label; received None.")
    spec = _spec_of(list(feature_columns))
    extras = [(label_key, tf.io.FixedLenFeature((label_dimension,), label_dtype, label_default))]
    if isinstance(weight_column, str):
        weight_column = tf.feature_column.numeric_column(weight_column)
    if weight_column is not None:
        if not hasattr(weight_column, "normalizer_fn"):
            raise UsageError(
                "weight_column must be a feature's key or a numeric_column; received "
                f"{weight_column!r}."
            )
        extras += _spec_of([weight_column]).items()
    for key, feature in extras:
        if key in spec:
            raise UsageError(
                f"The label, the weights and the columns must have different keys; {key!r} is "
                "used twice. Leave it out of feature_columns."
            )
        spec[key] = feature
    return spec


def _spec_of(columns: list[Any]) -> dict[str, Any]:
    api = tf if tf_internals.feature_column.is_feature_column_v2(columns) else v1
    return dict(api.feature_column.make_parse_example_spec(columns))
