"""Makes sample inputs, and compares what a model and its converted copy give for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tpu_trainer.common.errors import TrainerError

Array = NDArray[Any]

_BATCH_SIZE = 3
_UNKNOWN_LENGTH = 32
# Of an output's largest value, or of 1. Other kernels round otherwise, and a deep network adds up.
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 5e-2


def sample(like: tf.TensorSpec | tf.Tensor, generator: np.random.Generator) -> Array:
    """Random values that most models take: any pixel, floats from 0 to 1, and ids of 0 and 1."""
    lengths = like.shape.as_list() if like.shape.rank is not None else [None]
    shape = [
        (_UNKNOWN_LENGTH if axis else _BATCH_SIZE) if length is None else length
        for axis, length in enumerate(lengths)
    ]
    if like.dtype.is_floating:
        return np.asarray(generator.random(shape), like.dtype.as_numpy_dtype)
    numbers = np.asarray(generator.integers(256 if like.dtype == tf.uint8 else 2, size=shape))
    return numbers.astype(bytes if like.dtype == tf.string else like.dtype.as_numpy_dtype)


def check_outputs(
    found: Mapping[str, Array],
    expected: Mapping[str, Array],
    converted: str,
    *,
    is_half_precision: bool = False,
) -> float:
    """Returns the largest difference between floats. Other outputs must be equal.

    Args:
        found: The converted model's outputs, by name.
        expected: The original's.
        converted: What to call the converted model in a message.
        is_half_precision: Whether the models compute in 16 bits.

    Raises:
        TrainerError: If they differ by more than rounding explains.
    """

    def mismatch(name: str, how: str) -> TrainerError:
        return TrainerError(
            f"{converted} must give the original's outputs; its {name!r} {how}, so it was not "
            "written. Check that the model uses no random numbers or state when it predicts."
        )

    for name, value in expected.items():
        if name not in found:
            raise mismatch(name, "is missing")
        if found[name].shape != value.shape:
            raise mismatch(name, f"has shape {found[name].shape}, not {value.shape}")
    floats = {
        name: value.astype(np.float64)
        for name, value in expected.items()
        if tf.as_dtype(value.dtype).is_floating
    }
    tolerance = _HALF_PRECISION_TOLERANCE if is_half_precision else _TOLERANCE
    largest = 0.0
    for name, value in floats.items():
        if value.size and not np.isfinite(value).any():
            raise TrainerError(
                f"{converted} is checked on sample inputs, and for those the original's {name!r} "
                "is all NaN or Inf, so it was not written. Check that the model has been trained."
            )
        other = found[name].astype(np.float64)
        unequal = (other != value) & ~(np.isnan(other) & np.isnan(value))
        difference = float(np.abs(other[unequal] - value[unequal]).max(initial=0))
        if not difference <= tolerance * np.abs(value[np.isfinite(value)]).max(initial=1):
            raise mismatch(name, f"differs by {difference:.2g}")
        largest = max(largest, difference)
    for name in expected.keys() - floats.keys():
        differs = found[name] != expected[name]
        for scores in floats.values():
            if scores.shape[:-1] == differs.shape[: scores.ndim - 1]:
                differs = differs & ~_is_tied(scores, largest, differs.ndim)
        if np.any(differs):
            raise mismatch(name, "has other values")
    return largest


def _is_tied(scores: Array, rounding: float, rank: int) -> Any:
    """Where the best two classes are so close that rounding may decide which is predicted."""
    if scores.ndim < 2 or scores.shape[-1] < 2:
        return np.False_
    ordered = np.sort(scores)
    is_tied = ordered[..., -1] - ordered[..., -2] <= 2 * rounding
    return is_tied.reshape(is_tied.shape + (1,) * (rank - is_tied.ndim))
