"""The runtime's options for a step, and those settings of a `session_config` that a GPU heeds."""

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger


def step_options(config: v1.ConfigProto | None, device_kind: str) -> v1.ConfigProto | None:
    """On a GPU, XLA's clustering and automatic mixed precision, as a `Session` applied them."""
    if device_kind == "CPU":
        return _quick_grappler()
    if config is None or device_kind != "GPU":
        return None
    options = v1.ConfigProto()
    asked, given = config.graph_options, options.graph_options
    given.optimizer_options.global_jit_level = asked.optimizer_options.global_jit_level
    given.rewrite_options.auto_mixed_precision = asked.rewrite_options.auto_mixed_precision
    return options


def _quick_grappler() -> v1.ConfigProto:
    """Halves its time, by leaving out a second round and the passes that serve GPUs."""
    options = v1.ConfigProto()
    rewrites = options.graph_options.rewrite_options
    rewrites.meta_optimizer_iterations = rewrites.ONE
    rewrites.memory_optimization = rewrites.NO_MEM_OPT
    rewrites.disable_tfg_optimizer = True
    return options


def configure_gpus(config: v1.ConfigProto | None) -> None:
    """Applies GPU visibility and memory options, which TensorFlow fixes when it starts."""
    if config is None:
        return
    try:
        _choose_gpus(config)
        _limit_memory(config.gpu_options)
    except RuntimeError:
        logger.warning(
            "session_config's gpu_options and device_count have no effect, since TensorFlow has "
            "already started with others. Make the estimator before running any op, or set "
            "CUDA_VISIBLE_DEVICES and TF_FORCE_GPU_ALLOW_GROWTH."
        )


def _choose_gpus(config: v1.ConfigProto) -> None:
    present, visible = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    chosen, listed = visible, config.gpu_options.visible_device_list
    if listed and present:
        numbers = [each.strip() for each in listed.split(",")]
        if not set(numbers) <= set(map(str, range(len(present)))):
            raise UsageError(
                f"visible_device_list must number some of the {len(present)} GPUs, from 0; "
                f"received {listed!r}."
            )
        chosen = [present[int(number)] for number in numbers]
    chosen = chosen[: config.device_count.get("GPU")]
    if chosen != visible:
        tf.config.set_visible_devices(chosen, "GPU")


def _limit_memory(options: v1.GPUOptions) -> None:
    gpus = tf.config.get_visible_devices("GPU")
    for gpu in gpus if options.allow_growth else ():
        if not tf.config.get_logical_device_configuration(gpu):  # That has a limit of its own.
            tf.config.experimental.set_memory_growth(gpu, True)
    if gpus and options.per_process_gpu_memory_fraction:
        tf_internals.set_gpu_memory_fraction(options.per_process_gpu_memory_fraction)
