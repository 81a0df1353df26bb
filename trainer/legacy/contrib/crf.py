"""`tf.contrib.crf`: a linear-chain conditional random field.

Scores are `[batch, time, tags]`, and `transition_params[i, j]` scores tag `i` followed by tag `j`.
Positions past a sequence's length count for nothing.
"""

from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1


def crf_log_likelihood(
    inputs: Any, tag_indices: Any, sequence_lengths: Any, transition_params: Any = None
) -> tuple[tf.Tensor, Any]:
    """Returns each sequence's log-likelihood, and `transition_params`.

    Without `transition_params`, it makes them: a variable named "transitions".
    """
    inputs = tf.convert_to_tensor(inputs)
    if transition_params is None:
        transition_params = v1.get_variable("transitions", [inputs.shape[2]] * 2)
    score = crf_sequence_score(inputs, tag_indices, sequence_lengths, transition_params)
    return score - crf_log_norm(inputs, sequence_lengths, transition_params), transition_params


def crf_sequence_score(
    inputs: Any, tag_indices: Any, sequence_lengths: Any, transition_params: Any
) -> tf.Tensor:
    """The unnormalized score of each sequence of tags."""
    unary = crf_unary_score(tag_indices, sequence_lengths, inputs)
    return unary + crf_binary_score(tag_indices, sequence_lengths, transition_params)


def crf_multitag_sequence_score(
    inputs: Any, tag_bitmap: Any, sequence_lengths: Any, transition_params: Any
) -> tf.Tensor:
    """The log-sum-exp of the scores of all the sequences that `tag_bitmap` allows."""
    inputs = tf.convert_to_tensor(inputs)
    allowed = tf.where(tf.cast(tag_bitmap, tf.bool), inputs, tf.constant(-np.inf, inputs.dtype))
    return crf_log_norm(allowed, sequence_lengths, transition_params)


def crf_unary_score(tag_indices: Any, sequence_lengths: Any, inputs: Any) -> tf.Tensor:
    """The sum of each position's score for its tag."""
    tags, mask = _tags_and_mask(tag_indices, sequence_lengths)
    return _masked_sum(tf.gather(inputs, tags, batch_dims=2), mask)


def crf_binary_score(tag_indices: Any, sequence_lengths: Any, transition_params: Any) -> tf.Tensor:
    """The sum of the scores of each sequence's transitions."""
    tags, mask = _tags_and_mask(tag_indices, sequence_lengths)
    pairs = tf.stack([tags[:, :-1], tags[:, 1:]], axis=-1)
    return _masked_sum(tf.gather_nd(tf.convert_to_tensor(transition_params), pairs), mask[:, 1:])


def crf_log_norm(inputs: Any, sequence_lengths: Any, transition_params: Any) -> tf.Tensor:
    """The log of the partition function, by the forward algorithm. An empty sequence's is 0."""
    inputs, transitions = tf.convert_to_tensor(inputs), tf.convert_to_tensor(transition_params)

    def forward(alphas: tf.Tensor, position: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        scores, is_entered = position
        reached = scores + tf.reduce_logsumexp(alphas[:, :, None] + transitions, axis=1)
        return _like(alphas, tf.where(is_entered, reached, alphas))

    alphas = tf.scan(forward, _by_position(inputs, sequence_lengths), inputs[:, 0])[-1]
    log_norm = tf.reduce_logsumexp(alphas, axis=1)
    return tf.where(tf.convert_to_tensor(sequence_lengths) > 0, log_norm, tf.zeros_like(log_norm))


def crf_decode(
    potentials: Any, transition_params: Any, sequence_length: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """Viterbi decoding. Returns the best tags, padded with 0, and each sequence's score."""
    inputs, transitions = tf.convert_to_tensor(potentials), tf.convert_to_tensor(transition_params)
    first = inputs[:, 0]
    same_tag = tf.zeros_like(first, tf.int32) + tf.range(tf.shape(first)[1])

    def forward(state: Any, position: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        (best, _), (scores, is_entered) = state, position
        candidates = best[:, :, None] + transitions
        reached = tf.where(is_entered, scores + tf.reduce_max(candidates, axis=1), best)
        previous = tf.where(is_entered, tf.argmax(candidates, 1, tf.int32), same_tag)
        return _like(first, reached), _like(same_tag, previous)

    def backward(tags: tf.Tensor, previous: tf.Tensor) -> tf.Tensor:
        return _like(tags, tf.gather(previous, tags, batch_dims=1))

    best, backpointers = tf.scan(forward, _by_position(inputs, sequence_length), (first, same_tag))
    last = tf.argmax(best[-1], 1, tf.int32)
    earlier = tf.scan(backward, backpointers, last, reverse=True)[1:]
    tags = tf.transpose(tf.concat([earlier, last[None]], axis=0))
    tags *= tf.sequence_mask(tf.maximum(sequence_length, 1), tf.shape(tags)[1], tf.int32)
    tags.set_shape(inputs.shape[:2])
    return tags, tf.reduce_max(best[-1], axis=1)


def viterbi_decode(score: Any, transition_params: Any) -> tuple[list[int], Any]:
    """`crf_decode` in NumPy, for the `[time, tags]` scores of one sequence."""
    best, backpointers = np.asarray(score[0]), []
    for scores in score[1:]:
        candidates = best[:, None] + transition_params
        backpointers.append(candidates.argmax(axis=0))
        best = scores + candidates.max(axis=0)
    tags = [int(best.argmax())]
    for previous in reversed(backpointers):
        tags.append(int(previous[tags[-1]]))
    return tags[::-1], best.max()


def _by_position(inputs: tf.Tensor, lengths: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Time-major scores, and whether a transition leads to each position.

    Position 0 is kept, with none, so that a scan is never empty.
    """
    time = tf.range(tf.shape(inputs)[1])[:, None, None]
    is_entered = (time > 0) & (time < tf.reshape(tf.cast(lengths, tf.int32), [1, -1, 1]))
    return tf.transpose(inputs, [1, 0, 2]), is_entered


def _tags_and_mask(tag_indices: Any, lengths: Any) -> tuple[tf.Tensor, tf.Tensor]:
    tags = tf.cast(tag_indices, tf.int32)
    mask = tf.sequence_mask(lengths, tf.shape(tags)[1])
    return tf.where(mask, tags, 0), mask


def _masked_sum(scores: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.where(mask, scores, tf.zeros_like(scores)), axis=1)


def _like(loop_variable: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Broadcasting forgets static sizes, which a loop variable must keep."""
    value.set_shape(loop_variable.shape)
    return value
