"""Remembers what TFRecord files hold, so that a restart need not read them again.

An entry is trusted only while its file's stamp is the same. The index is a zip file in `model_dir`,
since the data's own folder may be read-only. It is only a cache, and may be deleted.
"""

import concurrent.futures
import dataclasses
import functools
import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from tpu_trainer.common import ownership, storage
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.input import record_files
from tpu_trainer.input.examples import Selection
from tpu_trainer.input.record_files import RecordFile, Schema, Stamp

FORMAT_VERSION = 1
_NAME = "record_index.zip"
_STAT_THREADS = 32
_SCAN_THREADS = 16  # Each file that is open in a bucket holds 64 MiB.
_WORTH_A_THREAD_BYTES = 2**14  # Below this record size, threads only contend for the GIL.
_WORTH_A_LINE_BYTES = 2**30

T = TypeVar("T")
Split = dict[str, RecordFile]  # By absolute path.


class RecordIndex:
    """Opens TFRecord files through the cache in `model_dir`. Without one, it scans them all."""

    def __init__(self, model_dir: str | None = None) -> None:
        self._model_dir = model_dir
        self._is_stale = False

    def examples(self, paths: Sequence[str]) -> Selection[RecordFile]:
        """The examples in one split's files. Only new or changed files are read."""
        keys = list(map(_absolute, paths))
        related = [split for split in self._splits if not split.keys().isdisjoint(keys)]
        earlier = {key: file for split in related for key, file in split.items()}
        now: Split = {}
        unread: dict[str, Stamp] = {}
        stamps = _map(record_files.stamp_of, paths, 1 if _are_local(paths) else _STAT_THREADS)
        for key, path, stamp in zip(keys, paths, stamps, strict=True):
            if key in earlier and earlier[key].stamp == stamp:
                now[key] = dataclasses.replace(earlier[key], path=path)
            else:
                unread[path] = stamp
        now |= {_absolute(file.path): file for file in _scan(unread)}
        if unread or now.keys() != earlier.keys():
            _warn_of_changes(earlier, now)
            self._splits[:] = [split for split in self._splits if split not in related] + [now]
            self._is_stale = True
        return Selection([now[key] for key in keys])

    def schema(self, path: str) -> Schema | None:
        key = _absolute(path)
        known = next((split[key] for split in self._splits if key in split), None)
        if known and known.stamp == record_files.stamp_of(path):
            return known.schema
        return record_files.peek(path)

    def save(self, model_dir: str) -> None:
        """Writes the index, if it has changed."""
        path = os.path.join(model_dir, _NAME)
        # A zip file starts with a header of 30 bytes, and the name of its first member.
        if self._is_stale and ownership.may_overwrite(path, lambda c: c[30:40] == b"files.json"):
            storage.replace(path, _serialize(self._splits))
            self._is_stale = False

    @functools.cached_property
    def _splits(self) -> list[Split]:
        content = self._model_dir and storage.read(os.path.join(self._model_dir, _NAME))
        return _parse(content) if content else []


def _absolute(path: str) -> str:
    return os.path.abspath(path) if storage.is_local(path) else path


def _are_local(paths: Sequence[str]) -> bool:
    return all(map(storage.is_local, paths))


def _map(function: Callable[[str], T], paths: Sequence[str], threads: int) -> Iterator[T]:
    if threads == 1:
        yield from map(function, paths)
        return
    pool = concurrent.futures.ThreadPoolExecutor(threads)
    try:
        yield from pool.map(function, paths)
    finally:  # An error or a signal does not wait for the files that are yet to begin.
        pool.shutdown(wait=False, cancel_futures=True)


def _scan(stamps: dict[str, Stamp]) -> list[RecordFile]:
    def scan(path: str) -> RecordFile:
        return record_files.scan(path, stamps[path])

    if not stamps:
        return []
    if (size := sum(stamp.size for stamp in stamps.values())) > _WORTH_A_LINE_BYTES:
        logger.info("Reading %.1f GB of records, to count and check them.", size / 1e9)
    first, *rest = stamps
    file = scan(first)
    has_small_records = file.stamp.size < len(file.labels) * _WORTH_A_THREAD_BYTES
    return [file, *_map(scan, rest, 1 if has_small_records and _are_local(rest) else _SCAN_THREADS)]


def _warn_of_changes(earlier: Split, now: Split) -> None:
    changes = [
        *(f"{key} is new" for key in now if key not in earlier),
        *(f"{key} has gone" for key in earlier if key not in now),
        *(f"{k} differs" for k in now if k in earlier and now[k].digest != earlier[k].digest),
    ]
    if earlier and changes:
        logger.warning(
            "The data has changed since this run last started: %s. Training's order changes with "
            "it, and images that are held out or sliced for evaluation may have been trained on.",
            some_of(changes, 3),
        )


def _serialize(splits: Sequence[Split]) -> bytes:
    def describe(file: RecordFile) -> dict[str, Any]:
        return {
            "stamp": file.stamp,
            "digest": file.digest,
            "compression": file.compression,
            "schema": file.schema and dataclasses.asdict(file.schema),
            "blocks": file.blocks,
            "count": len(file.labels),
        }

    files = [file for split in splits for file in split.values()]
    described = [{key: describe(file) for key, file in split.items()} for split in splits]
    written = io.BytesIO()
    with zipfile.ZipFile(written, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        head = {"format_version": FORMAT_VERSION, "splits": described}
        archive.writestr("files.json", json.dumps(head))
        archive.writestr("labels", b"".join(file.labels.astype("<i8").tobytes() for file in files))
        archive.writestr("ids.jsonl", b"\n".join(file.ids for file in files))
    return written.getvalue()


def _parse(content: bytes) -> list[Split]:
    """Parses an index. A damaged one, or one of another version, is treated as empty."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            head = json.loads(archive.read("files.json"))
            if head["format_version"] != FORMAT_VERSION:
                return []
            labels, ids = io.BytesIO(archive.read("labels")), io.BytesIO(archive.read("ids.jsonl"))
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError):
        return []

    def restore(path: str, entry: dict[str, Any]) -> RecordFile:
        return RecordFile(
            path=path,
            stamp=Stamp(*entry["stamp"]),
            digest=entry["digest"],
            compression=entry["compression"],
            schema=entry["schema"] and Schema(**entry["schema"]),
            blocks=entry["blocks"],
            labels=np.frombuffer(labels.read(8 * entry["count"]), "<i8"),
            ids=ids.readline().rstrip(),
        )

    return [{key: restore(key, entry) for key, entry in split.items()} for split in head["splits"]]
