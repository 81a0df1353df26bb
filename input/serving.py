"""What an exported recipe takes."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from tpu_trainer import ServingInputReceiver
from tpu_trainer.input import framing

PIXELS = "pixels"
# An export names a signature after its inputs and then its outputs.
PIXELS_SIGNATURE = f"{PIXELS}:{tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY}"


def encoded_images_receiver_fn(
    frame: framing.Framing, class_names: Sequence[str]
) -> Callable[[], ServingInputReceiver]:
    """Makes the `serving_input_receiver_fn` of an image classifier.

    The default signature takes `image_bytes`, a batch of image files of any sizes, and frames them
    as in training. `PIXELS_SIGNATURE` takes `pixels`, which are already framed: RGB, as uint8
    [batch, size, size, 3].

    Args:
        frame: How training made a square of each image.
        class_names: Those of the classes, in order. `model_fn` gets them among its features.
    """

    def receiver_fn() -> ServingInputReceiver:
        # TensorFlow Serving's REST API reads base64 for an input whose name ends in _bytes.
        files = tf.compat.v1.placeholder(tf.string, [None], name="image_bytes")
        images = tf.map_fn(
            tf.autograph.experimental.do_not_convert(lambda each: frame(framing.decode(each))),
            files,
            fn_output_signature=tf.TensorSpec([frame.size, frame.size, 3], tf.uint8),
        )
        names = tf.constant([name.encode(errors="backslashreplace") for name in class_names])
        pixels = tf.identity(images, name=PIXELS)
        return ServingInputReceiver(
            {"image": pixels, "class_names": names},
            {"image_bytes": files},
            receiver_tensors_alternatives={PIXELS: {PIXELS: pixels}},
        )

    return receiver_fn
