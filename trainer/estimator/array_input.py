"""An `input_fn` for data that is already in NumPy arrays or a pandas frame."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_trainer.common.errors import UsageError


def numpy_input_fn(
    x: Any,
    y: Any = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool | None = None,
    queue_capacity: int = 1000,
    num_threads: int = 1,
) -> Callable[[], Any]:
    """Returns an `input_fn` over NumPy arrays. A batch may span two epochs.

    Args:
        x: The features: an array, or a dictionary of arrays of one length.
        y: The labels, likewise, or None.
        batch_size: The rows in a batch. The last batch may be short.
        num_epochs: How many times to go over the data. None repeats for ever.
        shuffle: Whether to shuffle each epoch. Required.
        queue_capacity, num_threads: Have no effect.

    Raises:
        UsageError: If `shuffle` is not a boolean, or the arrays differ in length.
    """
    if not isinstance(shuffle, bool):
        raise UsageError(f"shuffle must be True, for training, or False; received {shuffle!r}.")
    structure = _arrays(x) if y is None else (_arrays(x), _arrays(y))
    arrays = tf.nest.flatten(structure)
    lengths = {len(array) for array in arrays}
    if len(lengths) != 1:
        raise UsageError(
            f"x and y must be arrays of one length; received lengths {sorted(lengths)}."
        )
    (count,) = lengths
    dtypes = [
        tf.string if array.dtype.kind in "OSU" else tf.as_dtype(array.dtype) for array in arrays
    ]

    # The arrays stay in Python: as constants they would be copied into graphs and checkpoints.
    def gather(rows: tf.Tensor) -> Any:
        tensors = tf.numpy_function(
            lambda r: list(_rows(arrays, r)), [rows], dtypes, stateful=False
        )
        tensors = tf.nest.flatten(tensors)
        for tensor, array in zip(tensors, arrays, strict=True):
            tensor.set_shape([None, *array.shape[1:]])
        return tf.nest.pack_sequence_as(structure, tensors)

    def input_fn() -> Any:
        rows = tf.data.Dataset.range(count)
        if shuffle and count:
            rows = rows.shuffle(count)
        batches = rows.repeat(num_epochs).batch(batch_size)
        batches = batches.map(tf.autograph.experimental.do_not_convert(gather)).prefetch(2)
        # Tensors and not a dataset, because programs call this and unpack the result.
        return tf.compat.v1.data.make_one_shot_iterator(batches).get_next()

    return input_fn


def pandas_input_fn(
    x: Any,
    y: Any = None,
    batch_size: int = 128,
    num_epochs: int | None = 1,
    shuffle: bool | None = None,
    queue_capacity: int = 1000,
    num_threads: int = 1,
    target_column: str = "target",
) -> Callable[[], Any]:
    """Returns an `input_fn` over a pandas DataFrame, with one feature for each column.

    Args:
        x: The DataFrame of features.
        y: The labels: a Series or a DataFrame with the same index, or None.
        batch_size, num_epochs, shuffle: As for `numpy_input_fn`.
        queue_capacity, num_threads, target_column: Have no effect.

    Raises:
        UsageError: If the two indexes differ.
    """
    if y is not None and not x.index.equals(y.index):
        raise UsageError("x and y must have the same index, or rows would get the wrong labels.")

    def columns(table: Any) -> Any:
        return (
            {name: table[name].to_numpy() for name in table.columns}
            if table.ndim == 2
            else table.to_numpy()
        )

    return numpy_input_fn(
        columns(x), None if y is None else columns(y), batch_size, num_epochs, shuffle
    )


def _arrays(data: Any) -> Any:
    if not isinstance(data, Mapping | np.ndarray):
        raise TypeError(
            f"x and y must be arrays or dictionaries of them; received a {type(data).__name__}."
        )
    return {key: np.asarray(data[key]) for key in data} if isinstance(data, Mapping) else data


def _rows(arrays: list[Any], rows: Any) -> Iterator[Any]:
    for array in arrays:
        yield array[rows].astype(object) if array.dtype.kind in "SU" else array[rows]
