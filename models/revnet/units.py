"""A RevNet unit: two halves of the channels, each updated from the other."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from tpu_trainer.models.batch_norm import FusedBatchNorm

Shape = Sequence[int | None]


def convolution(filters: int, size: int, stride: int, name: str) -> keras.Layer:
    # Every convolution leads to a norm, whose own shift makes a bias pointless.
    return keras.layers.Conv2D(
        filters, size, stride, "same", use_bias=False, kernel_initializer="he_normal", name=name
    )


def norm(name: str) -> keras.Layer:
    return FusedBatchNorm(momentum=0.9, epsilon=1e-5, name=name)


class Residual(keras.Layer):
    """F or G: norm, ReLU and convolution, twice over, or three times with a bottleneck."""

    def __init__(
        self, filters: int, stride: int, bottleneck: bool, leading_norm: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        narrow = filters // 4
        plan = [(narrow, 1), (narrow, 3), (filters, 1)] if bottleneck else [(filters, 3)] * 2
        strided = 1 if bottleneck else 0  # The first 3x3, since a 1x1 would skip pixels.
        self.steps: list[keras.Layer] = []
        for index, (width, size) in enumerate(plan):
            if index or leading_norm:
                self.steps += [norm(f"norm_{index}"), keras.layers.Activation("relu")]
            step = stride if index == strided else 1
            self.steps.append(convolution(width, size, step, f"conv_{index}"))

    def build(self, input_shape: Shape) -> None:
        for layer in self.steps:
            layer.build(input_shape)
            input_shape = layer.compute_output_shape(input_shape)

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        outputs = inputs
        for layer in self.steps:
            outputs = layer(outputs, training=training)
        # The halves are kept in float32 at any precision, so that subtraction gets them back.
        return tf.cast(outputs, tf.float32)


class Unit(keras.Layer):
    """`y1 = x1 + F(x2)` and `y2 = x2 + G(y1)`, with `filters` channels in each half."""

    def __init__(
        self, filters: int, stride: int, bottleneck: bool, leading_norm: bool, **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.filters = filters
        self.stride = stride
        self.f = Residual(filters, stride, bottleneck, leading_norm, name="f")
        self.g = Residual(filters, 1, bottleneck, leading_norm=True, name="g")

    def build(self, x1_shape: Shape) -> None:
        self.f.build(x1_shape)
        self.g.build((None, None, None, self.filters))

    def call(
        self, x1: tf.Tensor, x2: tf.Tensor, training: bool = False
    ) -> tuple[tf.Tensor, tf.Tensor]:
        y1 = self._shortcut(x1) + self.f(x2, training=training)
        y2 = self._shortcut(x2) + self.g(y1, training=training)
        return y1, y2

    def _shortcut(self, half: tf.Tensor) -> tf.Tensor:
        if self.stride > 1:
            half = tf.nn.avg_pool2d(half, self.stride, self.stride, "SAME")
        missing = self.filters - int(half.shape[-1])
        if missing:
            half = tf.pad(half, [[0, 0]] * 3 + [[missing // 2, missing - missing // 2]])
        return half
