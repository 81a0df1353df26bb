"""The parts of `tensorflow.python.keras` that TensorFlow has deleted, and tf-keras still has."""

from tpu_trainer.legacy.names.table import Namespace

NAMESPACES = {
    f"tensorflow.python.keras.{name}": Namespace(
        sources=(f"tf_keras:{name}",), remedy=f"Use what tf.keras.{name} has."
    )
    for name in ("applications", "datasets", "preprocessing")
}
