"""Starting a new run from another run's weights."""

import os
from typing import Any, NamedTuple

import tensorflow as tf


class WarmStartSettings(NamedTuple):
    """The arguments of `tf.compat.v1.train.warm_start`. Unused once there is a checkpoint."""

    ckpt_to_initialize_from: str
    vars_to_warm_start: Any = ".*"
    var_name_to_vocab_info: dict[str, Any] | None = None
    var_name_to_prev_var_name: dict[str, str] | None = None


def warm_start_settings(source: Any) -> WarmStartSettings | None:
    """Accepts settings, or the path of a checkpoint, a `model_dir` or a SavedModel."""
    if source is None or isinstance(source, WarmStartSettings):
        return source
    if not isinstance(source, str | bytes | os.PathLike):
        raise ValueError(
            f"warm_start_from must be a path or WarmStartSettings; received {source!r}."
        )
    path = os.fsdecode(source)
    in_saved_model = os.path.join(path, "variables", "variables")
    return WarmStartSettings(
        in_saved_model if tf.io.gfile.exists(in_saved_model + ".index") else path
    )
