"""Reads the images and labels in a TFRecord file, whichever of the usual schemas it has."""

import contextlib
import dataclasses
import gzip
import io
import itertools
import math
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from PIL import Image

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.input.examples import NO_LABEL, Example, Pixels

_IMAGE_KEYS = ("image", "image/encoded", "image_raw")
_LABEL_KEYS = ("label", "target", "image/class/label", "class")
_ID_KEYS = ("image_name", "image_id", "image/filename", "image/file_name", "file_name", "id")
_FRAME_BYTES = 16  # A length, and a checksum each for it and the record.


@dataclasses.dataclass(frozen=True)
class Schema:
    image: str
    label: str | None
    id: str | None
    raw_side: int | None  # Set if images are the raw bytes of an RGB square, channels first.


class RecordFile:
    """Holds no images. Reading them in the file's order costs one pass."""

    def __init__(self, path: str) -> None:
        self.path = path
        with tf.io.gfile.GFile(path, "rb") as file:
            # A plain file starts so only if its first record has one certain length.
            self.compression = "GZIP" if file.read(3) == b"\x1f\x8b\x08" else ""
        self.count = 0
        first = next(self._records(), None)
        self.schema = _schema_of(path, _parse(path, first)) if first is not None else None
        self._lock = threading.Lock()
        # Two readers may go through it together, one a little behind the other.
        self._cursors: list[tuple[int, Iterator[bytes]]] = []

    def examples(self) -> list[Example]:
        """Reads the whole file, which also checks it."""
        examples = []
        for index, record in enumerate(self._records()):
            assert self.schema is not None
            name = f"{self.path}, record {index}"
            features = _parse(name, record)
            label = _value(features, self.schema.label)
            identifier = _value(features, self.schema.id)
            if isinstance(identifier, bytes):
                identifier = identifier.decode(errors="backslashreplace")
            examples.append(
                Example(
                    name,
                    label if isinstance(label, int) else NO_LABEL,
                    Record(self, index),
                    "" if identifier is None else str(identifier),
                )
            )
        self.count = len(examples)
        return examples

    def image(self, index: int) -> bytes | Pixels:
        assert self.schema is not None
        with self._lock:
            behind = [cursor for cursor in self._cursors if cursor[0] <= index]
            place, records = max(behind, key=lambda each: each[0], default=(0, None))
            self._cursors = [cursor for cursor in self._cursors if cursor[1] is not records][-1:]
            records = records or self._records()
            record = next(itertools.islice(records, index - place, None), None)
            if index + 1 < self.count:
                self._cursors.append((index + 1, records))
        if record is None:
            raise UsageError(f"{self.path} has changed while it was being read. Run this again.")
        content = _value(_parse(self.path, record), self.schema.image)
        content, side = content if isinstance(content, bytes) else b"", self.schema.raw_side
        if side is None or len(content) != 3 * side * side:
            return content
        return np.frombuffer(content, np.uint8).reshape(3, side, side).transpose(1, 2, 0)

    def _records(self) -> Iterator[bytes]:
        offset = 0
        with contextlib.suppress(tf.errors.DataLossError):
            for record in tf_internals.read_records(self.path, self.compression):
                yield record
                offset += len(record) + _FRAME_BYTES
        # TensorFlow takes a file that is cut within a record's header to have ended.
        if offset != self._length():
            raise UsageError(
                f"{self.path} must be a whole TFRecord file; it is damaged at offset {offset}. "
                "Copy or convert it again."
            )

    def _length(self) -> int | None:
        if not self.compression:
            return int(tf.io.gfile.stat(self.path).length)
        try:
            with tf.io.gfile.GFile(self.path, "rb") as file, gzip.GzipFile(fileobj=file) as plain:
                return sum(map(len, iter(lambda: plain.read(2**20), b"")))
        except (OSError, EOFError, zlib.error):
            return None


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
