"""RevNet's three sizes, and the network."""

import dataclasses
from typing import Any, Self

import keras
import tensorflow as tf

from tpu_trainer.models.revnet import functional
from tpu_trainer.models.revnet.reversible import run_reversibly
from tpu_trainer.models.revnet.units import Shape, Unit, convolution, norm

_INITIAL_FILTERS = 32
_STRIDES = (1, 2, 2)


@dataclasses.dataclass(frozen=True)
class Architecture:
    filters: tuple[int, int, int]  # Of each stage, both halves together.
    units: int  # In each stage.
    bottleneck: bool = False


ARCHITECTURES = {
    "revnet-38": Architecture((32, 64, 112), units=3),
    "revnet-110": Architecture((32, 64, 128), units=9),
    "revnet-164": Architecture((128, 256, 512), units=9, bottleneck=True),
}


class RevNet(keras.Model):
    """Maps images, channels last, to logits.

    Args:
        architecture: Its size, such as one of `ARCHITECTURES`.
        classes: How many logits.
        reversible: If false it is the same network, with its activations stored as usual.
        standardize: Whether it standardises each image first. If not, the caller must.
    """

    def __init__(
        self,
        architecture: Architecture,
        classes: int,
        reversible: bool = True,
        standardize: bool = False,
        **kwargs: Any,
    ) -> None:
        # The stem casts the images, once they are standardised.
        super().__init__(**{"name": "revnet", "autocast": False, **kwargs})
        self.architecture = architecture
        self.reversible = reversible
        self.standardize = standardize
        self.stem = convolution(_INITIAL_FILTERS, 3, 1, "stem")
        self.stages = [
            [
                Unit(
                    filters // 2,
                    stride if index == 0 else 1,
                    architecture.bottleneck,
                    leading_norm=(stage, index) != (0, 0),
                    name=f"stage_{stage}_unit_{index}",
                )
                for index in range(architecture.units)
            ]
            for stage, (filters, stride) in enumerate(
                zip(architecture.filters, _STRIDES, strict=True)
            )
        ]
        self.final_norm = norm("final_norm")
        self.classifier = keras.layers.Dense(classes, name="classifier")

    def build(self, input_shape: Shape) -> None:
        self._image_shape = tuple(input_shape[1:])
        self.stem.build(input_shape)
        half = _INITIAL_FILTERS // 2
        for unit in (unit for stage in self.stages for unit in stage):
            unit.build((None, None, None, half))
            half = unit.filters
        self.final_norm.build((None, None, None, 2 * half))
        self.classifier.build((None, 2 * half))

    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        if self.standardize:
            images = tf.image.per_image_standardization(images)
        x1, x2 = tf.split(tf.cast(self.stem(images), tf.float32), 2, axis=-1)
        for stage in self.stages:
            # A unit that changes the shape loses information, and cannot be run backwards.
            reshapes = stage[0].stride > 1 or stage[0].filters != x1.shape[-1]
            stored = int(reshapes) if self.reversible else len(stage)
            for unit in stage[:stored]:
                x1, x2 = unit(x1, x2, training=training)
            if stage[stored:]:
                x1, x2 = run_reversibly(stage[stored:], x1, x2, training)
        features = tf.nn.relu(self.final_norm(tf.concat([x1, x2], axis=-1), training=training))
        return self.classifier(tf.reduce_mean(features, axis=[1, 2]))

    def kernels(self) -> list[keras.Variable]:
        return [variable for variable in self.trainable_variables if variable.name == "kernel"]

    def as_functional(self) -> keras.Model:
        """A copy of the built network, in Keras's own layers. It stores its activations."""
        images = keras.Input(self._image_shape, name="image")
        x = functional.standardize(images) if self.standardize else images
        x = functional.apply_copy(self.stem, x)
        x = functional.apply_units([unit for stage in self.stages for unit in stage], x)
        x = keras.ops.relu(functional.apply_copy(self.final_norm, x))
        logits = functional.apply_copy(self.classifier, keras.ops.mean(x, axis=[1, 2]))
        return keras.Model(images, logits, name=self.name)

    def get_config(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "architecture": dataclasses.asdict(self.architecture),
            "classes": self.classifier.units,
            "reversible": self.reversible,
            "standardize": self.standardize,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        rest = dict(config)
        return cls(Architecture(**rest.pop("architecture")), **rest)
