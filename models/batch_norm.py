"""Batch normalisation as one op."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf


class FusedBatchNorm(keras.layers.BatchNormalization):
    """For images with channels last. Keras 3's own is a dozen ops, each a pass over the batch."""

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        gamma, beta, moving_mean, moving_variance = _tensors(
            [self.gamma, self.beta, self.moving_mean, self.moving_variance]
        )
        normalize = tf.compat.v1.nn.fused_batch_norm
        if not (training and self.trainable):
            return normalize(
                inputs, gamma, beta, moving_mean, moving_variance, self.epsilon, is_training=False
            )[0]
        outputs, mean, variance = normalize(inputs, gamma, beta, epsilon=self.epsilon)
        weight = 1 - self.momentum
        self.moving_mean.assign(moving_mean + weight * (mean - moving_mean))
        self.moving_variance.assign(moving_variance + weight * (variance - moving_variance))
        return outputs


def _tensors(variables: Sequence[Any]) -> list[tf.Tensor]:
    return [tf.convert_to_tensor(variable) for variable in variables]
