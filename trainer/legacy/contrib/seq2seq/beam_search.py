"""Beam search. The cell sees `[batch * beam, ...]`; the loop's state is `[batch, beam, ...]`."""

import math
from typing import Any, NamedTuple

import tensorflow as tf

from tpu_trainer.common.errors import UsageError
from tpu_trainer.legacy.contrib.seq2seq.attention_wrapper import AttentionWrapperState
from tpu_trainer.legacy.contrib.seq2seq.decoder import Decoder, has_rows
from tpu_trainer.legacy.contrib.seq2seq.helpers import checked_tokens, embedding_fn


class BeamSearchDecoderState(NamedTuple):
    cell_state: Any
    log_probs: Any
    finished: Any
    lengths: Any
    accumulated_attention_probs: Any


class BeamSearchDecoderOutput(NamedTuple):
    scores: Any
    predicted_ids: Any
    parent_ids: Any


class FinalBeamSearchDecoderOutput(NamedTuple):
    predicted_ids: Any  # [batch, time, beam], the best beam first.
    beam_search_decoder_output: BeamSearchDecoderOutput


class BeamSearchDecoder(Decoder):
    """Keeps the `beam_width` best hypotheses, scored as in Wu et al. (2016).

    Args:
        cell: The decoder's cell.
        embedding: A table, or a function of ids.
        start_tokens: One for each sequence of the batch.
        end_token: The id that finishes a hypothesis.
        initial_state: The cell's, repeated for each beam by `tile_batch`.
        beam_width: The number of hypotheses.
        output_layer: Turns the cell's output into logits.
        length_penalty_weight: Above 0, it favours longer hypotheses.
        coverage_penalty_weight: Above 0, it favours those that attended to all of the memory.
        reorder_tensor_arrays: Whether histories in the final state are stacked, each row following
            the path of its beam.
    """

    tracks_own_finished = True

    def __init__(
        self,
        cell: Any,
        embedding: Any,
        start_tokens: Any,
        end_token: Any,
        initial_state: Any,
        beam_width: int,
        output_layer: Any = None,
        length_penalty_weight: Any = 0.0,
        coverage_penalty_weight: Any = 0.0,
        reorder_tensor_arrays: bool = True,
    ) -> None:
        self._cell = cell
        self._embedding_fn = embedding_fn(embedding)
        self._start_tokens, self._end_token = checked_tokens(start_tokens, end_token)
        self._batch_size = tf.size(self._start_tokens)
        self._beam_width = beam_width
        self._output_layer = output_layer
        self._length_penalty_weight = length_penalty_weight
        self._coverage_penalty_weight = coverage_penalty_weight
        self._has_coverage = tf.is_tensor(coverage_penalty_weight) or coverage_penalty_weight != 0
        self._reorder_tensor_arrays = reorder_tensor_arrays
        self._initial_cell_state = tf.nest.map_structure(self._split_beams, initial_state)
        self._dtype = tf.nest.flatten(initial_state)[0].dtype

    @property
    def batch_size(self) -> tf.Tensor:
        return self._batch_size

    @property
    def output_size(self) -> BeamSearchDecoderOutput:
        return BeamSearchDecoderOutput(*[tf.TensorShape([self._beam_width])] * 3)

    @property
    def output_dtype(self) -> BeamSearchDecoderOutput:
        return BeamSearchDecoderOutput(self._dtype, tf.int32, tf.int32)

    def initialize(self, name: str | None = None) -> tuple[Any, Any, Any]:
        tokens = tf.tile(self._start_tokens[:, None], [1, self._beam_width])
        # All beams start alike, so only the first may have successors.
        finished = tf.zeros_like(tokens) + tf.range(self._beam_width) > 0
        coverage = ()
        if self._has_coverage:
            coverage = tf.zeros_like(_alignments_in(self._initial_cell_state))
        state = BeamSearchDecoderState(
            cell_state=self._initial_cell_state,
            log_probs=tf.where(finished, tf.constant(-math.inf, self._dtype), 0),
            finished=finished,
            lengths=tf.zeros_like(tokens, tf.int64),
            accumulated_attention_probs=coverage,
        )
        return finished, self._embedding_fn(tokens), state

    def step(
        self, time: Any, inputs: Any, state: Any, name: str | None = None
    ) -> tuple[Any, Any, Any, Any]:
        merged = tf.nest.map_structure(_merge_beams, (inputs, state.cell_state))
        outputs, cell_state = tf.nest.map_structure(self._split_beams, self._cell(*merged))
        logits = outputs if self._output_layer is None else self._output_layer(outputs)
        vocabulary = tf.shape(logits)[-1]
        is_end = tf.equal(tf.range(vocabulary), self._end_token)
        finished = state.finished[:, :, None]

        # A finished hypothesis has one successor, itself, at no cost.
        only_end = tf.where(is_end, tf.zeros([], logits.dtype), logits.dtype.min)
        step_log_probs = tf.where(finished, only_end, tf.nn.log_softmax(logits))
        log_probs = state.log_probs[:, :, None] + step_log_probs
        lengths = state.lengths[:, :, None] + tf.cast(~finished & ~is_end, tf.int64)
        scores = (
            log_probs / ((5 + tf.cast(lengths, logits.dtype)) / 6) ** self._length_penalty_weight
        )
        coverage = state.accumulated_attention_probs
        if self._has_coverage:
            coverage += _alignments_in(cell_state) * tf.cast(~finished, logits.dtype)
            scores += tf.where(finished, self._coverage_penalty(coverage), 0)

        scores, best = tf.math.top_k(tf.reshape(scores, [self._batch_size, -1]), self._beam_width)
        parents, ids = best // vocabulary, best % vocabulary

        def inherit(values: Any) -> Any:
            return tf.gather(values, parents, batch_dims=1) if has_rows(values) else values

        had_finished = inherit(state.finished)
        next_state = BeamSearchDecoderState(
            cell_state=tf.nest.map_structure(inherit, cell_state),
            log_probs=tf.gather(tf.reshape(log_probs, [self._batch_size, -1]), best, batch_dims=1),
            finished=had_finished | tf.equal(ids, self._end_token),
            lengths=inherit(state.lengths) + tf.cast(~had_finished, tf.int64),
            accumulated_attention_probs=tf.nest.map_structure(inherit, coverage),
        )
        next_inputs = tf.cond(
            tf.reduce_all(next_state.finished), lambda: inputs, lambda: self._embedding_fn(ids)
        )
        outputs = BeamSearchDecoderOutput(scores, ids, parents)
        return outputs, next_state, next_inputs, next_state.finished

    def finalize(self, outputs: Any, final_state: Any, sequence_lengths: Any) -> tuple[Any, Any]:
        lengths = tf.cast(final_state.lengths, tf.int32)
        longest = tf.reduce_max(lengths, axis=1)
        ids = gather_tree(outputs.predicted_ids, outputs.parent_ids, longest, self._end_token)

        def reorder(history: Any) -> Any:
            if not isinstance(history, tf.TensorArray):
                return history
            return _follow_beams(history.stack(), outputs.parent_ids, lengths)

        if self._reorder_tensor_arrays:
            cell_state = tf.nest.map_structure(reorder, final_state.cell_state)
            final_state = final_state._replace(cell_state=cell_state)
        return FinalBeamSearchDecoderOutput(ids, outputs), final_state

    def _coverage_penalty(self, coverage: tf.Tensor) -> tf.Tensor:
        # Padding gets no attention at all, and costs nothing.
        capped = tf.where(coverage > 0, tf.minimum(coverage, 1), 1)
        total = tf.reduce_sum(tf.math.log(capped), axis=2, keepdims=True)
        return total * self._coverage_penalty_weight

    def _split_beams(self, values: Any) -> Any:
        if not has_rows(values):
            return values
        leading = [self._batch_size, self._beam_width]
        split = tf.reshape(values, tf.concat([leading, tf.shape(values)[1:]], axis=0))
        split.set_shape([self._start_tokens.shape[0], self._beam_width, *values.shape[1:]])
        return split


def tile_batch(t: Any, multiplier: Any, name: str | None = None) -> Any:
    """Repeats each row of each tensor `multiplier` times, in place: a, a, b, b."""

    def repeat(rows: Any) -> tf.Tensor:
        rows = tf.convert_to_tensor(rows)
        if not rows.shape.rank:
            raise UsageError(f"tile_batch needs a known rank of 1 or more; received {rows.shape}.")
        copies = tf.tile(rows[:, None], [1, multiplier, *[1] * (rows.shape.rank - 1)])
        return _merge_beams(copies)

    return tf.nest.map_structure(repeat, t)


def gather_tree(
    step_ids: Any,
    parent_ids: Any,
    max_sequence_lengths: Any,
    end_token: Any,
    name: str | None = None,
) -> tf.Tensor:
    """Follows `[time, batch, beam]` parents back, to give each final beam's own ids.

    Whatever follows a beam's first `end_token` is `end_token` too.
    """
    step_ids, parent_ids = tf.convert_to_tensor(step_ids), tf.convert_to_tensor(parent_ids)
    ids = tf.gather(step_ids, _ancestors(parent_ids, max_sequence_lengths), batch_dims=2)
    ends_before = tf.cumsum(tf.cast(tf.equal(ids, end_token), tf.int32), exclusive=True)
    is_over = (ends_before > 0) | (_times(ids) >= tf.reshape(max_sequence_lengths, [1, -1, 1]))
    ids = tf.where(is_over, end_token, ids, name=name)
    ids.set_shape(step_ids.shape)
    return ids


def _ancestors(parent_ids: tf.Tensor, longest: Any) -> tf.Tensor:
    """Which beam each final beam was at each step."""
    own = _beam_indices(parent_ids)
    parents = tf.where(_times(own) < tf.reshape(longest, [1, -1, 1]), parent_ids, own)

    def step_back(beams: tf.Tensor, parents: tf.Tensor) -> tf.Tensor:
        earlier = tf.gather(parents, beams, batch_dims=1)
        earlier.set_shape(beams.shape)
        return earlier

    return tf.concat([tf.scan(step_back, parents, own[0], reverse=True)[1:], own[:1]], axis=0)


def _follow_beams(history: tf.Tensor, parent_ids: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Reorders the rows of a `[time, batch * beam, ...]` history, up to each beam's length."""
    ancestors = _ancestors(parent_ids, tf.reduce_max(lengths, axis=1))
    beams = tf.where(_times(ancestors) < lengths, ancestors, _beam_indices(parent_ids))
    by_beam = tf.reshape(history, tf.concat([tf.shape(parent_ids), [-1]], axis=0))
    return tf.reshape(tf.gather(by_beam, beams, batch_dims=2), tf.shape(history))


def _times(steps: tf.Tensor) -> tf.Tensor:
    return tf.range(tf.shape(steps)[0])[:, None, None]


def _beam_indices(steps: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(steps) + tf.range(tf.shape(steps)[2])


def _merge_beams(values: Any) -> Any:
    if not has_rows(values):
        return values
    shape, (batch, beams, *rest) = tf.shape(values), values.shape.as_list()
    merged = tf.reshape(values, tf.concat([[shape[0] * shape[1]], shape[2:]], axis=0))
    merged.set_shape([batch and beams and batch * beams, *rest])
    return merged


def _alignments_in(cell_state: Any) -> tf.Tensor:
    """The mean of the alignments of each layer that attends."""
    layers = [cell_state] if isinstance(cell_state, AttentionWrapperState) else cell_state
    means = [
        tf.reduce_mean(tf.nest.flatten(each.alignments), axis=0)
        for each in (layers if isinstance(layers, tuple | list) else ())
        if isinstance(each, AttentionWrapperState)
    ]
    if not means:
        raise UsageError("coverage_penalty_weight needs a cell with attention. Leave it at 0.")
    return tf.reduce_mean(means, axis=0)
