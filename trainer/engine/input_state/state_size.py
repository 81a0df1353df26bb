"""The size in bytes of an iterator's state: estimated from its shuffle buffers, or measured."""

import itertools

import numpy as np
import tensorflow as tf

from tpu_trainer.engine.input_state.probe import SHUFFLES, CannotProbeError, Probe
from tpu_trainer.engine.ir.program import Node, Program

_BYTES_PER_KEY = 128  # The state stores a key for each tensor of each element.
_FEW_ELEMENTS = 256  # A sample of these would cost as much as measuring them all.
_MOST_SAMPLED, _MOST_SAMPLED_BYTES = 1024, 2**22


def estimate(program: Program, probe: Probe, small_bytes: int) -> int:
    """The size with every shuffle buffer full. Data is sampled only if it may be large."""
    shuffles = [node for node in program.nodes if node.op.startswith(SHUFFLES)]
    return sum(_buffer_bytes(program, probe, node, small_bytes) for node in shuffles)


def measure(state: tf.Tensor) -> int:
    """The compressed size of `state`. `serialize_tensor` would abort the process above 2 GB."""
    count = len(state)
    parts = tf.raw_ops.SerializeSparse(
        sparse_indices=np.arange(count, dtype=np.int64)[:, None],
        sparse_values=state,
        sparse_shape=np.array([count], np.int64),
    )
    return int(tf.strings.length(parts)[1])


def _buffer_bytes(program: Program, probe: Probe, shuffle: Node, small_bytes: int) -> int:
    shapes, types = shuffle.attrs["output_shapes"].list.shape, shuffle.attrs["output_types"].list
    specs = tuple(map(tf.TensorSpec, map(tf.TensorShape, shapes), map(tf.as_dtype, types.type)))
    sizes = [
        spec.shape.num_elements() * spec.dtype.size
        for spec in specs
        if spec.shape.is_fully_defined() and spec.dtype not in (tf.string, tf.variant)
    ]
    count, each = 0, sum(sizes) + _BYTES_PER_KEY * len(specs)
    try:
        count = int(probe.value(shuffle.inputs[1]))  # Negative for the whole dataset.
        is_known = len(sizes) == len(specs) or count <= _FEW_ELEMENTS
        if is_known and 0 <= count * each <= small_bytes:
            return count * each
        with probe.dataset(program.nodes, shuffle.inputs[0], specs, is_a_sample=True) as dataset:
            return _extrapolate(dataset, count)
    except CannotProbeError:
        return max(count, 0) * each


def _extrapolate(dataset: tf.data.Dataset, buffer_size: int) -> int:
    count = min((n for n in (buffer_size, int(dataset.cardinality())) if n >= 0), default=None)
    seen = total = 0
    for element in itertools.islice(dataset, count):
        seen, total = seen + 1, total + sum(map(_bytes_in, element))
        if seen == _MOST_SAMPLED or total > _MOST_SAMPLED_BYTES:
            return total * (count or seen) // seen
    return total


def _bytes_in(tensor: tf.Tensor) -> int:
    if tensor.dtype == tf.variant:
        return _BYTES_PER_KEY
    value = tensor.numpy()
    if tensor.dtype == tf.string:
        return _BYTES_PER_KEY + sum(map(len, np.asarray(value, object).flat))
    return _BYTES_PER_KEY + int(value.nbytes)
