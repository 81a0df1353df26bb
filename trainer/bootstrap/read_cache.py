"""Turns off tensorflow-tpu's Cloud Storage read cache: 160 GiB, in blocks of 512 MiB.

With it, every record and checkpoint that was ever read stays in memory. TensorFlow reads these
variables once, as it is imported, so `deploy/install-tpu-vm.sh` also has Python call `turn_off`
as it starts. Keep this module quick to import.
"""

import os

SIZE_VARIABLE = "GCS_READ_CACHE_MAX_SIZE_MB"
BLOCK_VARIABLE = "GCS_READ_CACHE_BLOCK_SIZE_MB"
BLOCK_MB = 64  # The plain wheel's. With no cache, it is the buffer of each open file.


def turn_off() -> None:
    """The user's own variables win."""
    os.environ.setdefault(SIZE_VARIABLE, "0")
    if "GCS_READAHEAD_BUFFER_SIZE_BYTES" not in os.environ:  # An older name, which would lose.
        os.environ.setdefault(BLOCK_VARIABLE, str(BLOCK_MB))
