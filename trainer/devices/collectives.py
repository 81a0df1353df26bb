"""All-reduce across workers, with the collective ops of `MultiWorkerMirroredStrategy`.

The strategy's own `all_reduce` assigns instance keys in tracing order, so every worker would have
to trace the same functions in the same order, and hooks make the chief's differ. Here the key is
computed from the tensor's size, its dtype and a `Channel`.
"""

import collections
import enum
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common import tf_internals

_CPU_GROUP, _GPU_GROUP = 2**20, 2**20 + 1  # Far from the keys that a strategy hands out.
_CARRIERS = (tf.float32, tf.float64, tf.int32, tf.int64)
_SIZES = 33_554_393  # The largest prime that leaves six bits of the key for the channel and dtype.


class Channel(enum.IntEnum):
    """Separates kinds of traffic, so that workers out of step block instead of mixing data."""

    VOTES = 1
    GRADIENTS = 2
    ROWS = 3
    MESSAGES = 4
    STATE = 5


def all_reduce(
    tensors: Sequence[tf.Tensor], device: str, members: int, channel: Channel
) -> list[tf.Tensor]:
    """Sums over `members` devices: every worker's CPU (gRPC), or all of their GPUs (NCCL)."""
    packs = Packs(tensors, device)
    totals: list[tf.Tensor] = []
    for carrier in packs.carriers:
        with tf.device(device):
            reduce = _reducer(carrier, device, members, channel, _is_gpu(device))
            totals = [reduce(packs.pack(carrier, after=totals))]
        packs.unpack(carrier, totals[0])
    return packs.tensors


class Packs:
    """One device's tensors as a vector for each carrier, a dtype that the transports support."""

    def __init__(self, tensors: Sequence[tf.Tensor], device: str) -> None:
        self.tensors, self._device = list(tensors), device
        self.carriers: dict[tf.DType, list[int]] = collections.defaultdict(list)
        for index, tensor in enumerate(tensors):
            self.carriers[_carrier_of(tensor.dtype.real_dtype, _is_gpu(device))].append(index)

    def pack(self, carrier: tf.DType, after: Sequence[tf.Tensor]) -> tf.Tensor:
        with tf.device(self._device):
            flat = [tf.reshape(tf.cast(each, carrier), [-1]) for each in self._reals(carrier)]
            vector = tf.concat(flat, 0)
            with tf.control_dependencies(after):  # NCCL hangs unless all start in one order.
                return tf.identity(vector)

    def unpack(self, carrier: tf.DType, vector: tf.Tensor) -> None:
        """Replaces that carrier's `tensors` with the pieces of `vector`."""
        with tf.device(self._device):
            reals = self._reals(carrier)
            pieces = tf.split(vector, tf.stack(list(map(tf.size, reals))), num=len(reals))
            for index, like, piece in zip(self.carriers[carrier], reals, pieces, strict=True):
                real = tf.cast(tf.reshape(piece, tf.shape(like)), like.dtype)
                is_complex = self.tensors[index].dtype.is_complex
                self.tensors[index] = tf.complex(real[0], real[1]) if is_complex else real

    def _reals(self, carrier: tf.DType) -> list[tf.Tensor]:
        return [
            tf.stack([tf.math.real(each), tf.math.imag(each)]) if each.dtype.is_complex else each
            for each in map(self.tensors.__getitem__, self.carriers[carrier])
        ]


def _is_gpu(device: str) -> bool:
    return bool(tf.DeviceSpec.from_string(device).device_type == "GPU")


def _carrier_of(dtype: tf.DType, on_gpu: bool) -> tf.DType:
    # A GPU keeps its int32 tensors in the host's memory.
    if dtype in _CARRIERS and not (on_gpu and dtype == tf.int32):
        return dtype
    return tf.float32 if dtype.is_floating else tf.int64


@functools.cache
def _reducer(dtype: tf.DType, device: str, members: int, channel: Channel, on_gpu: bool) -> Any:
    def reduce(values: tf.Tensor) -> tf.Tensor:
        key = tf.size(values) % _SIZES * 64 + channel * len(_CARRIERS) + _CARRIERS.index(dtype)
        return tf.raw_ops.CollectiveReduceV2(
            input=values,
            group_size=members,
            group_key=_GPU_GROUP + members if on_gpu else _CPU_GROUP,
            instance_key=key,
            ordering_token=[_token_of(device).handle] if on_gpu else [],
            merge_op="Add",
            final_op="Id",
            communication_hint="nccl" if on_gpu else "auto",
        )

    # Inlined in a loop, the op would be matched by iteration number, but workers start their loops
    # at different steps.
    function = tf.function(reduce, autograph=False, experimental_attributes={"_noinline": True})
    with tf.device(device):  # It is traced for this device alone.
        return function.get_concrete_function(tf.TensorSpec([None], dtype))


@functools.cache
def _token_of(gpu: str) -> tf.Variable:
    """Orders one GPU's collectives. Without it, `tf.function` would serialize different GPUs."""
    with tf_internals.eager(), tf.device(gpu):
        return tf.Variable(0.0, trainable=False)
