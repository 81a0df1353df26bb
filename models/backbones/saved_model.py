"""A TF-Hub feature-vector model for TensorFlow 2, unpacked. These all take images from 0 to 1."""

from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1
from numpy.typing import NDArray

from tpu_trainer import UsageError
from tpu_trainer.common import storage
from tpu_trainer.models.backbones.base import Backbone, Description, freeze


class Loaded(Backbone):
    def __init__(self, description: Description, trainable: bool) -> None:
        self._source = description["source"]
        earlier = len(v1.global_variables())
        with v1.name_scope("backbone/"):
            self._model = tf.saved_model.load(self._source)
        if not trainable:
            freeze(v1.global_variables()[earlier:])

    def __call__(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        signatures = list(getattr(self._model, "signatures", {}).values())
        call = self._model if callable(self._model) or not signatures else signatures[0]
        try:
            (outputs,) = tf.nest.flatten(call(tf.cast(images, tf.float32) / 255))
        except (TypeError, ValueError) as error:
            reason = storage.reason(error)
            raise UsageError(
                f"A SavedModel backbone must map images of shape {images.shape} to one tensor; "
                f"{self._source} does not ({reason}). Check --image_size against the model's."
            ) from None
        return tf.reduce_mean(outputs, [1, 2]) if outputs.shape.rank == 4 else outputs

    def pretrained(self) -> list[tuple[tf.Variable, NDArray[Any]]]:
        return []  # Its variables' initializers read its own files.
