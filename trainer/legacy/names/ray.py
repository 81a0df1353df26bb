"""Ray's `TFTrainer`, under both of the paths that it had."""

from tpu_trainer.legacy.names.table import Namespace, taken

_OURS = "tpu_trainer.legacy.ray_sgd"
_TF = Namespace(
    taken(f"{_OURS}.trainer", "TFTrainer") | taken(f"{_OURS}.trainable", "TFTrainable"),
    remedy="Of Ray SGD, only TFTrainer and TFTrainable are. Use Ray Train.",
)

NAMESPACES = {
    f"ray.{package}.sgd{module}": _TF
    for package in ("experimental", "util")
    for module in ("", ".tf", ".tf.tf_trainer")
}
