"""Finds the Keras model that makes a `model_fn`'s predictions."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UnsupportedError
from tpu_trainer.common.log import some_of
from tpu_trainer.engine import needed_ops

_REMEDY = "Put all the layers in one keras.Model, or use the SavedModel."
_KEEP_THE_VALUES = ("Identity", "EnsureShape")
_ACTIVATIONS = ("Softmax", "Sigmoid")


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of a Keras model on a graph's tensors."""

    model: keras.Model
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    outputs: Any

    def features_taken(self, features: Any) -> list[str] | None:
        """The features that are its inputs. None if `model_fn` prepared any of those itself."""
        named = _named("features", features)
        names = [
            next((name for name, feature in named if _comes_from(tensor, feature)), None)
            for tensor in _tensors_in([self.args, self.kwargs])
        ]
        return None if None in names else [*filter(None, names)]

    def predictions_given(self, predictions: Any) -> list[str]:
        """Each prediction that is an output, or just an activation of one, as an equation."""
        equations = []
        for output_name, output in _named("outputs", self.outputs):
            for name, prediction in _named("predictions", predictions):
                if _comes_from(prediction, output):
                    equations.append(f"{name} = {output_name}")
                    continue
                last = _lineage(prediction)[-1].op
                if last.type in _ACTIVATIONS and _comes_from(last.inputs[0], output):
                    equations.append(f"{name} = {last.type.lower()}({output_name})")
        return equations


@contextlib.contextmanager
def recording() -> Iterator[list[Call]]:
    """Lists the calls of Keras models on symbolic tensors, in the order in which they return."""
    calls: list[Call] = []

    def call(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        outputs = super(keras.Model, model).__call__(*args, **kwargs)
        if _tensors_in(outputs):
            calls.append(Call(model, args, kwargs, outputs))
        return outputs

    # Keras has no hook for this. A model otherwise inherits the method from `Layer`.
    keras.Model.__call__ = call
    try:
        yield calls
    finally:
        del keras.Model.__call__


def the_predicting_call(calls: Sequence[Call], predictions: Any) -> Call:
    """A call of the one model that has every weight behind the predictions."""
    handles = {
        tensor.ref()
        for op in needed_ops(_tensors_in(predictions))
        for tensor in op.inputs
        if tensor.dtype == tf.resource
    }
    step = v1.train.get_global_step()
    used = {v.name for v in v1.global_variables() if v is not step and v.handle.ref() in handles}
    outermost: list[Call] = []
    # A model returns after those inside it, and has all their weights.
    for call in sorted(reversed(calls), key=lambda call: -len(call.model.weights)):
        own = _weight_names(call.model)
        if own & used and not any(own <= _weight_names(other.model) for other in outermost):
            outermost.append(call)
    if not outermost:
        raise UnsupportedError(
            "A .keras file holds a Keras 3 model, and model_fn calls none to make its predictions. "
            + _REMEDY
        )
    if len(outermost) > 1:
        names = sorted(call.model.name for call in outermost)
        raise UnsupportedError(
            f"A .keras file holds one model, and model_fn's predictions come from {len(names)}: "
            f"{some_of(names, 5)}. {_REMEDY}"
        )
    (call,) = outermost
    if outside := sorted(name.removesuffix(":0") for name in used - _weight_names(call.model)):
        raise UnsupportedError(
            f"A .keras file must have every weight that the predictions need, and the model "
            f"{call.model.name!r} lacks {some_of(outside, 4)}. {_REMEDY}"
        )
    return call


def _weight_names(model: keras.Model) -> set[str]:
    return {weight.value.name for weight in model.weights}


def _tensors_in(structure: Any) -> list[tf.Tensor]:
    return [*filter(tf.is_symbolic_tensor, tf.nest.flatten(structure, expand_composites=True))]


def _named(name: str, structure: Any) -> Iterable[tuple[str, tf.Tensor]]:
    """Each tensor, with an expression for it such as `features['image']`."""
    return [
        (name + "".join(f"[{key!r}]" for key in path), value)
        for path, value in keras.tree.flatten_with_path(structure)
        if tf.is_symbolic_tensor(value)
    ]


def _lineage(tensor: tf.Tensor) -> list[tf.Tensor]:
    """It, and the tensors before it that have its values."""
    is_a_copy = tensor.op.type in _KEEP_THE_VALUES or _is_a_widening_cast(tensor)
    return [tensor, *_lineage(tensor.op.inputs[0])] if is_a_copy else [tensor]


def _is_a_widening_cast(tensor: tf.Tensor) -> bool:
    """A cast to any float only rounds. One to an integer may truncate."""
    if tensor.op.type != "Cast":
        return False
    before, after = tensor.op.inputs[0].dtype, tensor.dtype
    return bool(after.is_floating or np.can_cast(before.as_numpy_dtype, after.as_numpy_dtype))


def _comes_from(tensor: tf.Tensor, source: tf.Tensor) -> bool:
    return any(each is source for each in _lineage(tensor))
