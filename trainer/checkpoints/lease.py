"""A lock on a folder that needs only file writes and listings, so it works in a bucket.

A claimant writes its own claim file, and then looks for others. The holder rewrites its file every
few seconds as a heartbeat. A dead holder is detected when that stops, or at once if it was on this
machine.
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import socket
import threading
import time
import uuid
from typing import Any, Self

import psutil
import tensorflow as tf

from tpu_trainer.common import ownership, storage
from tpu_trainer.common.bucket_errors import BucketError
from tpu_trainer.common.errors import TrainerError, UsageError
from tpu_trainer.common.log import logger

HEARTBEAT_SECS = 5.0
SILENCE_SECS = 30.0
_PREFIX = ".lease-"
_CLAIM_BYTES = 512


class FolderInUseError(UsageError):
    pass


@dataclasses.dataclass(frozen=True)
class ProcessId:
    """Identifies a process across machines, containers and reboots."""

    host: str
    namespace: str  # Process numbers start again in each container, and after each boot.
    pid: int
    started: float

    @classmethod
    def current(cls) -> "ProcessId":
        try:
            boot = pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
            namespace = f"{boot} {os.readlink('/proc/self/ns/pid')}"
        except OSError:
            namespace = str(psutil.boot_time())
        return cls(socket.gethostname(), namespace, os.getpid(), _start_of(psutil.Process()))

    def is_running(self) -> bool | None:
        """Whether it is alive, or None if this process cannot tell."""
        here = ProcessId.current()
        if (self.host, self.namespace) != (here.host, here.namespace):
            return None
        try:
            process = psutil.Process(self.pid)
            is_same = abs(_start_of(process) - self.started) < 1
            return is_same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        except psutil.AccessDenied:
            return None


class Lease:
    """A re-entrant context manager that holds `folder`. `role` names the holder in messages."""

    def __init__(self, folder: str, role: str) -> None:
        self._folder = folder
        self._role = role
        self._depth = 0

    def __enter__(self) -> Self:
        if not self._depth:
            self._acquire()
        self._depth += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            self._released.set()
            self._heart.join()
            self._withdraw()

    def confirm(self) -> None:
        """Raises if the lease was lost, as it is when its holder is frozen for long enough."""
        if self._is_displaced():
            raise TrainerError(
                f"Another {self._role} took over {self._folder} while this one was not "
                "responding. Stopping, so that the two runs do not mix."
            )

    def _acquire(self) -> None:
        self._path = os.path.join(self._folder, _PREFIX + uuid.uuid4().hex)
        try:
            storage.make_folder(self._folder)
            self._write(holds=False)
            for rival in self._rivals():
                self._outlast(rival)
            # A bucket allows one write a second to a name, so there the first heartbeat does this.
            if not storage.in_bucket(self._folder):
                self._write(holds=True)
        except BaseException as error:
            self._withdraw()
            if isinstance(error, storage.ERRORS) and not isinstance(error, BucketError):
                raise TrainerError(
                    f"Could not write to {self._folder}: {storage.reason(error)}"
                ) from None
            raise
        self._released = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="lease", daemon=True)
        self._heart.start()

    def _outlast(self, rival: str) -> None:
        """Waits until `rival` is withdrawn or dead, or raises. Ties go to the first by name."""
        first = content = storage.read(rival)
        started, has_said = time.monotonic(), False
        while content is not None:
            claim = _parse(content)
            is_running = ProcessId(**claim["process"]).is_running() if claim else None
            silence = max(time.monotonic() - started, _age(rival, now=self._path))
            if is_running is False or (
                not is_running and content == first and silence > SILENCE_SECS
            ):
                ownership.delete(rival, _is_claim)
                return
            if (
                claim
                and (is_running or content != first)
                and (claim["holds"] or rival < self._path)
            ):
                process = claim["process"]
                raise FolderInUseError(
                    f"Only one {self._role} may use {self._folder}, and process {process['pid']} "
                    f"on {process['host']} has it. Stop that one, or use another model_dir."
                )
            if not is_running and not has_said:
                has_said = True
                logger.info(
                    "Waiting to see whether another %s still uses %s.", self._role, self._folder
                )
            time.sleep(HEARTBEAT_SECS / (5 if storage.in_bucket(rival) else 20))
            content = storage.read(rival)

    def _beat(self) -> None:
        secs = storage.SECS_BETWEEN_CHANGES if storage.in_bucket(self._folder) else HEARTBEAT_SECS
        while not self._released.wait(secs):
            secs = HEARTBEAT_SECS
            with contextlib.suppress(*storage.ERRORS):  # The next beat may get through.
                if not self._is_displaced():
                    self._write(holds=True)

    def _is_displaced(self) -> bool:
        claims = claims_on(self._folder)
        return bool(claims) and self._path not in claims

    def _write(self, holds: bool) -> None:
        claim = {
            "process": dataclasses.asdict(ProcessId.current()),
            "holds": holds,
            "beat": time.time(),
        }
        # Written in place, so that a crash leaves no draft; a reader that sees half of it reads
        # again. Padded to a fixed length, since TensorFlow cannot read an object that has just
        # shrunk.
        storage.write(self._path, json.dumps(claim).ljust(_CLAIM_BYTES))

    def _withdraw(self) -> None:
        with contextlib.suppress(*storage.ERRORS):
            ownership.delete(self._path)

    def _rivals(self) -> list[str]:
        return [path for path in claims_on(self._folder) if path != self._path]


def claims_on(folder: str) -> list[str]:
    """The paths of the claim files in `folder`, live or not."""
    paths = {name: os.path.join(folder, name) for name in storage.names_in(folder)}
    return [
        path
        for name, path in paths.items()
        if name.startswith(_PREFIX)
        and (ownership.has_token(name) or ownership.read(path, _is_claim))
    ]


def _is_claim(content: bytes) -> bool:
    return _parse(content) is not None


def _start_of(process: psutil.Process) -> float:
    # Since boot, which does not move when the clock is set.
    return float(process.create_time() - psutil.boot_time())


def _parse(content: bytes) -> dict[str, Any] | None:
    try:
        claim = json.loads(content)
        ProcessId(**claim["process"])
        return {"process": claim["process"], "holds": claim["holds"]}
    except (ValueError, TypeError, KeyError):
        return None


def _age(path: str, now: str) -> float:
    """The seconds from `path`'s mtime to that of the file `now`. Machines' clocks may differ."""
    try:
        return (storage.stat(now)[1] - storage.stat(path)[1]) / 1e9
    except tf.errors.NotFoundError:
        return 0
