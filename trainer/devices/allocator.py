"""Stops glibc from returning a step's memory to the kernel after every step."""

import ctypes
import functools
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@functools.cache
def keep_freed_memory() -> None:
    """Raises malloc's thresholds, unless the user has tuned them through the environment.

    By default each tensor over 128 kB is mapped, page-faulted and unmapped at every step.
    """
    is_tuned = any(
        name.startswith(("MALLOC_MMAP", "MALLOC_TRIM", "GLIBC_TUNABLES")) for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        library = ctypes.CDLL(None)
        library.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # The most that it allows.
        library.mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)
