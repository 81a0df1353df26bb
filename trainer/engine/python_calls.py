"""Finds an input pipeline's calls into Python, both in its graph and while they are running."""

import os
import sys
import time
import traceback
from collections.abc import Set
from types import FrameType

from tpu_trainer.engine.ir.program import Program

_POLL_SECS = 0.005
_POLLS_TO_BE_IDLE = 4  # A single poll could fall between two calls.


def has_stateful_python(program: Program) -> bool:
    """Whether it has a generator, or a `py_func` that does not claim to be pure."""
    return any(node.op in ("PyFunc", "EagerPyFunc") for node in program.walk())


def running() -> set[FrameType]:
    """A frame for each generator or `py_func` that TensorFlow has called, and still waits for."""
    return {
        frame
        for top in sys._current_frames().values()  # noqa: SLF001 (it is documented)
        for frame, _ in traceback.walk_stack(top)
        if os.path.basename(frame.f_code.co_filename) == "script_ops.py"
    }


def blocked(secs: float, ignored: Set[FrameType]) -> set[FrameType]:
    """Waits up to `secs` for all calls to return. Returns those that spanned its second half."""
    started, idle_polls, lasting = time.monotonic(), 0, set[FrameType]()
    while idle_polls < _POLLS_TO_BE_IDLE:
        calls, waited = running() - ignored, time.monotonic() - started
        lasting = calls if waited < secs / 2 else lasting & calls
        if waited > secs:
            break
        idle_polls = 0 if calls else idle_polls + 1
        time.sleep(_POLL_SECS)
    return lasting
