"""Reads the images and labels in a TFRecord file, whichever of the usual schemas it has."""

import collections
import contextlib
import dataclasses
import functools
import gzip
import hashlib
import io
import itertools
import json
import math
import os
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from PIL import Image

from tpu_trainer.common import storage, tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.input.examples import NO_LABEL, Example, Pixels

HAS_CHANGED = "has changed while it was being read. Run this again."

_IMAGE_KEYS = ("image", "image/encoded", "image_raw")
_LABEL_KEYS = ("label", "target", "image/class/label", "class")
_ID_KEYS = ("image_name", "image_id", "image/filename", "image/file_name", "file_name", "id")
_FRAME_BYTES = 16  # A length, and a checksum each for it and the record.
_BLOCK_BYTES = 256 * 2**20  # More than a usual shard, and far more than a bucket's read-ahead.
_MOST_CURSORS = 4  # One in a bucket holds 64 MiB.


@dataclasses.dataclass(frozen=True)
class Schema:
    image: str
    label: str | None
    id: str | None
    raw_side: int | None  # Set if images are the raw bytes of an RGB square, channels first.


class Stamp(NamedTuple):
    """A file's size and times, which change when it is written or replaced."""

    size: int
    modified_ns: int  # In a bucket, the service sets it at each upload.
    # The ctime. On a disk, `cp -p` and `tar` can restore the mtime, but not this.
    changed_ns: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class RecordFile:
    """Everything that `scan` found in a file, except the images."""

    path: str
    stamp: Stamp
    digest: str  # Of its records.
    compression: str
    schema: Schema | None  # None if it is empty.
    # Where reading can start: a record's number and its byte offset. Gzip allows only (0, 0).
    blocks: Sequence[Sequence[int]]
    labels: NDArray[np.int64]
    ids: bytes  # A JSON list, which is parsed only if it is needed.

    def example(self, index: int) -> Example:
        name = f"{self.path}, record {index}"
        return Example(name, int(self.labels[index]), Record(self, index), self._ids[index])

    def image(self, index: int) -> bytes | Pixels:
        """Reads one image. Reading them in the file's order takes a single pass."""
        assert self.schema is not None
        features = _parse(self.path, _cursors.read(self, index))
        if _label_and_id(features, self.schema) != (self.labels[index], self._ids[index]):
            raise UsageError(f"{self.path} {HAS_CHANGED}")
        content = _value(features, self.schema.image)
        content, side = content if isinstance(content, bytes) else b"", self.schema.raw_side
        if side is None or len(content) != 3 * side * side:
            return content
        return np.frombuffer(content, np.uint8).reshape(3, side, side).transpose(1, 2, 0)

    @functools.cached_property
    def _ids(self) -> list[str]:
        return list(json.loads(self.ids))


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    """An example's `read`, which also says where the example is."""

    file: RecordFile
    index: int

    def __call__(self) -> bytes | Pixels:
        return self.file.image(self.index)

    def now(self) -> Callable[[], bytes | Pixels]:
        """Reads at once, and returns a `read` that any thread may call at any time."""
        content = self()
        return lambda: content


def stamp_of(path: str) -> Stamp:
    try:
        if not storage.is_local(path):
            return Stamp(*storage.stat(path))
        local = os.stat(path)  # gfile has only whole seconds.
    except (FileNotFoundError, tf.errors.NotFoundError):
        raise UsageError(
            f"A record file must be there; {path} has gone, or is a broken link. Restore or "
            "remove it."
        ) from None
    return Stamp(local.st_size, local.st_mtime_ns, local.st_ctime_ns)


def scan(path: str, stamp: Stamp) -> RecordFile:
    """Reads and verifies the whole file, and indexes its labels, ids and offsets."""
    compression, records = _open(path)
    schema, digest, offset, blocks = None, hashlib.sha256(), 0, [(0, 0)]
    labels, ids = [], []
    for index, record in enumerate(records):
        features = _parse(f"{path}, record {index}", record)
        schema = schema or _schema_of(path, features)
        label, identifier = _label_and_id(features, schema)
        labels.append(label)
        ids.append(identifier)
        digest.update(record)
        if not compression and offset - blocks[-1][1] >= _BLOCK_BYTES:
            blocks.append((index, offset))
        offset += len(record) + _FRAME_BYTES
    # TensorFlow takes a file that is cut within a record's header to have ended.
    if offset != (_unzipped_size(path) if compression else stamp.size):
        raise _damaged(path, offset)
    found = np.array(labels, np.int64), json.dumps(ids).encode()
    return RecordFile(path, stamp, digest.hexdigest(), compression, schema, blocks, *found)


def peek(path: str) -> Schema | None:
    """The schema of the file's first record, if it has one."""
    first = next(_open(path)[1], None)
    return None if first is None else _schema_of(path, _parse(path, first))


class _Cursors:
    """The files that were read last, each left open at its next record."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Two readers may go through one file together, one a little behind the other.
        self._open: collections.deque[tuple[RecordFile, int, Iterator[bytes]]]
        self._open = collections.deque(maxlen=_MOST_CURSORS)

    def read(self, file: RecordFile, index: int) -> bytes:
        with self._lock:
            behind = [each for each in self._open if each[0] is file and each[1] <= index]
            if behind:
                _, place, records = nearest = max(behind, key=lambda each: each[1])
                self._open.remove(nearest)
            else:
                place, records = 0, _records(file.path, file.compression)
            record = next(itertools.islice(records, index - place, None), None)
            if index + 1 < len(file.labels):
                self._open.append((file, index + 1, records))
        if record is None:
            raise UsageError(f"{file.path} {HAS_CHANGED}")
        return record


_cursors = _Cursors()


def _open(path: str) -> tuple[str, Iterator[bytes]]:
    """The file's compression and records. It tries uncompressed first, to save a download."""
    records = _records(path, "")
    try:
        return "", itertools.chain(list(itertools.islice(records, 1)), records)
    except UsageError:
        with tf.io.gfile.GFile(path, "rb") as file:
            if file.read(3) != b"\x1f\x8b\x08":
                raise
    return "GZIP", _records(path, "GZIP")


def _records(path: str, compression: str) -> Iterator[bytes]:
    offset = 0
    try:
        for record in tf_internals.read_records(path, compression):
            yield record
            offset += len(record) + _FRAME_BYTES
    except tf.errors.DataLossError:
        raise _damaged(path, offset) from None


def _unzipped_size(path: str) -> int | None:
    with (
        contextlib.suppress(gzip.BadGzipFile, EOFError, zlib.error),
        tf.io.gfile.GFile(path, "rb") as file,
        gzip.GzipFile(fileobj=file) as plain,
    ):
        return sum(map(len, iter(lambda: plain.read(2**20), b"")))
    return None


def _damaged(path: str, offset: int) -> UsageError:
    return UsageError(
        f"{path} must be a whole TFRecord file; it is damaged at offset {offset}. "
        "Copy or convert it again."
    )


def _label_and_id(features: Any, schema: Schema) -> tuple[int, str]:
    label, identifier = _value(features, schema.label), _value(features, schema.id)
    if isinstance(identifier, bytes):
        identifier = identifier.decode(errors="backslashreplace")
    return (
        label if isinstance(label, int) else NO_LABEL,
        "" if identifier is None else str(identifier),
    )


def _parse(name: str, record: bytes) -> Any:
    try:
        return tf.train.Example.FromString(record).features.feature
    except DecodeError:
        raise UsageError(f"Each record must be a tf.train.Example; {name} is not.") from None


def _value(features: Any, key: str | None) -> Any:
    """The feature's value, if it has exactly one."""
    kind = features[key].WhichOneof("kind") if key and key in features else None
    values: Sequence[Any] = getattr(features[key], kind).value if kind else ()
    return values[0] if len(values) == 1 else None


def _schema_of(path: str, features: Any) -> Schema:
    def first_of(keys: Sequence[str]) -> str | None:
        return next((key for key in keys if _value(features, key) is not None), None)

    image = first_of(_IMAGE_KEYS)
    content = _value(features, image)
    if image is None or not isinstance(content, bytes):
        raise UsageError(
            f"Each record must have an image's bytes under {' or '.join(_IMAGE_KEYS)}; those of "
            f"{path} have {', '.join(sorted(features))}. Rename the feature, or use other data."
        )
    side = math.isqrt(len(content) // 3)
    is_raw = side > 0 and len(content) == 3 * side * side and not _is_an_image_file(content)
    return Schema(image, first_of(_LABEL_KEYS), first_of(_ID_KEYS), side if is_raw else None)


def _is_an_image_file(content: bytes) -> bool:
    try:
        Image.open(io.BytesIO(content), formats=("JPEG", "PNG", "GIF", "BMP", "WEBP")).load()
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError):
        return False
    return True
