"""The inputs of an exported model, and the features that `model_fn` gets from them."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, Self

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UsageError

_Receiver = collections.namedtuple(
    "_Receiver", "features receiver_tensors receiver_tensors_alternatives"
)


class ServingInputReceiver(_Receiver):
    """`model_fn` gets a dictionary. A lone feature is named "feature", and a lone input "input"."""

    __slots__ = ()

    def __new__(
        cls,
        features: Any,
        receiver_tensors: Any,
        receiver_tensors_alternatives: Mapping[str, Any] | None = None,
    ) -> Self:
        inputs = _inputs(receiver_tensors, receiver_tensors_alternatives)
        return super().__new__(cls, _named("features", features, "feature"), *inputs)


class TensorServingInputReceiver(_Receiver):
    """`model_fn` gets the one tensor itself."""

    __slots__ = ()

    def __new__(
        cls,
        features: Any,
        receiver_tensors: Any,
        receiver_tensors_alternatives: Mapping[str, Any] | None = None,
    ) -> Self:
        if not tf.is_tensor(features):
            raise UsageError(
                f"features must be one tensor; received {features!r}. Use ServingInputReceiver."
            )
        return super().__new__(
            cls, features, *_inputs(receiver_tensors, receiver_tensors_alternatives)
        )


def build_parsing_serving_input_receiver_fn(
    feature_spec: Mapping[str, Any], default_batch_size: int | None = None
) -> Callable[[], ServingInputReceiver]:
    """For a model that is sent serialized `tf.train.Example`s, under the name "examples"."""

    def receiver_fn() -> ServingInputReceiver:
        examples = v1.placeholder(tf.string, [default_batch_size], name="input_example_tensor")
        return ServingInputReceiver(
            tf.io.parse_example(examples, feature_spec), {"examples": examples}
        )

    return receiver_fn


def build_raw_serving_input_receiver_fn(
    features: Mapping[str, tf.Tensor], default_batch_size: int | None = None
) -> Callable[[], ServingInputReceiver]:
    """For a model that is sent tensors like `features`, in batches of any size."""

    def receiver_fn() -> ServingInputReceiver:
        inputs = {
            key: v1.placeholder(
                like.dtype,
                tf.TensorShape([default_batch_size]).concatenate(like.shape[1:]),
                name=like.op.name if tf.is_symbolic_tensor(like) else None,
            )
            for key, like in features.items()
        }
        return ServingInputReceiver(inputs, dict(inputs))

    return receiver_fn


def _inputs(tensors: Any, alternatives: Mapping[str, Any] | None) -> tuple[Any, Any]:
    if alternatives is not None:
        alternatives = {
            name: _named("receiver_tensors_alternatives", each, "input")
            for name, each in alternatives.items()
        }
    return _named("receiver_tensors", tensors, "input"), alternatives


def _named(argument: str, tensors: Any, default_name: str) -> dict[Any, Any]:
    named = dict(tensors) if isinstance(tensors, Mapping) else {default_name: tensors}
    if not all(map(tf.is_tensor, named.values())):
        raise UsageError(
            f"{argument} must be a tensor or a dictionary of them; received {tensors!r}."
        )
    return named
