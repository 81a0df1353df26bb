"""What an exported recipe takes."""

from collections.abc import Callable

import tensorflow as tf

from tpu_trainer import ServingInputReceiver


def pixels_receiver_fn(image_size: int) -> Callable[[], ServingInputReceiver]:
    """`image` is a batch of RGB images in uint8, already of the size that the model trained on."""

    def receiver_fn() -> ServingInputReceiver:
        inputs = {"image": tf.compat.v1.placeholder(tf.uint8, [None, image_size, image_size, 3])}
        return ServingInputReceiver(inputs, inputs)

    return receiver_fn
