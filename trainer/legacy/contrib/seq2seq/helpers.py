"""Helpers, which give a `BasicDecoder` its next input and say when a sequence has finished."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UsageError
from tpu_trainer.legacy.contrib.seq2seq.decoder import transpose_batch_time


class Helper:
    """A subclass also has `batch_size`, `sample_ids_shape` and `sample_ids_dtype`."""

    def initialize(self, name: str | None = None) -> tuple[Any, Any]:
        """Returns `(finished, first_inputs)`."""
        raise NotImplementedError(f"{type(self).__name__} must define initialize.")

    def sample(self, time: Any, outputs: Any, state: Any, name: str | None = None) -> Any:
        """Returns the ids that this step emits."""
        raise NotImplementedError(f"{type(self).__name__} must define sample.")

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: str | None = None
    ) -> tuple[Any, Any, Any]:
        """Returns `(finished, next_inputs, next_state)`."""
        raise NotImplementedError(f"{type(self).__name__} must define next_inputs.")


class _ArgmaxHelper(Helper):
    sample_ids_shape = tf.TensorShape([])
    sample_ids_dtype = tf.int32
    _batch_size: Any

    @property
    def batch_size(self) -> Any:
        return self._batch_size

    def sample(self, time: Any, outputs: Any, state: Any, name: str | None = None) -> Any:
        return tf.argmax(outputs, -1, tf.int32)


class TrainingHelper(_ArgmaxHelper):
    """Teacher forcing: feeds `inputs`, whatever the decoder emits."""

    def __init__(
        self, inputs: Any, sequence_length: Any, time_major: bool = False, name: str | None = None
    ) -> None:
        self.inputs = tf.nest.map_structure(tf.convert_to_tensor, _unless_numbers(inputs))
        self._sequence_length = _of_rank(1, "sequence_length", sequence_length)
        self._batch_size = tf.size(self._sequence_length)
        steps = self.inputs
        if not time_major:
            steps = tf.nest.map_structure(transpose_batch_time, steps)
        self._input_tas = tf.nest.map_structure(_as_tensor_array, steps)
        self._zero_inputs = tf.nest.map_structure(_zero_step, steps)

    @property
    def sequence_length(self) -> tf.Tensor:
        return self._sequence_length

    def initialize(self, name: str | None = None) -> tuple[Any, Any]:
        return self._read(0)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any = None, name: str | None = None
    ) -> tuple[Any, Any, Any]:
        return *self._read(time + 1), state

    def _read(self, time: Any) -> tuple[tf.Tensor, Any]:
        finished = time >= self._sequence_length
        return finished, tf.cond(
            tf.reduce_all(finished),
            lambda: self._zero_inputs,
            lambda: tf.nest.map_structure(lambda array: array.read(time), self._input_tas),
        )


class ScheduledEmbeddingTrainingHelper(TrainingHelper):
    """Scheduled sampling: with some probability, feeds a sampled id in place of the true input.

    A step's sample id is -1 where the true input was fed.
    """

    def __init__(
        self,
        inputs: Any,
        sequence_length: Any,
        embedding: Any,
        sampling_probability: Any,
        time_major: bool = False,
        seed: int | None = None,
        scheduling_seed: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(inputs, sequence_length, time_major, name)
        self._embedding_fn = embedding_fn(embedding)
        self._sampling_probability = tf.cast(sampling_probability, tf.float32)
        self._seed = seed
        self._scheduling_seed = scheduling_seed

    def sample(self, time: Any, outputs: Any, state: Any, name: str | None = None) -> Any:
        uniform = tf.random.uniform([self.batch_size], seed=self._scheduling_seed)
        return tf.where(uniform < self._sampling_probability, _sample(outputs, self._seed), -1)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any = None, name: str | None = None
    ) -> tuple[Any, Any, Any]:
        finished, true_inputs = self._read(time + 1)
        rows = tf.where(sample_ids >= 0)
        sampled = self._embedding_fn(tf.gather_nd(sample_ids, rows))
        return finished, tf.tensor_scatter_nd_update(true_inputs, rows, sampled), state


class GreedyEmbeddingHelper(_ArgmaxHelper):
    """Feeds back the embedding of the likeliest id, until that is `end_token`."""

    def __init__(self, embedding: Any, start_tokens: Any, end_token: Any) -> None:
        self._embedding_fn = embedding_fn(embedding)
        self._start_tokens, self._end_token = checked_tokens(start_tokens, end_token)
        self._batch_size = tf.size(self._start_tokens)
        self._start_inputs = self._embedding_fn(self._start_tokens)

    def initialize(self, name: str | None = None) -> tuple[Any, Any]:
        return tf.zeros_like(self._start_tokens, tf.bool), self._start_inputs

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: str | None = None
    ) -> tuple[Any, Any, Any]:
        finished = tf.equal(sample_ids, self._end_token)
        # The end token need not have an embedding, if nothing follows it.
        inputs = tf.cond(
            tf.reduce_all(finished),
            lambda: self._start_inputs,
            lambda: self._embedding_fn(sample_ids),
        )
        return finished, inputs, state


class SampleEmbeddingHelper(GreedyEmbeddingHelper):
    """Feeds back the embedding of an id sampled from `outputs / softmax_temperature`."""

    def __init__(
        self,
        embedding: Any,
        start_tokens: Any,
        end_token: Any,
        softmax_temperature: Any = None,
        seed: int | None = None,
    ) -> None:
        super().__init__(embedding, start_tokens, end_token)
        self._softmax_temperature = 1.0 if softmax_temperature is None else softmax_temperature
        self._seed = seed

    def sample(self, time: Any, outputs: Any, state: Any, name: str | None = None) -> Any:
        return _sample(outputs / self._softmax_temperature, self._seed)


class CustomHelper(Helper):
    """A helper made of three functions, which stand for its three methods."""

    def __init__(
        self,
        initialize_fn: Callable[[], Any],
        sample_fn: Callable[..., Any],
        next_inputs_fn: Callable[..., Any],
        sample_ids_shape: Any = None,
        sample_ids_dtype: tf.DType | None = None,
    ) -> None:
        self._initialize_fn = initialize_fn
        self._sample_fn = sample_fn
        self._next_inputs_fn = next_inputs_fn
        self._batch_size = None
        self.sample_ids_shape = tf.TensorShape(sample_ids_shape or [])
        self.sample_ids_dtype = sample_ids_dtype or tf.int32

    @property
    def batch_size(self) -> Any:
        if self._batch_size is None:
            raise UsageError("This helper's batch_size is unknown until initialize is called.")
        return self._batch_size

    def initialize(self, name: str | None = None) -> tuple[Any, Any]:
        finished, inputs = self._initialize_fn()
        self._batch_size = tf.size(finished)
        return finished, inputs

    def sample(self, time: Any, outputs: Any, state: Any, name: str | None = None) -> Any:
        return self._sample_fn(time=time, outputs=outputs, state=state)

    def next_inputs(
        self, time: Any, outputs: Any, state: Any, sample_ids: Any, name: str | None = None
    ) -> Any:
        return self._next_inputs_fn(time=time, outputs=outputs, state=state, sample_ids=sample_ids)


class InferenceHelper(CustomHelper):
    """Feeds back `next_inputs_fn(sample_fn(outputs))`, until `end_fn` of a sample is true."""

    def __init__(
        self,
        sample_fn: Callable[[Any], Any],
        sample_shape: Any,
        sample_dtype: tf.DType,
        start_inputs: Any,
        end_fn: Callable[[Any], Any],
        next_inputs_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        rows = tf.shape(start_inputs)[0]

        def feed_back(time: Any, outputs: Any, state: Any, sample_ids: Any) -> Any:
            inputs = sample_ids if next_inputs_fn is None else next_inputs_fn(sample_ids)
            return end_fn(sample_ids), inputs, state

        super().__init__(
            lambda: (tf.fill([rows], False), start_inputs),
            lambda time, outputs, state: sample_fn(outputs),
            feed_back,
            sample_shape,
            sample_dtype,
        )
        self._batch_size = rows


def embedding_fn(embedding: Any) -> Any:
    """`embedding` is a table, or already the function that embeds ids."""
    return (
        embedding if callable(embedding) else functools.partial(v1.nn.embedding_lookup, embedding)
    )


def checked_tokens(start_tokens: Any, end_token: Any) -> tuple[tf.Tensor, tf.Tensor]:
    return _of_rank(1, "start_tokens", start_tokens), _of_rank(0, "end_token", end_token)


def _of_rank(rank: int, name: str, integers: Any) -> tf.Tensor:
    tensor = tf.cast(tf.convert_to_tensor(integers), tf.int32)
    if tensor.shape.rank != rank:
        wanted = "a vector" if rank else "a scalar"
        raise UsageError(f"{name} must be {wanted}; received the shape {tensor.shape}.")
    return tensor


def _unless_numbers(inputs: Any) -> Any:
    """Nested lists of numbers are one tensor, not a structure of scalars."""
    is_numbers = isinstance(tf.nest.flatten(inputs)[0], int | float)
    return tf.convert_to_tensor(inputs) if is_numbers else inputs


def _as_tensor_array(steps: tf.Tensor) -> tf.TensorArray:
    array = tf.TensorArray(steps.dtype, tf.shape(steps)[0], element_shape=steps.shape[1:])
    return array.unstack(steps)


def _zero_step(steps: tf.Tensor) -> tf.Tensor:
    zeros = tf.zeros(tf.shape(steps)[1:], steps.dtype)
    zeros.set_shape(steps.shape[1:])
    return zeros


def _sample(logits: tf.Tensor, seed: int | None) -> tf.Tensor:
    return tf.random.categorical(logits, 1, tf.int32, seed)[:, 0]
