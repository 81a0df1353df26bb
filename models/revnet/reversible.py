"""Backpropagation that rebuilds each unit's inputs from its outputs, instead of storing them."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tpu_trainer.models.revnet.units import Unit

Halves = tuple[tf.Tensor, tf.Tensor]


class _Branch:
    """F or G as a pure function, so that running it again changes no statistics."""

    def __init__(self, layer: keras.Layer, training: bool) -> None:
        self._layer = layer
        self._training = training
        self.weights = [tf.convert_to_tensor(each) for each in layer.trainable_variables]
        self._statistics = [tf.convert_to_tensor(each) for each in layer.non_trainable_variables]
        self._new_statistics: list[tf.Tensor] = []

    def forward(self, inputs: tf.Tensor) -> tf.Tensor:
        outputs, self._new_statistics = self._run(inputs)
        return outputs

    def save_statistics(self) -> None:
        variables = self._layer.non_trainable_variables
        for variable, value in zip(variables, self._new_statistics, strict=True):
            variable.assign(value)

    def backward(
        self, inputs: tf.Tensor, upstream: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, list[tf.Tensor]]:
        """Runs again. Returns the outputs, and the gradients of the inputs and the weights."""
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([inputs, *self.weights])
            outputs, _ = self._run(inputs)
        of_inputs, *of_weights = tape.gradient(outputs, [inputs, *self.weights], upstream)
        return outputs, of_inputs, of_weights

    def _run(self, inputs: tf.Tensor) -> Any:
        return self._layer.stateless_call(
            self.weights, self._statistics, inputs, training=self._training
        )


def run_reversibly(units: Sequence[Unit], x1: tf.Tensor, x2: tf.Tensor, training: bool) -> Halves:
    """Runs built units that keep their input's shape. Only the last one's outputs are stored."""
    pairs = [(_Branch(unit.f, training), _Branch(unit.g, training)) for unit in units]
    branches = [branch for pair in pairs for branch in pair]

    # The weights are arguments only so that TensorFlow asks for their gradients.
    def forward(y1: tf.Tensor, y2: tf.Tensor, *_: tf.Tensor) -> tuple[Halves, Callable[..., Any]]:
        for f, g in pairs:
            y1 = y1 + f.forward(y2)
            y2 = y2 + g.forward(y1)
        return (y1, y2), lambda dy1, dy2: _backward(branches, (y1, y2), (dy1, dy2))

    weights = [weight for branch in branches for weight in branch.weights]
    y1, y2 = tf.custom_gradient(forward)(x1, x2, *weights)
    if training:
        for branch in branches:
            branch.save_statistics()
    return y1, y2


def _backward(branches: Sequence[_Branch], outputs: Halves, gradients: Halves) -> list[tf.Tensor]:
    """Each branch added a function of one half to the other; they take turns."""
    (source, updated), (d_source, d_updated) = outputs, gradients
    of_weights: list[tf.Tensor] = []
    finished = [d_source, d_updated]
    for branch in reversed(branches):
        # Rebuilding needs no gradient, so it would otherwise race ahead and fill the memory.
        with tf.control_dependencies(finished):
            source = tf.identity(source)
        added, of_source, own = branch.backward(source, d_updated)
        source, updated = updated - added, source
        d_source, d_updated = d_updated, d_source + of_source
        finished = [d_updated, *own]
        of_weights = own + of_weights
    return [d_source, d_updated, *of_weights]
