"""Holds back what a library writes to standard error, and shows it if the library fails."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator

from tpu_trainer.common.errors import TrainerError

# Another process does the holding, because an abort runs none of this one's code.
_HOLDER = "import sys; sys.stderr.buffer.write(sys.stdin.buffer.read())"
_PATIENCE_SECS = 10


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """The text appears if the process dies in the block, or it raises an error that is not ours."""
    sys.stderr.flush()
    holder = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _HOLDER],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        start_new_session=True,  # Out of Ctrl-C's reach.
    )
    assert holder.stdin is not None
    original, has_failed = os.dup(2), False
    os.dup2(holder.stdin.fileno(), 2)
    try:
        yield
    except Exception as error:
        has_failed = not isinstance(error, TrainerError)
        raise
    finally:
        sys.stderr.flush()
        os.dup2(original, 2)
        os.close(original)
        if has_failed:
            holder.stdin.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                holder.wait(_PATIENCE_SECS)
        holder.kill()
        holder.wait()
        holder.stdin.close()
