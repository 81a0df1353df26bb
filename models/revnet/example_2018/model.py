"""`revnet.revnet.RevNet`. Its checkpoints are those of the recipe of the same name."""

from typing import Any

import tensorflow as tf

from tpu_trainer import CrossShardOptimizer
from tpu_trainer.models import classification
from tpu_trainer.models.revnet import network, recipe


class RevNet:
    def __init__(self, config: Any) -> None:
        self._network = network.RevNet(network.ARCHITECTURES[config.name], config.n_classes)

    def __call__(self, inputs: tf.Tensor, training: bool = True) -> tuple[tf.Tensor, None]:
        """Returns the logits, and None for the activations that the 2018 model handed back."""
        return self._network(inputs, training=training), None

    @property
    def variables(self) -> list[tf.Variable]:
        return [variable.value for variable in self._network.variables]

    def compute_loss(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(classification.cross_entropy(labels, logits))

    def compute_gradients(
        self, inputs: tf.Tensor, labels: tf.Tensor, training: bool = True
    ) -> tuple[list[tf.Tensor], list[tf.Variable], tf.Tensor, tf.Tensor]:
        """Returns the gradients, their variables, the logits and the loss."""
        logits, _ = self(inputs, training)
        loss = self.compute_loss(logits, labels) + recipe.weight_penalty(self._network)
        # The script adds the shards' gradients up, so each gives its share of their mean.
        sharing = CrossShardOptimizer(tf.compat.v1.train.Optimizer(False, "share"))
        gradients, variables = zip(*sharing.compute_gradients(loss), strict=True)
        return list(gradients), list(variables), logits, loss
