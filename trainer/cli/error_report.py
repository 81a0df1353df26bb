"""How the process reports an error."""

import os
import sys
import types

from tpu_trainer.common import bucket_errors
from tpu_trainer.common.errors import TrainerError, TransientError, UnreachableError, UsageError
from tpu_trainer.launch import supervisor

_OUR_FRAMES = (
    "runpy",
    "contextlib",
    "tpu_trainer.cli",
    "tpu_trainer.common",
    "tpu_trainer.launch.on_ray",
    "tpu_trainer.legacy.source_check",
    "tpu_trainer.bootstrap",
    "tpu_trainer.preflight",
    "tpu_trainer.experiment",
    "tpu_trainer.legacy.launcher",
    "tpu_trainer.legacy.magics",
    "tpu_trainer.legacy.notebook",
    "tpu_trainer.legacy.installer",
)


def report(error: Exception, *, from_a_program: bool) -> int:
    """Prints the error so that its first and last lines name the cause. Returns the status."""
    if failed_request := bucket_errors.behind(error):
        error, from_a_program = failed_request, False
    frames = error.__traceback__
    while frames and _is_ours(frames) and (from_a_program or frames.tb_next):
        frames = frames.tb_next
    if isinstance(error, TransientError | UnreachableError):
        print(f"tpu-trainer: error: {error}", file=sys.stderr)
        may_return = isinstance(error, TransientError) or supervisor.is_a_restart()
        return TransientError.STATUS if may_return else 1
    if isinstance(error, TrainerError) and not (from_a_program and frames):
        print(f"tpu-trainer: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    # AutoGraph opens with where the error was, and closes with what it was.
    cause = lines[-1] if lines[0] == "in user code:" else f"{type(error).__name__}: {lines[0]}"
    print(f"tpu-trainer: error: {cause}", file=sys.stderr)
    sys.excepthook(type(error), error.with_traceback(frames), frames)
    if len(lines) > 1:
        print(f"tpu-trainer: error: {cause}", file=sys.stderr)
    return 1


def leave(status: int) -> int:
    """A worker that has failed exits at once, since tidying up would wait for the others."""
    if supervisor.is_supervised():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    return status


def _is_ours(frames: types.TracebackType) -> bool:
    return str(frames.tb_frame.f_globals.get("__name__", "")).startswith(_OUR_FRAMES)
