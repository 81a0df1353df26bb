"""The canned networks as functions, for use in a `model_fn` of one's own."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.canned.networks import DNN, Context, Linear
from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator.modes import ModeKeys


def dnn_logit_fn_builder(
    units: int,
    hidden_units: Sequence[int],
    feature_columns: Iterable[Any],
    activation_fn: Any,
    dropout: float | None,
    input_layer_partitioner: Any,
    batch_norm: bool,
) -> Callable[[Any, str], tf.Tensor]:
    """Returns a function from `features` and `mode` to a DNN's logits.

    Args:
        units: The number of logits.
        hidden_units, feature_columns, activation_fn, dropout, batch_norm: As for `DNNClassifier`.
        input_layer_partitioner: Splits the embeddings, if it is not None.
    """
    if not isinstance(units, int):
        raise UsageError(f"units must be an integer; received {units!r}.")
    network = DNN(hidden_units, feature_columns, activation_fn, dropout, batch_norm)

    def logit_fn(features: Any, mode: str) -> tf.Tensor:
        context = Context(units, mode == ModeKeys.TRAIN, _name_scope(), input_layer_partitioner)
        return network(features, context)

    return logit_fn


def linear_logit_fn_builder(
    units: int, feature_columns: Iterable[Any], sparse_combiner: str = "sum"
) -> Callable[[Any], tf.Tensor]:
    """Returns a function from `features` to a linear model's logits.

    Args:
        units: The number of logits.
        feature_columns, sparse_combiner: As for `LinearClassifier`.
    """
    network = Linear(feature_columns, sparse_combiner)
    return lambda features: network(features, Context(units, False, _name_scope()))


def call_logit_fn(
    logit_fn: Callable[..., Any], features: Any, mode: str, params: Any, config: Any
) -> Any:
    """Returns the tensor, or the dictionary of tensors, that `logit_fn` makes of `features`.

    Args:
        logit_fn: Takes `features`, and any of `mode`, `params` and `config`, by those names.
        features, mode, params, config: Those of the `model_fn`.
    """
    offered = {"mode": mode, "params": params, "config": config}
    wanted = inspect.signature(logit_fn).parameters
    logits = logit_fn(features=features, **{k: v for k, v in offered.items() if k in wanted})
    named = logits if isinstance(logits, Mapping) else {"": logits}
    if not all(isinstance(name, str) and tf.is_tensor(each) for name, each in named.items()):
        raise UsageError(
            f"logit_fn must return a tensor, or a dictionary of them by name; received {logits!r}."
        )
    return logits


def _name_scope() -> str:
    scope = v1.get_default_graph().get_name_scope()
    return f"{scope}/" if scope else ""
