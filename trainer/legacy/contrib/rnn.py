"""The cells of `tf.contrib.rnn` that `tf.nn.rnn_cell` lacks, under their checkpoint names."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UsageError

LSTMStateTuple = v1.nn.rnn_cell.LSTMStateTuple


class _BlockLSTM(v1.layers.Layer):
    """The weights of an LSTM, and a call of TensorFlow's fused kernel with them."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float,
        cell_clip: float | None,
        use_peephole: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._num_units = num_units
        self._forget_bias = forget_bias
        self._cell_clip = -1 if cell_clip is None else cell_clip
        self._use_peephole = use_peephole

    def build(self, input_shape: Any) -> None:
        units, depth = self._num_units, tf.TensorShape(input_shape).as_list()[-1]
        if depth is None:
            raise UsageError(f"An LSTM's inputs must have a known depth; received {input_shape}.")
        self._kernel = self.add_weight("kernel", [depth + units, 4 * units])
        self._bias = self.add_weight("bias", [4 * units], initializer=v1.zeros_initializer())
        gates = "ifo" if self._use_peephole else ""
        self._peepholes = [self.add_weight(f"w_{gate}_diag", [units]) for gate in gates]
        self.built = True

    def _run(self, inputs: tf.Tensor, state: Any) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns every step's cell state and output. All are time-major."""
        wci, wcf, wco = self._peepholes or [tf.zeros([self._num_units], inputs.dtype)] * 3
        steps = tf.raw_ops.BlockLSTM(
            seq_len_max=tf.shape(inputs, tf.int64)[0], x=inputs, cs_prev=state[0], h_prev=state[1],
            w=self._kernel, wci=wci, wcf=wcf, wco=wco, b=self._bias, forget_bias=self._forget_bias,
            cell_clip=self._cell_clip, use_peephole=self._use_peephole,
        )  # fmt: skip
        return steps.cs, steps.h


class LSTMBlockCell(_BlockLSTM, v1.nn.rnn_cell.RNNCell):
    """One step of an LSTM. Its checkpoints are those of `tf.nn.rnn_cell.LSTMCell`."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        dtype: Any = None,
        reuse: Any = None,
        name: str = "lstm_cell",
    ) -> None:
        super().__init__(
            num_units, forget_bias, cell_clip, use_peephole, dtype=dtype, _reuse=reuse, name=name
        )

    @property
    def state_size(self) -> Any:
        return LSTMStateTuple(self._num_units, self._num_units)

    @property
    def output_size(self) -> int:
        return self._num_units

    def call(self, inputs: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        cell, output = (tf.squeeze(each, 0) for each in self._run(inputs[None], state))
        return output, LSTMStateTuple(cell, output)


class FusedRNNCell:
    """Runs over a whole time-major sequence, and returns the outputs and the final state."""

    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[Any, Any]:
        raise NotImplementedError(f"{type(self).__name__} must define __call__.")


class LSTMBlockFusedCell(_BlockLSTM):
    """An LSTM over a whole `[time, batch, depth]` sequence, in one op."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        cell_clip: float | None = None,
        use_peephole: bool = False,
        reuse: Any = None,
        dtype: Any = None,
        name: str = "lstm_fused_cell",
    ) -> None:
        super().__init__(
            num_units, forget_bias, cell_clip, use_peephole, dtype=dtype, _reuse=reuse, name=name
        )

    @property
    def num_units(self) -> int:
        return self._num_units

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A list of steps gives a list of outputs, as from the other fused cells."""
        if not isinstance(inputs, list):
            return super().__call__(inputs, *args, **kwargs)
        outputs, state = super().__call__(tf.stack(inputs), *args, **kwargs)
        return tf.unstack(outputs, len(inputs)), state

    def call(
        self,
        inputs: tf.Tensor,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
    ) -> tuple[tf.Tensor, Any]:
        """Outputs past a sequence's length are zero, and its final state is that at its length."""
        if initial_state is None:
            initial_state = [tf.zeros([tf.shape(inputs)[1], self._num_units], inputs.dtype)] * 2
        cells, outputs = self._run(inputs, initial_state)
        if sequence_length is None:
            return outputs, LSTMStateTuple(cells[-1], outputs[-1])
        lengths = tf.cast(sequence_length, tf.int32)
        ends = tf.stack([lengths, tf.range(tf.size(lengths))], axis=1)
        final_state = [
            tf.gather_nd(tf.concat([tf.expand_dims(first, 0), steps], axis=0), ends)
            for first, steps in zip(initial_state, (cells, outputs), strict=True)
        ]
        mask = tf.transpose(tf.sequence_mask(lengths, tf.shape(inputs)[0], outputs.dtype))
        masked = outputs * mask[:, :, None]
        masked.set_shape(outputs.shape)
        for each in final_state:
            each.set_shape(outputs.shape[1:])
        return masked, LSTMStateTuple(*final_state)


class TimeReversedFusedRNN(FusedRNNCell):
    """Runs a fused cell from each sequence's end to its start."""

    def __init__(self, cell: Any) -> None:
        self._cell = cell

    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[Any, Any]:
        def reverse(steps: Any) -> Any:
            if isinstance(steps, list):
                return tf.unstack(reverse(tf.stack(steps)))
            if sequence_length is None:
                return tf.reverse(steps, [0])
            return tf.reverse_sequence(steps, sequence_length, seq_axis=0, batch_axis=1)

        outputs, state = self._cell(
            reverse(inputs),
            initial_state=initial_state,
            dtype=dtype,
            sequence_length=sequence_length,
            scope=scope,
        )
        return reverse(outputs), state


class FusedRNNCellAdaptor(FusedRNNCell):
    """Gives an `RNNCell` the interface of a fused one."""

    def __init__(self, cell: Any, use_dynamic_rnn: bool = False) -> None:
        self._cell = cell
        self._use_dynamic_rnn = use_dynamic_rnn

    def __call__(
        self,
        inputs: Any,
        initial_state: Any = None,
        dtype: Any = None,
        sequence_length: Any = None,
        scope: Any = None,
    ) -> tuple[Any, Any]:
        is_list = isinstance(inputs, list)
        if self._use_dynamic_rnn:
            outputs, state = v1.nn.dynamic_rnn(
                self._cell, tf.convert_to_tensor(inputs), sequence_length, initial_state, dtype,
                time_major=True, scope=scope,
            )  # fmt: skip
            return tf.unstack(outputs) if is_list else outputs, state
        steps = inputs if is_list else tf.unstack(inputs)
        outputs, state = v1.nn.static_rnn(
            self._cell, steps, initial_state, dtype, sequence_length, scope
        )
        return outputs if is_list else tf.stack(outputs), state


class LayerNormBasicLSTMCell(v1.nn.rnn_cell.RNNCell):
    """An LSTM with layer normalization (Ba et al., 2016) and dropout of its candidate state."""

    def __init__(
        self,
        num_units: int,
        forget_bias: float = 1.0,
        input_size: Any = None,  # It never had any effect.
        activation: Callable[[tf.Tensor], tf.Tensor] = tf.tanh,
        layer_norm: bool = True,
        norm_gain: float = 1.0,
        norm_shift: float = 0.0,
        dropout_keep_prob: Any = 1.0,
        dropout_prob_seed: int | None = None,
        reuse: Any = None,
    ) -> None:
        super().__init__(_reuse=reuse)
        self._num_units = num_units
        self._forget_bias = forget_bias
        self._activation = activation
        self._layer_norm = layer_norm
        self._norm_gain = norm_gain
        self._norm_shift = norm_shift
        self._keep_prob = dropout_keep_prob
        self._seed = dropout_prob_seed

    @property
    def state_size(self) -> Any:
        return LSTMStateTuple(self._num_units, self._num_units)

    @property
    def output_size(self) -> int:
        return self._num_units

    def call(self, inputs: tf.Tensor, state: Any) -> tuple[tf.Tensor, Any]:
        cell, output = state
        joined = tf.concat([inputs, output], axis=1)
        width, dtype = 4 * self._num_units, joined.dtype
        gates = tf.matmul(joined, v1.get_variable("kernel", [joined.shape[1], width], dtype))
        if not self._layer_norm:
            gates = tf.nn.bias_add(gates, v1.get_variable("bias", [width], dtype))
        names = ("input", "transform", "forget", "output")
        admit, candidate, forget, emit = map(self._normalize, tf.split(gates, 4, axis=1), names)
        candidate = self._activation(candidate)
        if tf.is_tensor(self._keep_prob) or self._keep_prob < 1:
            candidate = tf.nn.dropout(candidate, 1 - self._keep_prob, seed=self._seed)
        cell = cell * tf.sigmoid(forget + self._forget_bias) + tf.sigmoid(admit) * candidate
        cell = self._normalize(cell, "state")
        output = self._activation(cell) * tf.sigmoid(emit)
        return output, LSTMStateTuple(cell, output)

    def _normalize(self, values: tf.Tensor, scope: str) -> tf.Tensor:
        if not self._layer_norm:
            return values
        shape, dtype, constant = [self._num_units], values.dtype, v1.constant_initializer
        with v1.variable_scope(scope):
            gamma = v1.get_variable("gamma", shape, dtype, constant(self._norm_gain))
            beta = v1.get_variable("beta", shape, dtype, constant(self._norm_shift))
        mean, variance = tf.nn.moments(values, [1], keepdims=True)
        epsilon = 1e-3 if dtype == tf.float16 else 1e-12
        return tf.nn.batch_normalization(values, mean, variance, beta, gamma, epsilon)


def stack_bidirectional_dynamic_rnn(
    cells_fw: Sequence[Any],
    cells_bw: Sequence[Any],
    inputs: Any,
    initial_states_fw: Sequence[Any] | None = None,
    initial_states_bw: Sequence[Any] | None = None,
    dtype: Any = None,
    sequence_length: Any = None,
    parallel_iterations: int | None = None,
    time_major: bool = False,
    scope: Any = None,
    swap_memory: bool = False,
) -> tuple[tf.Tensor, tuple[Any, ...], tuple[Any, ...]]:
    """Each layer reads both directions of the one below.

    Returns the top layer's outputs, and every layer's final forward and backward state.
    """
    unset = [None] * len(cells_fw)
    columns = cells_fw, cells_bw, initial_states_fw or unset, initial_states_bw or unset
    if not cells_fw or len(set(map(len, columns))) > 1:
        raise UsageError(
            "There must be a layer, and each needs two cells and, if any has them, two initial "
            f"states; received {[len(each) for each in columns]} of those."
        )
    states = []
    with v1.variable_scope(scope or "stack_bidirectional_rnn"):
        for index, (forward, backward, *initial) in enumerate(zip(*columns, strict=True)):
            with v1.variable_scope(f"cell_{index}"):
                outputs, state = v1.nn.bidirectional_dynamic_rnn(
                    forward, backward, inputs, sequence_length, *initial, dtype,
                    parallel_iterations, swap_memory, time_major,
                )  # fmt: skip
                inputs = tf.concat(outputs, axis=2)
            states.append(state)
    forward_states, backward_states = zip(*states, strict=True)
    return inputs, forward_states, backward_states
