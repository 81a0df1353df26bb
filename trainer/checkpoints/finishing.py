"""`finished.json`: says that the last `train` call ended by itself, and at which step."""

import dataclasses
import os
import time

from tpu_trainer.checkpoints.lease import SILENCE_SECS, ProcessId
from tpu_trainer.common import json_files, storage

FORMAT_VERSION = 1


def note_started(model_dir: str) -> None:
    storage.remove(_path(model_dir))


def note_finished(model_dir: str, step: int, *, early: bool) -> None:
    """`early` is for a call that a hook, a listener or the input's end stopped."""
    process = dataclasses.asdict(ProcessId.current())
    note = {"global_step": step, "early": early, "process": process, "time": time.time()}
    json_files.write(_path(model_dir), FORMAT_VERSION, note)


def final_step(model_dir: str, planned: int | None) -> int | None:
    """The step at which training ends, as far as anyone knows.

    Programs call `train` in loops, so the end of one call counts only once its process has gone.
    """
    note = json_files.read(
        _path(model_dir), FORMAT_VERSION, "global_step", "early", "process", "time"
    )
    if note is None or (planned is not None and not note["early"]):
        return planned
    process = ProcessId(**note["process"])
    is_running = process.pid != os.getpid() and process.is_running()
    if is_running is None:
        is_running = time.time() - note["time"] < 2 * SILENCE_SECS
    return planned if is_running else int(note["global_step"])


def _path(model_dir: str) -> str:
    return os.path.join(model_dir, "finished.json")
