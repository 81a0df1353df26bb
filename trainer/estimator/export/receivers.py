"""The inputs of an exported model, and the features that `model_fn` gets from them."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, Self

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UsageError

_KEYS = (str, int)  # Of features and labels. A signature's are strings.

_Receiver = collections.namedtuple(
    "_Receiver", "features receiver_tensors receiver_tensors_alternatives"
)


class ServingInputReceiver(_Receiver):
    """What a `serving_input_receiver_fn` returns: an export's inputs, and the model's features.

    Args:
        features: The tensors to pass to `model_fn`, as a dictionary. A single tensor is passed as
            `{"feature": tensor}`.
        receiver_tensors: The placeholders that a client feeds, by input name. A single one is named
            "input".
        receiver_tensors_alternatives: Further sets of inputs, by name. Each gives another signature
            for every export output.

    Raises:
        UsageError: If any of the values is not a tensor.

    Example:
        def pixels_receiver_fn():
            pixels = tf.compat.v1.placeholder(tf.uint8, [None, 32, 32, 3])
            features = {"image": tf.cast(pixels, tf.float32) / 255}
            return ServingInputReceiver(features, {"pixels": pixels})
    """

    __slots__ = ()

    def __new__(
        cls,
        features: Any,
        receiver_tensors: Any,
        receiver_tensors_alternatives: Mapping[str, Any] | None = None,
    ) -> Self:
        inputs = _inputs(receiver_tensors, receiver_tensors_alternatives)
        return super().__new__(cls, _named("features", features, "feature", _KEYS), *inputs)


class TensorServingInputReceiver(_Receiver):
    """A `ServingInputReceiver` for a `model_fn` whose `features` is one tensor.

    Args:
        features: The tensor to pass to `model_fn`.
        receiver_tensors, receiver_tensors_alternatives: As for `ServingInputReceiver`.

    Raises:
        UsageError: If `features` is not a tensor.
    """

    __slots__ = ()

    def __new__(
        cls,
        features: Any,
        receiver_tensors: Any,
        receiver_tensors_alternatives: Mapping[str, Any] | None = None,
    ) -> Self:
        if not _is_tensor(features):
            raise UsageError(
                f"features must be one tensor; received {features!r}. Use ServingInputReceiver."
            )
        return super().__new__(
            cls, features, *_inputs(receiver_tensors, receiver_tensors_alternatives)
        )


class UnsupervisedInputReceiver(ServingInputReceiver):
    """The inputs of a graph for training or evaluation whose `model_fn` needs no labels.

    Args:
        features, receiver_tensors: As for `ServingInputReceiver`.
    """

    __slots__ = ()

    def __new__(cls, features: Any, receiver_tensors: Any) -> Self:
        return super().__new__(cls, features, receiver_tensors)


class SupervisedInputReceiver(
    collections.namedtuple("SupervisedInputReceiver", "features labels receiver_tensors")
):
    """The inputs of a graph that is exported for training or evaluation.

    Args:
        features, labels: Each a tensor or a dictionary of them, which `model_fn` gets as it is.
        receiver_tensors: As for `ServingInputReceiver`.

    Raises:
        UsageError: If any of the values is not a tensor.
    """

    __slots__ = ()

    def __new__(cls, features: Any, labels: Any, receiver_tensors: Any) -> Self:
        _named("features", features, "feature", _KEYS)
        _named("labels", labels, "label", _KEYS)
        inputs = _named("receiver_tensors", receiver_tensors, "input")
        return super().__new__(cls, features, labels, inputs)


def build_parsing_serving_input_receiver_fn(
    feature_spec: Mapping[str, Any], default_batch_size: int | None = None
) -> Callable[[], ServingInputReceiver]:
    """Returns a receiver function whose input, "examples", is serialized `tf.train.Example`s.

    Args:
        feature_spec: How to parse each feature, as for `tf.io.parse_example`.
        default_batch_size: A fixed batch size. None accepts any.
    """

    def receiver_fn() -> ServingInputReceiver:
        examples = v1.placeholder(tf.string, [default_batch_size], name="input_example_tensor")
        return ServingInputReceiver(
            tf.io.parse_example(examples, feature_spec), {"examples": examples}
        )

    return receiver_fn


def build_raw_serving_input_receiver_fn(
    features: Mapping[str, tf.Tensor], default_batch_size: int | None = None
) -> Callable[[], ServingInputReceiver]:
    """Returns a receiver function whose inputs go to `model_fn` unchanged.

    Args:
        features: A tensor for each input, by name. Only its dtype, and its shape after the first
            dimension, are used.
        default_batch_size: A fixed batch size. None accepts any.
    """

    def receiver_fn() -> ServingInputReceiver:
        inputs = {key: _placeholder(like, default_batch_size) for key, like in features.items()}
        return ServingInputReceiver(inputs, dict(inputs))

    return receiver_fn


def build_raw_supervised_input_receiver_fn(
    features: Any, labels: Any, default_batch_size: int | None = None
) -> Callable[[], SupervisedInputReceiver]:
    """Returns a receiver function whose inputs go to `model_fn` as its features and labels.

    Args:
        features, labels: Each a tensor, or a dictionary of tensors by input name. Single ones are
            named "input" and "label". Only dtypes, and shapes after the first dimension, are used.
        default_batch_size: A fixed batch size. None accepts any.

    Raises:
        UsageError: If a feature and a label have the same name.
    """
    parts = [_named("features", features, "input"), _named("labels", labels, "label")]
    if shared := sorted(parts[0].keys() & parts[1].keys()):
        raise UsageError(f"Features and labels must have different names; both have {shared}.")

    def receiver_fn() -> SupervisedInputReceiver:
        inputs = {
            key: _placeholder(like, default_batch_size)
            for part in parts
            for key, like in part.items()
        }

        def fed(given: Any, default_name: str) -> Any:
            is_named = isinstance(given, Mapping)
            return {key: inputs[key] for key in given} if is_named else inputs[default_name]

        return SupervisedInputReceiver(fed(features, "input"), fed(labels, "label"), inputs)

    return receiver_fn


def build_supervised_input_receiver_fn_from_input_fn(
    input_fn: Callable[..., Any], **input_fn_args: Any
) -> Callable[[], SupervisedInputReceiver]:
    """Returns a receiver function whose inputs are like the batches of an `input_fn`.

    Args:
        input_fn: Returns a dataset of `(features, labels)`, or such a pair. It is called once, and
            nothing is read.
        **input_fn_args: Passed to it.
    """
    with tf.Graph().as_default():
        batch = input_fn(**input_fn_args)
        if isinstance(batch, tf.data.Dataset):
            batch = v1.data.make_initializable_iterator(batch).get_next()
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise UsageError(f"input_fn must give a pair (features, labels); received {batch!r}.")
    return build_raw_supervised_input_receiver_fn(*batch)


def _placeholder(like: Any, batch_size: int | None) -> tf.Tensor:
    shape = tf.TensorShape([batch_size]).concatenate(like.shape[1:])
    return v1.placeholder(like.dtype, shape, like.op.name if tf.is_symbolic_tensor(like) else None)


def _inputs(tensors: Any, alternatives: Mapping[str, Any] | None) -> tuple[Any, Any]:
    if alternatives is not None:
        if not isinstance(alternatives, Mapping):
            raise UsageError(
                f"receiver_tensors_alternatives must be a dictionary; received {alternatives!r}."
            )
        alternatives = {
            name: _named("receiver_tensors_alternatives", each, "input")
            for name, each in alternatives.items()
        }
    return _named("receiver_tensors", tensors, "input"), alternatives


def _named(
    argument: str, tensors: Any, default_name: str, keys: tuple[type, ...] = (str,)
) -> dict[Any, Any]:
    named = dict(tensors) if isinstance(tensors, Mapping) else {default_name: tensors}
    if not all(isinstance(key, keys) and _is_tensor(value) for key, value in named.items()):
        kinds = " or ".join(each.__name__ for each in keys)
        raise UsageError(
            f"{argument} must be a tensor, or a dictionary of them with {kinds} keys; received "
            f"{tensors!r}."
        )
    return named


def _is_tensor(value: Any) -> bool:
    """A wrapper, such as a labelled tensor, counts too."""
    return bool(tf.is_tensor(value) or tf.is_tensor(getattr(value, "tensor", None)))
