"""Checks a request to a `Predictor`, and turns it into feeds without changing any value."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1
from numpy.typing import NDArray

from tpu_trainer.common.errors import UsageError
from tpu_trainer.engine import components, needed_ops
from tpu_trainer.engine.ir.program import Ref


class RequestInputs:
    """A receiver's `receiver_tensors`, by name."""

    def __init__(self, inputs: Mapping[str, Any], outputs: list[tf.Tensor]) -> None:
        self._inputs = dict(inputs)
        needed = _placeholders_for(outputs)
        self._required = {
            name
            for name, each in inputs.items()
            if any(tensor.op in needed for tensor in _tensors_in(each))
        }
        fed = {Ref.of(tensor) for each in inputs.values() for tensor in _tensors_in(each)}
        if unfed := sorted(op.name for op in _placeholders_for(outputs, fed)):
            raise UsageError(
                f"A predictor can feed only its receiver's inputs, {list(inputs)}, and the model "
                f"also needs the placeholders {unfed}. Add them to receiver_tensors."
            )

    def feeds(self, request: Any) -> dict[Any, Any]:
        if not isinstance(request, Mapping) and len(self._inputs) == 1:
            request = dict.fromkeys(self._inputs, request)
        names = request.keys() if isinstance(request, Mapping) else None
        if names is None or not self._required <= names <= self._inputs.keys():
            raise UsageError(
                f"A predictor's inputs must be a dictionary with names from {list(self._inputs)}, "
                f"of which it needs {sorted(self._required)}; received "
                f"{type(request).__name__ if names is None else list(names)}."
            )
        return {
            tensor: _as_array(name, tensor, part)
            for name, value in request.items()
            for tensor, part in _paired(name, self._inputs[name], value)
        }


def _placeholders_for(outputs: list[tf.Tensor], fed: Collection[Ref] = ()) -> set[tf.Operation]:
    return {op for op in needed_ops(outputs, fed) if op.type == "Placeholder"}


def _tensors_in(structure: Any) -> list[tf.Tensor]:
    return list(tf.nest.flatten(structure, expand_composites=True))


def _paired(name: str, receiver: Any, value: Any) -> list[tuple[tf.Tensor, Any]]:
    """Each of the receiver's dense tensors, with its part of `value`."""
    if isinstance(receiver, tf.SparseTensor):
        if not isinstance(value, tf.SparseTensor | v1.SparseTensorValue):
            raise UsageError(
                f"Input {name!r} must be a SparseTensor or SparseTensorValue; received {value!r}."
            )
    elif isinstance(receiver, tf.RaggedTensor):
        if not isinstance(value, tf.RaggedTensor | v1.ragged.RaggedTensorValue):
            raise UsageError(
                f"Input {name!r} must be a RaggedTensor or RaggedTensorValue of ragged rank "
                f"{receiver.ragged_rank}; received {value!r}. tf.ragged.constant makes one."
            )
    else:
        return [(receiver, value)]
    parts = zip(components(receiver), components(value), strict=True)
    return [pair for inner, given in parts for pair in _paired(name, inner, given)]


def _as_array(name: str, receiver: tf.Tensor, value: Any) -> NDArray[Any]:
    try:
        array = _as_text(value) if receiver.dtype == tf.string else _as_numbers(value, receiver)
    except (TypeError, ValueError):  # Such as rows of different lengths.
        array = None
    if array is None:
        raise UsageError(
            f"Input {name!r} must hold values that a {receiver.dtype.name} can; received {value!r}."
        )
    if not receiver.shape.is_compatible_with(array.shape):
        raise UsageError(
            f"Input {name!r} must have shape {receiver.shape}; received {array.shape}."
        )
    return array


def _as_text(value: Any) -> NDArray[Any] | None:
    array = np.asarray(value, object)
    return array if all(isinstance(each, str | bytes) for each in array.flat) else None


def _as_numbers(value: Any, receiver: tf.Tensor) -> NDArray[Any] | None:
    """None if converting would do more than round a float, such as make 0.5 an integer."""
    given, dtype = np.asarray(value), receiver.dtype
    if given.dtype == object:  # As a pandas column of mixed origin is.
        given = np.asarray(given.tolist())
    if given.dtype == dtype.as_numpy_dtype:
        return given
    if not np.can_cast(given.dtype, np.complex128 if dtype.is_complex else np.float64):
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        converted = given.astype(dtype.as_numpy_dtype)
    if dtype.is_floating or dtype.is_complex:
        is_kept = np.array_equal(np.isfinite(converted), np.isfinite(given))
    else:
        is_kept = np.array_equal(converted, given)
    return converted if is_kept else None
