"""Local temporary folders, for staging uploads, downloads and copies."""

import contextlib
import dataclasses
import json
import os
import pathlib
import tempfile
import time
import uuid
import weakref

from tpu_trainer.checkpoints.lease import ProcessId
from tpu_trainer.common import ownership, storage

_PREFIX = "tpu-trainer-scratch-"
_OWNER = ".owner"
_MOST_SECS_BESIDE_A_RUN = 7 * 24 * 3600


class Scratch:
    """A folder that lasts as long as this object. Those of dead processes are cleaned up.

    Args:
        parent: Where to create it, hidden, if files are to be linked or renamed. By default
            `TMPDIR`.
    """

    def __init__(self, parent: str | None = None) -> None:
        prefix = _PREFIX if parent is None else f".{_PREFIX}"
        place = pathlib.Path(tempfile.gettempdir() if parent is None else parent)
        for other in place.glob(f"{prefix}*"):
            # It may be another user's, or half made.
            with contextlib.suppress(ValueError, TypeError, *storage.ERRORS):
                if _is_abandoned(other / _OWNER, may_be_remote=parent is not None):
                    ownership.delete(str(other))
        root = place / f"{prefix}{uuid.uuid4().hex}"
        root.mkdir(0o700, parents=True)
        self.close = weakref.finalize(self, _delete, str(root.absolute()), os.getpid())
        (root / _OWNER).write_text(json.dumps(dataclasses.asdict(ProcessId.current())))
        self.folder = str(root / "files")
        os.mkdir(self.folder)

    def path_for(self, path: str) -> str:
        return os.path.join(self.folder, os.path.basename(path))


def _delete(root: str, pid: int) -> None:
    if pid == os.getpid():  # A forked child must leave it to its parent.
        with contextlib.suppress(*storage.ERRORS):
            ownership.delete(root)


def _is_abandoned(owner: pathlib.Path, may_be_remote: bool) -> bool:
    is_running = ProcessId(**json.loads(owner.read_text())).is_running()
    if is_running is None and may_be_remote:  # A preempted machine never comes back to clean up.
        return time.time() - owner.stat().st_mtime > _MOST_SECS_BESIDE_A_RUN
    return is_running is False
