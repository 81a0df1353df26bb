"""Takes a step with an optimizer of any of the four kinds that programs pass."""

import contextlib
import copy
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
import tensorflow.compat.v1 as v1
import tf_keras

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UnsupportedError, UsageError

# Each name's class in TensorFlow 1, and in TensorFlow 2.
_NAMED = {
    "Adagrad": (v1.train.AdagradOptimizer, tf_keras.optimizers.legacy.Adagrad),
    "Adam": (v1.train.AdamOptimizer, tf_keras.optimizers.legacy.Adam),
    "Ftrl": (v1.train.FtrlOptimizer, tf_keras.optimizers.legacy.Ftrl),
    "RMSProp": (v1.train.RMSPropOptimizer, tf_keras.optimizers.legacy.RMSprop),
    "SGD": (v1.train.GradientDescentOptimizer, tf_keras.optimizers.legacy.SGD),
}
# Settings that only tf-keras's newer optimizers have: those that change the update, and the rest.
_NEWER_FEATURES = ("weight_decay", "use_ema")
_NEWER_DETAILS = ("ema_momentum", "ema_overwrite_frequency", "jit_compile", "is_legacy_optimizer")

_before_use: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def for_this_graph(optimizer: Any, learning_rate: float | None = None, is_v1: bool = False) -> Any:
    """Makes an optimizer from a name, a function or an instance.

    `learning_rate` and `is_v1` say what a name means. Without a rate it gets its class's default.
    """
    if isinstance(optimizer, str):
        if optimizer not in _NAMED:
            raise UsageError(
                f"An optimizer's name must be one of {list(_NAMED)}; received {optimizer!r}. "
                "Pass an instance for any other."
            )
        kind = _NAMED[optimizer][0 if is_v1 else 1]
        return kind() if learning_rate is None else kind(learning_rate=learning_rate)
    if hasattr(optimizer, "get_updates") and not isinstance(optimizer, type):
        # The first graph gets the instance itself, which the program's hooks may read or set.
        if optimizer in _before_use:
            return unused_copy(_before_use[optimizer])
        _before_use[optimizer] = unused_copy(optimizer)
        return optimizer
    if not callable(optimizer):
        return unused_copy(optimizer)
    saved = v1.get_collection_ref(v1.GraphKeys.GLOBAL_VARIABLES)
    count, made = len(saved), optimizer()
    if not _is_newer_tf_keras(made):
        return _checked(made)
    del saved[count:]  # It is about to be replaced, so its variables belong in no checkpoint.
    return _as_legacy(made, tf_internals.graph_optimizer_config(made))


def unused_copy(optimizer: Any) -> Any:
    """A Keras optimizer serves one graph, and every call of `train` builds another."""
    if _is_newer_tf_keras(optimizer):
        return _as_legacy(optimizer, _config_of(optimizer))
    if isinstance(optimizer, keras.optimizers.Optimizer):
        fresh = type(optimizer).from_config(_config_of(optimizer))
        tf_internals.copy_decay_exclusions(optimizer, fresh)
        return fresh
    return optimizer if is_tf1(_checked(optimizer)) else copy.deepcopy(optimizer)


def is_tf1(optimizer: Any) -> bool:
    return isinstance(optimizer, v1.train.Optimizer)


@contextlib.contextmanager
def training_scope() -> Iterator[None]:
    """Names an optimizer's variables in checkpoints. Each use in a graph is numbered."""
    with v1.get_default_graph().name_scope(None), v1.name_scope("training"):
        yield


def minimize(
    optimizer: Any,
    loss: tf.Tensor,
    variables: Sequence[Any] | None,
    global_step: tf.Variable | None,
    is_mean: bool,
) -> Any:
    """Returns the op that updates `variables`, and counts in `global_step` if there is one.

    `is_mean` says that `loss` is a mean over one replica's batch. TF1 optimizers find that out.
    """
    if is_tf1(_checked(optimizer)):
        return optimizer.minimize(loss, global_step=global_step, var_list=variables)
    if not isinstance(variables, list | tuple):
        raise UsageError(
            "With a Keras optimizer, trainable_variables must be a list or a tuple; received "
            f"{variables!r}. Pass the model's trainable_variables."
        )
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    if is_mean and replicas > 1:
        loss /= replicas
    if isinstance(optimizer, keras.optimizers.Optimizer):
        sources = [each.value if isinstance(each, keras.Variable) else each for each in variables]
        optimizer.apply_gradients(zip(tf.gradients(loss, sources), variables, strict=True))
        return tf.group([] if global_step is None else global_step.assign_add(1))
    if global_step is not None:
        optimizer.iterations = global_step
    updates = optimizer.get_updates(loss, list(variables))
    return updates[0] if len(updates) == 1 else tf.group(updates)


def _checked(optimizer: Any) -> Any:
    is_known = isinstance(optimizer, v1.train.Optimizer | keras.optimizers.Optimizer)
    if not is_known and not hasattr(optimizer, "get_updates"):
        raise UsageError(
            "optimizer must be from tf.keras.optimizers.legacy, tf.compat.v1.train or Keras 3; "
            f"received {optimizer!r}."
        )
    return optimizer


def _is_newer_tf_keras(optimizer: Any) -> bool:
    """Whether it is of the kind that `tf.keras.optimizers` has held since TensorFlow 2.11."""
    is_newer = isinstance(optimizer, tf_keras.optimizers.Optimizer)
    return is_newer and not hasattr(optimizer, "get_updates")


def _config_of(optimizer: Any) -> dict[str, Any]:
    with tf_internals.eager():
        return dict(optimizer.get_config())


def _as_legacy(optimizer: Any, config: dict[str, Any]) -> Any:
    """The optimizer that the same call gave before 2.11, whose variables old checkpoints hold."""
    name = type(optimizer).__name__
    features = [key for key in _NEWER_FEATURES if config.pop(key, None)]
    is_stock = type(optimizer) is getattr(tf_keras.optimizers, name, None)
    if features or not is_stock or not hasattr(tf_keras.optimizers.legacy, name):
        raise UnsupportedError(
            "A tf-keras optimizer must have an equivalent in tf.keras.optimizers.legacy; "
            f"{' with '.join([name, *features])} has none. Use one from there, or from "
            "tf.compat.v1.train."
        )
    kept = {key: value for key, value in config.items() if key not in _NEWER_DETAILS}
    return getattr(tf_keras.optimizers.legacy, name).from_config(kept)
