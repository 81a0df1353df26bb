"""Records the size, time and checksum of a pipeline's files, to detect changes after a restart."""

import dataclasses
import hashlib
import os
import zlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

from tpu_trainer.common import background, storage
from tpu_trainer.common.errors import TransientError
from tpu_trainer.engine.input_state.file_names import FileNames

_MOST_FILES = 1024
# Each remote file costs a request. Files with no checksums are exempt from this limit.
_MOST_REMOTE_FILES = 32
_MOST_BYTES = 2**25  # The total read for checksums, over all files.
_PLACES = 4  # A file too large to read whole is sampled at this many offsets.
_THREADS = 8


class Stamp(NamedTuple):
    size: int
    written_nsecs: int
    # Set for local files: a new machine's copy of the same data has a different mtime.
    checksum: int | None = None
    is_read_whole: bool = False


@dataclasses.dataclass(frozen=True)
class FileStamps:
    count: int
    names_digest: str
    # By path, for a sample of the files if there are many. None for an unreadable file.
    stamps: Mapping[str, Stamp | None]

    @classmethod
    def of(cls, names: FileNames) -> Self:
        remote = {name for name in names.every if not storage.is_local(name)}
        local = {
            *_spread(names.streamed - remote, _MOST_FILES),
            *_spread(names.every - names.streamed - remote, _MOST_FILES),
        }
        chosen = sorted(
            {
                *local,
                *_spread(names.unchecked & remote, _MOST_FILES),
                *_spread(remote - names.unchecked, _MOST_REMOTE_FILES),
            }
        )
        most_bytes = _MOST_BYTES // max(len(local), 1)
        stamps = background.map_in_threads(lambda path: _stamp(path, most_bytes), chosen, _THREADS)
        digest = hashlib.sha256(b"\0".join(map(os.fsencode, sorted(names.every))))
        return cls(len(names.every), digest.hexdigest(), dict(zip(chosen, stamps, strict=True)))

    @classmethod
    def from_notes(cls, notes: Mapping[str, Any]) -> Self:
        stamps = {path: stamp and Stamp(*stamp) for path, stamp in notes["stamps"].items()}
        return cls(notes["count"], notes["names_digest"], stamps)

    def as_notes(self) -> dict[str, Any]:
        return dict(vars(self))

    def change_since(self, before: Self) -> str | None:
        """Describes a change since `before`, or returns None if none was detected."""
        if self.names_digest != before.names_digest:
            if len(self.stamps) < self.count or len(before.stamps) < before.count:
                return f"it had {before.count:,} files, and now has another {self.count:,}"
            if gone := before.stamps.keys() - self.stamps.keys():
                return f"{min(gone)} is gone"
            return f"{min(self.stamps.keys() - before.stamps.keys())} is new"
        for path, now in self.stamps.items():
            then = before.stamps.get(path, now)
            if now is None or then is None:
                if now != then:
                    return f"{path} is {'new' if now else 'gone'}"
            elif _content(now) != _content(then):
                return f"{path} has been rewritten"
        return None

    def vouches_for(self, paths: Collection[str], before: Self) -> bool:
        """Whether `paths` were checked thoroughly enough to be sure that they are unchanged."""
        for path in paths:
            now, then = self.stamps.get(path), before.stamps.get(path)
            if now is None or then is None or (now != then and not now.is_read_whole):
                return False
        return True


def _content(stamp: Stamp) -> tuple[int, int]:
    return stamp.size, stamp.written_nsecs if stamp.checksum is None else stamp.checksum


def _spread(names: Collection[str], most: int) -> list[str]:
    return sorted(names)[:: -(-len(names) // most) or 1]


def _stamp(path: str, most_bytes: int) -> Stamp | None:
    try:
        if not storage.is_local(path):
            return Stamp(*storage.stat(path))
        if os.path.isdir(path):  # A saved dataset.
            stats = [os.stat(each) for each in storage.files_under(path)]
            return Stamp(sum(s.st_size for s in stats), max(s.st_mtime_ns for s in stats))
        return _local_stamp(path, most_bytes) if os.path.isfile(path) else None
    except TransientError:
        raise
    except (*storage.ERRORS, ValueError):
        return None


def _local_stamp(path: str, most_bytes: int) -> Stamp:
    with open(path, "rb") as file:
        stat = os.fstat(file.fileno())
        if stat.st_size <= most_bytes:
            return Stamp(stat.st_size, stat.st_mtime_ns, zlib.crc32(file.read()), True)
        checksum, block = 0, most_bytes // _PLACES
        for place in range(_PLACES):
            file.seek((stat.st_size - block) * place // (_PLACES - 1))
            checksum = zlib.crc32(file.read(block), checksum)
        return Stamp(stat.st_size, stat.st_mtime_ns, checksum)
