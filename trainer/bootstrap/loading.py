"""Loads TensorFlow quietly, with the settings that it reads only once."""

import contextlib
import importlib
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable

from tpu_trainer.bootstrap import held_stderr, kernels, options, runtime
from tpu_trainer.common import garbage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger


def is_loaded() -> bool:
    return "tensorflow" in sys.modules


def load_tensorflow(device: str | None, spares_gpus: Callable[[], bool] = lambda: False) -> None:
    """Starts TensorFlow on one `device`, or else on all.

    `spares_gpus` says whether to leave the GPUs to another process. It is asked only if there are
    any and `device` is None, and may use TensorFlow to read files.
    """
    if is_loaded():
        _check_it_suits(device)
        return
    wants_noise = "TF_CPP_MIN_LOG_LEVEL" in os.environ and os.environ["TF_CPP_MIN_LOG_LEVEL"] < "2"
    os.environ["KERAS_BACKEND"] = "tensorflow"  # Whatever ~/.keras says, for other projects.
    runtime.prepare(may_hide_gpus=device is None)
    # Why libtpu did not load is logged as mere information. And if it aborts, systemd or
    # Kubernetes may end the process that holds its last words before they are written.
    is_quiet = not wants_noise and not runtime.chips_to_use()
    if is_quiet:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with held_stderr.held_back() if is_quiet else contextlib.nullcontext():
        tf = importlib.import_module("tensorflow")
        is_sparing = device is None and tf.config.list_physical_devices("GPU") and spares_gpus()
        if is_sparing:
            tf.config.set_visible_devices([], "GPU")
        elif device is not None:
            _show_only(device)
        tf.config.list_logical_devices()  # Starts the runtime, which has its own things to say.
    garbage.overlook_imports()
    if not wants_noise:
        tf.get_logger().setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", module=r"(tensorflow|keras|google)\b")
    if is_sparing:
        logger.info("Using the CPU, to leave the GPUs to the trainer. --device=GPU overrides that.")


def load_tensorflow_for_a_driver() -> None:
    """Ray Train imports it. No device is touched, and no setting is left for the workers."""
    with held_stderr.held_back():
        importlib.import_module("tensorflow")


def _check_it_suits(device: str | None) -> None:
    """For a TensorFlow that a notebook, or an earlier command, has loaded."""
    runtime.prepare()
    if options.current().deterministic and not kernels.were_pinned():
        logger.warning(
            "TensorFlow chose its kernels as it loaded, too early for --deterministic. For the "
            "same bits on any number of cores, start Python with TPU_TRAINER_DETERMINISTIC=1."
        )
    try:
        if device is not None:
            _show_only(device)
    except RuntimeError:
        raise UsageError(
            f"--device must be chosen before TensorFlow starts; received {device!r} after that. "
            "Use a new process."
        ) from None


def _show_only(device: str) -> None:
    config = importlib.import_module("tensorflow").config
    present = {
        each.name.removeprefix("/physical_device:"): each
        for kind in ("CPU", "GPU")
        for each in config.list_physical_devices(kind)
    }
    name = re.sub(r"^/?(DEVICE:)?", "", device.upper())
    chosen = present.get(name) or present.get(f"{name}:0")
    if chosen is None:
        raise UsageError(f"--device must be one of {', '.join(present)}; received {device!r}.")
    config.set_visible_devices([chosen] if chosen.device_type == "GPU" else [], "GPU")
    config.set_visible_devices([], "TPU")
