"""What the estimator needs from a Keras model of either generation."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common.errors import UsageError


class MissingKeyError(UsageError, KeyError):
    """A dictionary lacks one of the model's inputs or outputs."""

    __str__ = UsageError.__str__  # KeyError's would quote the message.


@dataclasses.dataclass
class Copy:
    """A model's copy in the default graph, for one mode."""

    trainable: list[Any]
    frozen: list[Any]
    predictions: dict[str, Any]
    loss: Any = None
    train_op: Any = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    saveables: list[Any] | None = None  # For a `Saver`. By default it saves variables by name.


def check_has_keys(what: str, given: Iterable[str], wanted: Iterable[str]) -> None:
    if missing := [key for key in wanted if key not in given]:
        raise MissingKeyError(
            f"{what} must have the keys {list(wanted)}; received {list(given)}, without {missing}. "
            "Rename the keys, or the model's layers."
        )


def in_order(what: str, given: Any, *namings: Sequence[str]) -> list[Any]:
    """Lists a tensor, a sequence, or a dictionary that is keyed by one of `namings`."""
    if isinstance(given, Mapping):
        names = next((each for each in namings if each and given.keys() >= set(each)), namings[0])
        check_has_keys(what, given, names)
        given = [given[name] for name in names]
    elif not isinstance(given, list | tuple):
        given = [given]
    if len(given) != len(namings[0]):
        raise UsageError(
            f"{what} must be one tensor for each of {list(namings[0])}; received {len(given)}."
        )
    return [each if each is None or tf.is_tensor(each) else tf.constant(each) for each in given]


def as_tensors(value: Any) -> Any:
    """Converts the arrays that an `input_fn` may return."""
    return tf.nest.map_structure(
        lambda each: each if tf.is_tensor(each) else tf.convert_to_tensor(each), value
    )


def numbered(prefix: str, count: int) -> list[str]:
    """What Keras calls the inputs or outputs of a subclassed model."""
    return [f"{prefix}_{index + 1}" for index in range(count)]


def for_subclass(features: Any) -> Any:
    """A subclass takes features as they come, unless they are keyed by `numbered` names."""
    if isinstance(features, Mapping) and set(features) == set(numbered("input", len(features))):
        features = [features[name] for name in numbered("input", len(features))]
    is_one = isinstance(features, list | tuple) and len(features) == 1
    return as_tensors(features[0] if is_one else features)


def freeze_like(layer: Any, clone: Any) -> None:
    """A subclass's config does not say which of its layers were frozen after it was made."""
    clone.trainable = layer.trainable
    for pair in zip(getattr(layer, "layers", ()), getattr(clone, "layers", ()), strict=False):
        freeze_like(*pair)
