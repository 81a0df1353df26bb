"""Which of its CPU kernels TensorFlow uses. It decides once, as it loads."""

import os
import platform

PIN_VARIABLE = "TPU_TRAINER_DETERMINISTIC"

# The order of a sum then depends neither on the number of cores nor on which op ends first.
_PINNED = {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_NUM_INTRAOP_THREADS": "1", "TF_DETERMINISTIC_OPS": "1"}


def are_pinned() -> bool:
    return os.environ.get(PIN_VARIABLE, "").lower() not in ("", "0", "false")


def set_variables() -> None:
    """Call just before TensorFlow loads. The user's own variables win."""
    if are_pinned():
        os.environ.update(_PINNED | dict(os.environ))
    elif platform.machine() == "x86_64":
        # TensorFlow leaves oneDNN off on many AMD processors, where it speeds up convolutions too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
