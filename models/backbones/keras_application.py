"""One of `keras.applications`, with Keras's ImageNet weights, those of a file, or none."""

from typing import Any

import keras
import tensorflow as tf
from numpy.typing import NDArray

from tpu_trainer.common import downloads, storage, tf_internals
from tpu_trainer.models.backbones.base import Backbone, Description, freeze

_ARCHITECTURES = {
    "resnet50": (keras.applications.ResNet50, keras.applications.resnet50.preprocess_input),
    "xception": (keras.applications.Xception, keras.applications.xception.preprocess_input),
}


class Application(Backbone):
    def __init__(self, description: Description, trainable: bool) -> None:
        self._source, self._name = description["source"], description["architecture"]
        self._make, self._normalize = _ARCHITECTURES[self._name]
        self._network = self._make(include_top=False, weights=None, pooling="avg")
        if not trainable:
            freeze(weight.value for weight in self._network.weights)

    def __call__(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        pooled = self._network(self._normalize(tf.cast(images, tf.float32)), training=training)
        return tf.cast(pooled, tf.float32)

    def with_head(self, head: keras.Layer) -> keras.Model:
        images = keras.Input([None, None, 3], name="image")
        logits = head(self._network(self._normalize(images)))
        return keras.Model(images, logits, name=f"{self._name}_classifier")

    def pretrained(self) -> list[tuple[tf.Variable, NDArray[Any]]]:
        if self._source == "none":
            return []
        # Keras reads weights only into live variables, so a twin of the network reads them.
        with tf_internals.eager(), tf.device("CPU:0"):
            try:
                twin = self._make(include_top=False, weights=self._source, pooling="avg")
            except Exception as error:  # Keras raises a bare Exception when a download fails.
                raise downloads.failure(
                    error,
                    f"The weights of {self._name} without its top could not be loaded from "
                    f"{self._source} ({storage.reason(error)}).",
                    "Pass a notop.h5 file of that network as --backbone, or --backbone=none to "
                    "train from scratch.",
                ) from None
            values = twin.get_weights()
        return list(zip((weight.value for weight in self._network.weights), values, strict=True))
