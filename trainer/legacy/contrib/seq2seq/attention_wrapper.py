"""The cell that attends to a memory after each step."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UsageError


class AttentionWrapperState(NamedTuple):
    """With several mechanisms, each of the last three fields is a tuple."""

    cell_state: Any
    attention: Any
    time: Any
    alignments: Any
    alignment_history: Any
    attention_state: Any

    def clone(self, **changes: Any) -> "AttentionWrapperState":
        """A copy with `changes`, such as the encoder's state for `cell_state`."""
        return self._replace(**changes)


class AttentionWrapper(v1.nn.rnn_cell.RNNCell):
    """Feeds `cell` its input and the last attention, and queries the memory with its output.

    Args:
        cell: The cell to wrap.
        attention_mechanism: One, or a list, whose attentions are concatenated.
        attention_layer_size: For each mechanism, the size of a dense layer over the cell's output
            and the context. Without a layer, the attention is the context.
        alignment_history: Whether the state keeps every step's alignments, in a `TensorArray`.
        cell_input_fn: Joins the input and the last attention. By default it concatenates them.
        output_attention: Whether the output is the attention, or else the cell's own.
        initial_cell_state: What `zero_state` gives the cell.
        name: The variable scope.
        attention_layer: Layers of your own, in place of `attention_layer_size`.
        attention_fn: Takes a mechanism, the cell's output, the mechanism's state and its layer.
            Returns the attention, the alignments and the next state.
        dtype: That of the layer.
    """

    def __init__(
        self,
        cell: Any,
        attention_mechanism: Any,
        attention_layer_size: Any = None,
        alignment_history: bool = False,
        cell_input_fn: Callable[[Any, Any], Any] | None = None,
        output_attention: bool = True,
        initial_cell_state: Any = None,
        name: str | None = None,
        attention_layer: Any = None,
        attention_fn: Callable[..., Any] | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        mechanisms = _as_list(attention_mechanism)
        layers = _attention_layers(mechanisms, attention_layer_size, attention_layer)
        self._cell = cell
        self._is_multi = isinstance(attention_mechanism, list | tuple)
        self._attention_mechanisms = mechanisms
        self._attention_layers = layers
        self._attention_layer_size = sum(
            _attention_size(cell, *pair) for pair in zip(mechanisms, layers, strict=True)
        )
        self._alignment_history = alignment_history
        self._cell_input_fn = cell_input_fn or (lambda *parts: tf.concat(parts, axis=-1))
        self._output_attention = output_attention
        self._attention_fn = attention_fn or _attend
        # In a closure, or Keras would wrap the state's tuples to track them.
        self._given_cell_state: Callable[[], Any] = lambda: initial_cell_state

    @property
    def output_size(self) -> Any:
        return self._attention_layer_size if self._output_attention else self._cell.output_size

    @property
    def state_size(self) -> AttentionWrapperState:
        mechanisms = self._attention_mechanisms
        sizes = [each.alignments_size for each in mechanisms]
        return AttentionWrapperState(
            cell_state=self._cell.state_size,
            attention=self._attention_layer_size,
            time=tf.TensorShape([]),
            alignments=self._pack(sizes),
            alignment_history=self._pack(size if self._alignment_history else () for size in sizes),
            attention_state=self._pack(each.state_size for each in mechanisms),
        )

    def zero_state(self, batch_size: Any, dtype: Any) -> AttentionWrapperState:
        mechanisms, cell_state = self._attention_mechanisms, self._given_cell_state()
        if cell_state is None:
            cell_state = self._cell.zero_state(batch_size, dtype)
        with tf.control_dependencies(self._check_rows(batch_size)):
            attention = tf.identity(tf.zeros([batch_size, self._attention_layer_size], dtype))
        alignments = [each.initial_alignments(batch_size, dtype) for each in mechanisms]
        histories = [
            tf.TensorArray(dtype, 0, dynamic_size=True, element_shape=each.shape)
            if self._alignment_history
            else ()
            for each in alignments
        ]
        return AttentionWrapperState(
            cell_state=cell_state,
            attention=attention,
            time=tf.constant(0),
            alignments=self._pack(alignments),
            alignment_history=self._pack(histories),
            attention_state=self._pack(
                each.initial_state(batch_size, dtype) for each in mechanisms
            ),
        )

    def call(self, inputs: Any, state: Any) -> tuple[tf.Tensor, AttentionWrapperState]:
        if not isinstance(state, AttentionWrapperState):
            raise TypeError(
                f"state must be an AttentionWrapperState; received a {type(state).__name__}. "
                "Use zero_state(...).clone(cell_state=state)."
            )
        cell_inputs = self._cell_input_fn(inputs, state.attention)
        output, cell_state = self._cell(cell_inputs, state.cell_state)
        results = []
        for index, previous in enumerate(self._unpack(state.attention_state)):
            mechanism, layer = self._attention_mechanisms[index], self._attention_layers[index]
            results.append(self._attention_fn(mechanism, output, previous, layer))
        attentions, alignments, attention_states = zip(*results, strict=True)
        histories = self._unpack(state.alignment_history)
        if self._alignment_history:
            histories = [each.write(state.time, alignments[i]) for i, each in enumerate(histories)]
        attention = tf.concat(attentions, axis=1)
        return attention if self._output_attention else output, AttentionWrapperState(
            cell_state=cell_state,
            attention=attention,
            time=state.time + 1,
            alignments=self._pack(alignments),
            alignment_history=self._pack(histories),
            attention_state=self._pack(attention_states),
        )

    def _check_rows(self, batch_size: Any) -> list[tf.Operation]:
        message = (
            "The memory must have a row for each of the decoder's. For a beam search, repeat it "
            "with tile_batch, and give zero_state batch_size * beam_width."
        )
        return [
            v1.assert_equal(tf.cast(batch_size, tf.int32), each.batch_size, message=message)
            for each in self._attention_mechanisms
        ]

    def _pack(self, per_mechanism: Iterable[Any]) -> Any:
        items = tuple(per_mechanism)
        return items if self._is_multi else items[0]

    def _unpack(self, field: Any) -> list[Any]:
        return list(field) if self._is_multi else [field]


def _attend(mechanism: Any, cell_output: tf.Tensor, state: Any, layer: Any) -> tuple[Any, ...]:
    alignments, state = mechanism(cell_output, state=state)
    context = tf.squeeze(tf.matmul(alignments[:, None], mechanism.values), axis=1)
    attention = context if layer is None else layer(tf.concat([cell_output, context], axis=1))
    return attention, alignments, state


def _attention_layers(mechanisms: list[Any], sizes: Any, layers: Any) -> list[Any]:
    if sizes is not None and layers is not None:
        raise UsageError("Only one of attention_layer_size and attention_layer may be set.")
    if sizes is not None:
        dtype = getattr(mechanisms[0], "dtype", None)
        layers = [
            v1.layers.Dense(size, use_bias=False, name="attention_layer", dtype=dtype)
            for size in _as_list(sizes)
        ]
    layers = [None] * len(mechanisms) if layers is None else _as_list(layers)
    if len(layers) != len(mechanisms):
        raise UsageError(
            f"Each attention mechanism needs one layer, or none may have any; received "
            f"{len(layers)} for {len(mechanisms)}."
        )
    return list(layers)


def _attention_size(cell: Any, mechanism: Any, layer: Any) -> int:
    depth = int(mechanism.values.shape[-1])
    if layer is None:
        return depth
    return int(layer.compute_output_shape([None, cell.output_size + depth])[-1])


def _as_list(one_or_several: Any) -> list[Any]:
    return list(one_or_several) if isinstance(one_or_several, list | tuple) else [one_or_several]
