"""The decoding loop, and the decoder that follows one hypothesis."""

import contextlib
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow.compat.v1 as v1


class Decoder:
    """What `dynamic_decode` runs. A subclass also has `batch_size`, `output_size` and
    `output_dtype`, the last two in the structure of a step's outputs.
    """

    # Whether `step` may take back a `finished`, as when beams change places.
    tracks_own_finished = False

    def initialize(self, name: str | None = None) -> tuple[Any, Any, Any]:
        """Returns `(finished, first_inputs, initial_state)`."""
        raise NotImplementedError(f"{type(self).__name__} must define initialize.")

    def step(
        self, time: Any, inputs: Any, state: Any, name: str | None = None
    ) -> tuple[Any, Any, Any, Any]:
        """Returns `(outputs, next_state, next_inputs, finished)`."""
        raise NotImplementedError(f"{type(self).__name__} must define step.")

    def finalize(self, outputs: Any, final_state: Any, sequence_lengths: Any) -> tuple[Any, Any]:
        """May replace the time-major outputs, and the final state."""
        return outputs, final_state


class BasicDecoderOutput(NamedTuple):
    rnn_output: Any
    sample_id: Any


class BasicDecoder(Decoder):
    """Runs `cell`, then `output_layer`, and has `helper` choose the next input."""

    def __init__(self, cell: Any, helper: Any, initial_state: Any, output_layer: Any = None):
        self._cell = cell
        self._helper = helper
        self._initial_state = initial_state
        self._output_layer = output_layer

    @property
    def batch_size(self) -> Any:
        return self._helper.batch_size

    @property
    def output_size(self) -> BasicDecoderOutput:
        return BasicDecoderOutput(self._rnn_output_size(), self._helper.sample_ids_shape)

    @property
    def output_dtype(self) -> BasicDecoderOutput:
        dtype = tf.nest.flatten(self._initial_state)[0].dtype
        dtypes = tf.nest.map_structure(lambda _: dtype, self._rnn_output_size())
        return BasicDecoderOutput(dtypes, self._helper.sample_ids_dtype)

    def initialize(self, name: str | None = None) -> tuple[Any, Any, Any]:
        finished, inputs = self._helper.initialize()
        return finished, inputs, self._initial_state

    def step(
        self, time: Any, inputs: Any, state: Any, name: str | None = None
    ) -> tuple[Any, Any, Any, Any]:
        with v1.name_scope(name, "BasicDecoderStep"):
            outputs, state = self._cell(inputs, state)
            if self._output_layer is not None:
                outputs = self._output_layer(outputs)
            ids = self._helper.sample(time=time, outputs=outputs, state=state)
            finished, inputs, state = self._helper.next_inputs(
                time=time, outputs=outputs, state=state, sample_ids=ids
            )
        return BasicDecoderOutput(outputs, ids), state, inputs, finished

    def _rnn_output_size(self) -> Any:
        if self._output_layer is None:
            return self._cell.output_size
        batched = tf.nest.map_structure(
            lambda size: tf.TensorShape([None]).concatenate(size), self._cell.output_size
        )
        projected = self._output_layer.compute_output_shape(batched)
        return tf.nest.map_structure(lambda shape: shape[1:], projected)


def dynamic_decode(
    decoder: Any,
    output_time_major: bool = False,
    impute_finished: bool = False,
    maximum_iterations: Any = None,
    parallel_iterations: int = 32,
    swap_memory: bool = False,
    scope: Any = None,
) -> tuple[Any, Any, tf.Tensor]:
    """Steps `decoder` until every sequence has finished, or for `maximum_iterations`.

    With `impute_finished`, a finished sequence keeps its state and its outputs are zero.

    Returns:
        The outputs, the final state and the sequences' lengths.
    """
    if not isinstance(decoder, Decoder):
        raise TypeError(f"decoder must be a tf.contrib.seq2seq.Decoder; received {decoder!r}.")

    def step(time: Any, arrays: Any, state: Any, inputs: Any, finished: Any, lengths: Any) -> Any:
        outputs, next_state, next_inputs, next_finished = decoder.step(time, inputs, state)
        if not decoder.tracks_own_finished:
            next_finished |= finished
        if impute_finished:
            outputs = tf.nest.map_structure(
                lambda new: v1.where(finished, tf.zeros_like(new), new), outputs
            )
            next_state = tf.nest.map_structure(
                lambda old, new: v1.where(finished, old, new) if has_rows(new) else new,
                state,
                next_state,
            )
        arrays = tf.nest.map_structure(lambda array, new: array.write(time, new), arrays, outputs)
        after = next_state, next_inputs, next_finished, tf.where(finished, lengths, time + 1)
        tf.nest.map_structure(_keep_shape, (state, inputs, finished, lengths), after)
        return time + 1, arrays, *after

    with v1.variable_scope(scope, "decoder"):
        finished, inputs, state = decoder.initialize()
        finished = tf.convert_to_tensor(finished)
        lengths = tf.zeros_like(finished, tf.int32)
        _, arrays, state, _, _, lengths = v1.while_loop(
            lambda time, arrays, state, inputs, finished, lengths: ~tf.reduce_all(finished),
            step,
            (tf.constant(0), _output_arrays(decoder), state, inputs, finished, lengths),
            parallel_iterations=parallel_iterations,
            swap_memory=swap_memory,
            maximum_iterations=maximum_iterations,
        )
        outputs = tf.nest.map_structure(lambda array: array.stack(), arrays)
        with contextlib.suppress(NotImplementedError):
            outputs, state = decoder.finalize(outputs, state, lengths)
        if not output_time_major:
            outputs = tf.nest.map_structure(transpose_batch_time, outputs)
    return outputs, state, lengths


def transpose_batch_time(x: Any) -> tf.Tensor:
    """Swaps the first two axes, if there are two."""
    x = tf.convert_to_tensor(x)
    if x.shape.rank is None:
        return tf.transpose(x, tf.concat([[1, 0], tf.range(2, tf.rank(x))], axis=0))
    return x if x.shape.rank < 2 else tf.transpose(x, [1, 0, *range(2, x.shape.rank)])


def has_rows(state: Any) -> bool:
    """Whether part of a state has a row for each sequence. Counters and histories do not."""
    return not isinstance(state, tf.TensorArray) and state.shape.rank != 0


def _keep_shape(before: Any, after: Any) -> None:
    """A loop variable may not forget a static size."""
    if isinstance(before, tf.Tensor) and isinstance(after, tf.Tensor):
        after.set_shape(before.shape)


def _output_arrays(decoder: Any) -> Any:
    rows = tf.get_static_value(tf.convert_to_tensor(decoder.batch_size))

    def array(size: Any, dtype: tf.DType) -> tf.TensorArray:
        shape = tf.TensorShape(None if tf.is_tensor(size) else size)
        element_shape = tf.TensorShape([rows]).concatenate(shape)
        return tf.TensorArray(dtype, 0, dynamic_size=True, element_shape=element_shape)

    return tf.nest.map_structure(array, decoder.output_size, decoder.output_dtype)
