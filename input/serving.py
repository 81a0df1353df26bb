"""What an exported recipe takes."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tpu_trainer import ServingInputReceiver
from tpu_trainer.input import framing


def encoded_images_receiver_fn(
    frame: framing.Framing, class_names: Sequence[str]
) -> Callable[[], ServingInputReceiver]:
    """`image_bytes` is a batch of image files, of any sizes. They are framed as in training."""

    def receiver_fn() -> ServingInputReceiver:
        # TensorFlow Serving's REST API reads base64 for an input whose name ends in _bytes.
        files = tf.compat.v1.placeholder(tf.string, [None], name="image_bytes")
        images = tf.map_fn(
            tf.autograph.experimental.do_not_convert(lambda each: frame(framing.decode(each))),
            files,
            fn_output_signature=tf.TensorSpec([frame.size, frame.size, 3], tf.uint8),
        )
        names = tf.constant([name.encode(errors="backslashreplace") for name in class_names])
        return ServingInputReceiver({"image": images, "class_names": names}, {"image_bytes": files})

    return receiver_fn
