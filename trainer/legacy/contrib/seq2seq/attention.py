"""Attention mechanisms: each turns a query into alignments over a `[batch, time, depth]` memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UsageError


class AttentionMechanism:
    """Called with a query and its last state, it returns the alignments and its next state."""


class _MemoryAttention(AttentionMechanism):
    """Programs' own mechanisms subclass those below, and read these attributes."""

    def __init__(
        self,
        num_units: int,
        memory: Any,
        lengths: Any,
        probability_fn: Callable[[tf.Tensor, Any], tf.Tensor],
        score_mask_value: Any,
        dtype: Any,
        custom_key_value_fn: Callable[..., Any] | None,
        name: str,
    ) -> None:
        self.dtype = tf.as_dtype(dtype or tf.float32)
        self._num_units = num_units
        self._name = name
        self._unmasked_probability_fn = probability_fn
        self._score_mask_value = -math.inf if score_mask_value is None else score_mask_value
        self.query_layer: Any = None
        self.memory_layer = self._projection("memory_layer")
        self.values = tf.convert_to_tensor(memory)
        self._mask = None
        if lengths is not None:
            message = "Attention needs every memory_sequence_length to be positive."
            with tf.control_dependencies([v1.assert_positive(lengths, message=message)]):
                self._mask = tf.sequence_mask(lengths, tf.shape(self.values)[1])
            shape = self.values.shape
            self.values *= tf.cast(self._mask, self.values.dtype)[:, :, None]
            self.values.set_shape(shape)
        self.keys = self.memory_layer(self.values)
        if custom_key_value_fn is not None:
            self.keys, self.values = custom_key_value_fn(self.keys, self.values)
        self.batch_size, self.alignments_size = (
            self.keys.shape[axis] or tf.shape(self.keys)[axis] for axis in (0, 1)
        )
        self.state_size = self.alignments_size

    def initial_alignments(self, batch_size: Any, dtype: Any) -> tf.Tensor:
        return tf.zeros([batch_size, self.alignments_size], dtype)

    def initial_state(self, batch_size: Any, dtype: Any) -> tf.Tensor:
        return self.initial_alignments(batch_size, dtype)

    def _projection(self, name: str) -> Any:
        return v1.layers.Dense(self._num_units, use_bias=False, name=name, dtype=self.dtype)

    def _probability_fn(self, score: tf.Tensor, previous: Any) -> tf.Tensor:
        if self._mask is not None:
            shape = score.shape
            score = tf.where(self._mask, score, tf.cast(self._score_mask_value, score.dtype))
            score.set_shape(shape)
        return self._unmasked_probability_fn(score, previous)


class LuongAttention(_MemoryAttention):
    """Multiplicative attention (Luong et al., 2015). `scale` adds a learned factor."""

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        scale: bool = False,
        probability_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
        score_mask_value: Any = None,
        dtype: Any = None,
        custom_key_value_fn: Callable[..., Any] | None = None,
        name: str = "LuongAttention",
    ) -> None:
        super().__init__(
            num_units, memory, memory_sequence_length, _memoryless(probability_fn),
            score_mask_value, dtype, custom_key_value_fn, name,
        )  # fmt: skip
        self._scale = scale

    def __call__(self, query: tf.Tensor, state: Any) -> tuple[tf.Tensor, tf.Tensor]:
        with v1.variable_scope(None, "luong_attention", [query]):
            score = _multiplicative_score(query, self.keys, self._scale)
        alignments = self._probability_fn(score, state)
        return alignments, alignments


class BahdanauAttention(_MemoryAttention):
    """Additive attention (Bahdanau et al., 2015). `normalize` adds weight normalization."""

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        normalize: bool = False,
        probability_fn: Callable[[tf.Tensor], tf.Tensor] | None = None,
        score_mask_value: Any = None,
        dtype: Any = None,
        custom_key_value_fn: Callable[..., Any] | None = None,
        name: str = "BahdanauAttention",
    ) -> None:
        super().__init__(
            num_units, memory, memory_sequence_length, _memoryless(probability_fn),
            score_mask_value, dtype, custom_key_value_fn, name,
        )  # fmt: skip
        self.query_layer = self._projection("query_layer")
        self._normalize = normalize

    def __call__(self, query: tf.Tensor, state: Any) -> tuple[tf.Tensor, tf.Tensor]:
        with v1.variable_scope(None, "bahdanau_attention", [query]):
            score = _additive_score(self.query_layer(query), self.keys, self._normalize)
        alignments = self._probability_fn(score, state)
        return alignments, alignments


class _MonotonicAttention(_MemoryAttention):
    """Attention that only moves forward through the memory (Raffel et al., 2017)."""

    _score_bias_init: float

    def initial_alignments(self, batch_size: Any, dtype: Any) -> tf.Tensor:
        return tf.one_hot(tf.zeros([batch_size], tf.int32), self.alignments_size, dtype=dtype)

    def _align(self, score: tf.Tensor, state: Any) -> tuple[tf.Tensor, tf.Tensor]:
        initializer = v1.constant_initializer(self._score_bias_init)
        bias = v1.get_variable("attention_score_bias", [], score.dtype, initializer)
        alignments = self._probability_fn(score + bias, state)
        return alignments, alignments


class LuongMonotonicAttention(_MonotonicAttention):
    """Monotonic attention with `LuongAttention`'s score."""

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        scale: bool = False,
        score_mask_value: Any = None,
        sigmoid_noise: float = 0.0,
        sigmoid_noise_seed: int | None = None,
        score_bias_init: float = 0.0,
        mode: str = "parallel",
        dtype: Any = None,
        name: str = "LuongMonotonicAttention",
    ) -> None:
        align = functools.partial(_monotonic_alignments, sigmoid_noise, sigmoid_noise_seed, mode)
        super().__init__(
            num_units, memory, memory_sequence_length, align, score_mask_value, dtype, None, name
        )
        self._scale = scale
        self._score_bias_init = score_bias_init

    def __call__(self, query: tf.Tensor, state: Any) -> tuple[tf.Tensor, tf.Tensor]:
        with v1.variable_scope(None, "luong_monotonic_attention", [query]):
            return self._align(_multiplicative_score(query, self.keys, self._scale), state)


class BahdanauMonotonicAttention(_MonotonicAttention):
    """Monotonic attention with `BahdanauAttention`'s score."""

    def __init__(
        self,
        num_units: int,
        memory: Any,
        memory_sequence_length: Any = None,
        normalize: bool = False,
        score_mask_value: Any = None,
        sigmoid_noise: float = 0.0,
        sigmoid_noise_seed: int | None = None,
        score_bias_init: float = 0.0,
        mode: str = "parallel",
        dtype: Any = None,
        name: str = "BahdanauMonotonicAttention",
    ) -> None:
        align = functools.partial(_monotonic_alignments, sigmoid_noise, sigmoid_noise_seed, mode)
        super().__init__(
            num_units, memory, memory_sequence_length, align, score_mask_value, dtype, None, name
        )
        self.query_layer = self._projection("query_layer")
        self._normalize = normalize
        self._score_bias_init = score_bias_init

    def __call__(self, query: tf.Tensor, state: Any) -> tuple[tf.Tensor, tf.Tensor]:
        with v1.variable_scope(None, "bahdanau_monotonic_attention", [query]):
            score = _additive_score(self.query_layer(query), self.keys, self._normalize)
            return self._align(score, state)


def hardmax(logits: Any, name: str | None = None) -> tf.Tensor:
    """One at the first largest logit, and zero elsewhere."""
    logits = tf.convert_to_tensor(logits)
    depth = logits.shape[-1] or tf.shape(logits)[-1]
    return tf.one_hot(tf.argmax(logits, -1), depth, dtype=logits.dtype, name=name)


def safe_cumprod(x: Any, *args: Any, **kwargs: Any) -> tf.Tensor:
    """`cumprod` of probabilities, in log space, where its gradient is finite."""
    x = tf.convert_to_tensor(x)
    smallest = tf.experimental.numpy.finfo(x.dtype).tiny
    return tf.exp(tf.cumsum(tf.math.log(tf.clip_by_value(x, smallest, 1)), *args, **kwargs))


def monotonic_attention(p_choose_i: Any, previous_attention: Any, mode: str) -> tf.Tensor:
    """The probability of stopping at each position, scanning on from `previous_attention`.

    Args:
        p_choose_i: The probability of stopping at each position, once it is reached.
        previous_attention: The last step's result.
        mode: "recursive" is exact, "parallel" faster, and "hard" for probabilities of 0 and 1.
    """
    stop, previous = tf.convert_to_tensor(p_choose_i), tf.convert_to_tensor(previous_attention)
    if mode == "recursive":
        passes = tf.concat([tf.ones_like(stop[:, :1]), 1 - stop[:, :-1]], axis=1)
        reached = tf.scan(
            lambda before, here: tf.reshape(before * here[0] + here[1], tf.shape(before)),
            (tf.transpose(passes), tf.transpose(previous)),
            tf.zeros_like(stop[:, 0]),
        )
        return stop * tf.transpose(reached)
    if mode == "parallel":
        passed = safe_cumprod(1 - stop, axis=1, exclusive=True)
        return stop * passed * tf.cumsum(previous / tf.clip_by_value(passed, 1e-10, 1), axis=1)
    if mode == "hard":
        stop *= tf.cumsum(previous, axis=1)
        return stop * tf.math.cumprod(1 - stop, axis=1, exclusive=True)
    raise UsageError(f"mode must be 'recursive', 'parallel' or 'hard'; received {mode!r}.")


def _monotonic_alignments(
    noise: float, seed: int | None, mode: str, score: tf.Tensor, previous: tf.Tensor
) -> tf.Tensor:
    if noise > 0:
        score += tf.random.normal(tf.shape(score), stddev=noise, dtype=score.dtype, seed=seed)
    stop = tf.cast(score > 0, score.dtype) if mode == "hard" else tf.sigmoid(score)
    return monotonic_attention(stop, previous, mode)


def _memoryless(probability_fn: Any) -> Callable[[tf.Tensor, Any], tf.Tensor]:
    return lambda score, previous: (probability_fn or tf.nn.softmax)(score)


def _multiplicative_score(query: tf.Tensor, keys: tf.Tensor, scale: bool) -> tf.Tensor:
    if query.shape[-1] != keys.shape[-1]:
        raise UsageError(
            f"Luong attention needs queries of num_units, {keys.shape[-1]}; received the shape "
            f"{query.shape}. Set num_units to the cell's output size."
        )
    score = tf.linalg.matvec(keys, query)
    if scale:
        score *= v1.get_variable("attention_g", [], query.dtype, v1.ones_initializer())
    return score


def _additive_score(query: tf.Tensor, keys: tf.Tensor, normalize: bool) -> tf.Tensor:
    units, dtype = keys.shape[-1], query.dtype
    direction = v1.get_variable("attention_v", [units], dtype)
    features = keys + query[:, None]
    if normalize:
        norm = v1.get_variable("attention_g", [], dtype, v1.constant_initializer(units**-0.5))
        features += v1.get_variable("attention_b", [units], dtype, v1.zeros_initializer())
        direction = norm * direction * tf.math.rsqrt(tf.reduce_sum(tf.square(direction)))
    return tf.reduce_sum(direction * tf.tanh(features), axis=2)
