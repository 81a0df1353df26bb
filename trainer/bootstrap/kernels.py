"""Which of its CPU kernels TensorFlow uses. It decides once, as it loads."""

import functools
import os
import pathlib
import platform

from tpu_trainer.bootstrap import options

# The order of a sum then depends neither on the number of cores nor on which op ends first.
_PINNED = {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_NUM_INTRAOP_THREADS": "1", "TF_DETERMINISTIC_OPS": "1"}

_were_pinned = False


def were_pinned() -> bool:
    """Whether TensorFlow was loaded with its deterministic kernels."""
    return _were_pinned or _PINNED.items() <= os.environ.items()


def set_variables() -> None:
    """Call just before TensorFlow loads. The user's own variables win."""
    global _were_pinned
    _were_pinned = options.current().deterministic
    if _were_pinned:
        os.environ.update(_PINNED | dict(os.environ))
    elif platform.machine() == "x86_64":
        # TensorFlow leaves oneDNN off on many AMD processors, where it speeds up convolutions too.
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def have_bfloat16() -> bool:
    """Whether oneDNN has instructions for it here. Emulated, it is slower than float32."""
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0":
        return False
    return not _processor_features().isdisjoint({"avx512_bf16", "amx_bf16"})


def are_onednn_avx2() -> bool:
    """Whether they are oneDNN's for AVX2, rather than its AVX-512 ones or Eigen's."""
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "1":
        return False
    return _processor_features() & {"avx2", "avx512f"} == {"avx2"}


@functools.cache
def _processor_features() -> frozenset[str]:
    described = pathlib.Path("/proc/cpuinfo")
    return frozenset(described.read_text().split() if described.exists() else ())
