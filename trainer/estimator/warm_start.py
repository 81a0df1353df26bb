"""Starting a new run from another run's weights."""

import os
from typing import Any, NamedTuple

import tensorflow as tf


class WarmStartSettings(NamedTuple):
    """Which variables to initialise from another checkpoint. Pass it as `warm_start_from`.

    It is used only while `model_dir` has no checkpoint of its own.

    Args:
        ckpt_to_initialize_from: A checkpoint's prefix, or a folder whose latest checkpoint is used.
        vars_to_warm_start: A regular expression, matched at the start of trainable variables'
            names. Or a list of such expressions, which also matches other variables, or a list of
            variables. None means only those in `var_name_to_vocab_info`.
        var_name_to_vocab_info: A `tf.compat.v1.train.VocabInfo` for each variable whose vocabulary
            has changed, by name.
        var_name_to_prev_var_name: The name in the checkpoint, for each variable that has been
            renamed.

    Example:
        settings = WarmStartSettings("runs/pretrained", vars_to_warm_start="encoder/.*")
    """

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
