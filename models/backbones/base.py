"""What every pretrained network offers."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf
import tensorflow.compat.v1 as v1
from numpy.typing import NDArray

# Plain data that says what to build: `kind`, `source`, `crop`, and whatever that kind needs.
Description = Mapping[str, Any]


class Backbone(abc.ABC):
    """Make it inside a `model_fn`. Making it makes its variables, and reads no weights."""

    @abc.abstractmethod
    def __call__(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        """From RGB images of 0 to 255 to one vector each. It normalises them in its own way."""

    @abc.abstractmethod
    def pretrained(self) -> Iterable[tuple[tf.Variable, NDArray[Any]]]:
        """The values that its variables' own initializers do not give."""

    def with_head(self, head: keras.Layer) -> Callable[[tf.Tensor], tf.Tensor]:
        """The whole network, for inference. With a Keras backbone it is one Keras model."""
        return lambda images: head(self(images, training=False))

    def scaffold(self) -> v1.train.Scaffold:
        """Loads the pretrained weights when there is no checkpoint."""

        def load(_: v1.train.Scaffold, session: Any) -> None:
            values = {variable.initializer: value for variable, value in self.pretrained()}
            session.run(list(values), {op.inputs[1]: value for op, value in values.items()})

        return v1.train.Scaffold(init_fn=load)


def freeze(variables: Iterable[tf.Variable]) -> None:
    frozen = set(map(id, variables))
    trainable = v1.get_collection_ref(v1.GraphKeys.TRAINABLE_VARIABLES)
    trainable[:] = [each for each in trainable if id(each) not in frozen]
