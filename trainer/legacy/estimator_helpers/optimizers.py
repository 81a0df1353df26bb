"""The original's `canned.optimizers`, with which frameworks build estimators of their own."""

from typing import Any

from tpu_trainer.canned import optimizers
from tpu_trainer.common.errors import UsageError


def get_optimizer_instance(opt: Any, learning_rate: float | None = None) -> Any:
    """An optimizer from a name, a function or an instance. A name means `tf.compat.v1.train`'s."""
    if isinstance(opt, str) and not learning_rate:
        raise UsageError(f"An optimizer's name needs a learning_rate; received only {opt!r}.")
    return optimizers.for_this_graph(opt, learning_rate, is_v1=True)


def get_optimizer_instance_v2(opt: Any, learning_rate: float | None = None) -> Any:
    """The same, but a name means `tf.keras.optimizers.legacy`'s."""
    return optimizers.for_this_graph(opt, learning_rate or None)
