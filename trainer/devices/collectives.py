"""Adds tensors up over the workers, with the collective ops of `MultiWorkerMirroredStrategy`.

The strategy's own `all_reduce` numbers its ops as they are traced, so every worker would have to
trace the same functions in the same order. Hooks make the chief's differ. Here an op's key comes
from what it carries.
"""

import collections
import enum
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

_GROUP_KEY = 2**20  # Far from those that a strategy hands out.
_CARRIERS = (tf.float32, tf.float64, tf.int32, tf.int64)
_SIZES = 33_554_393  # The largest prime that leaves a key six more bits.


class Channel(enum.IntEnum):
    """Workers that are out of step then wait, where they might have mixed their data up."""

    VOTES = 1
    SUMS = 2
    ROWS = 3
    MESSAGES = 4
    STATE = 5


def add_up(tensors: Sequence[tf.Tensor], workers: int, channel: Channel) -> list[tf.Tensor]:
    """Sends all the tensors of one dtype as one."""
    by_carrier = collections.defaultdict(list)
    for index, tensor in enumerate(tensors):
        by_carrier[_carrier_of(tensor.dtype)].append(index)
    totals = list(tensors)
    for carrier, indices in by_carrier.items():
        flat = [tf.reshape(tf.cast(tensors[index], carrier), [-1]) for index in indices]
        total = _reducer(carrier, workers, channel)(tf.concat(flat, 0))
        pieces = tf.split(total, tf.stack([tf.size(each) for each in flat]), num=len(flat))
        for index, piece in zip(indices, pieces, strict=True):
            like = tensors[index]
            totals[index] = tf.cast(tf.reshape(piece, tf.shape(like)), like.dtype)
    return totals


def _carrier_of(dtype: tf.DType) -> tf.DType:
    if dtype in _CARRIERS:
        return dtype
    return tf.float32 if dtype.is_floating else tf.int64


@functools.cache
def _reducer(dtype: tf.DType, workers: int, channel: Channel) -> Any:
    def reduce(values: tf.Tensor) -> tf.Tensor:
        key = tf.size(values) % _SIZES * 64 + channel * len(_CARRIERS) + _CARRIERS.index(dtype)
        return tf.raw_ops.CollectiveReduceV2(
            input=values,
            group_size=workers,
            group_key=_GROUP_KEY,
            instance_key=key,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
        )

    # Inlined in a loop, the op would pair up by iteration, and workers start loops at other steps.
    function = tf.function(reduce, autograph=False, experimental_attributes={"_noinline": True})
    return function.get_concrete_function(tf.TensorSpec([None], dtype))
