"""`finished.json`: records that the last `train` call ended normally, and at which step."""

import dataclasses
import json
import os
import time
from typing import Any

from tpu_trainer.checkpoints.lease import SILENCE_SECS, ProcessId
from tpu_trainer.common import json_files, ownership
from tpu_trainer.common.log import logger

FORMAT_VERSION = 1
_KEYS = ("global_step", "early", "process", "time")


def note_started(model_dir: str) -> None:
    ownership.delete(_path(model_dir), _is_note)


def note_finished(model_dir: str, step: int, *, early: bool) -> None:
    """Writes the marker. `early` means that a hook, a listener or the end of input stopped it."""
    if not ownership.may_overwrite(_path(model_dir), _is_note):
        logger.warning(
            "tpu-trainer did not write %s, so it stays, and a sidecar will not learn from it that "
            "training has ended.",
            _path(model_dir),
        )
        return
    process = dataclasses.asdict(ProcessId.current())
    note = {"global_step": step, "early": early, "process": process, "time": time.time()}
    json_files.write(_path(model_dir), FORMAT_VERSION, note)


def finished_step(model_dir: str) -> int | None:
    note = _read(model_dir)
    return int(note["global_step"]) if note else None


def finish_time(model_dir: str) -> float | None:
    """By the trainer's clock, so it is good only for telling one ending from another."""
    note = _read(model_dir)
    return float(note["time"]) if note else None


def final_step(model_dir: str, planned: int | None) -> int | None:
    """The step at which training ends, as far as anyone knows.

    Programs call `train` in loops, so the end of one call counts only once its process has gone.
    """
    note = _read(model_dir)
    if note is None or (planned is not None and not note["early"]):
        return planned
    process = ProcessId(**note["process"])
    is_running = process.pid != os.getpid() and process.is_running()
    if is_running is None:
        is_running = time.time() - note["time"] < 2 * SILENCE_SECS
    return planned if is_running else int(note["global_step"])


def _read(model_dir: str) -> dict[str, Any] | None:
    content = ownership.read(_path(model_dir), _is_note)
    return json_files.parse(content, _path(model_dir), FORMAT_VERSION, *_KEYS) if content else None


def _is_note(content: bytes) -> bool:
    return json_files.is_ours(content) and "process" in json.loads(content)


def _path(model_dir: str) -> str:
    return os.path.join(model_dir, "finished.json")
