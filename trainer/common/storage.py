"""File operations that are safe on a local disk and in Cloud Storage.

A bucket has no folders, renames or appends, and takes one change a second to a name. `tf.io.gfile`
hides some of its failures: `listdir`, `isdir` and `walk` take any error to mean that nothing is
there, and `read` stops at a size that may be 5 s old. Here a failed request is a `BucketError`.
"""

import contextlib
import io
import os
import re
import threading
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, TypeVar

import tensorflow as tf

from tpu_trainer.common import background, bucket_errors, tf_internals
from tpu_trainer.common.errors import UsageError

T = TypeVar("T")

# What a failed read or write raises, through gfile or not.
ERRORS = (tf.errors.OpError, OSError, bucket_errors.BucketError)

SECS_BETWEEN_CHANGES = 1.0
_MOST_AT_ONCE = 8
_MOST_BYTES_IN_MEMORY = 2**26
# Larger than any cache block. For a smaller read, TensorFlow first zeroes a whole block of up to
# 512 MiB.
_BYTES_PER_REQUEST = 2**29 + 1
_BYTES_PER_CHUNK = 2**20
_DRAFT = ".tpu-trainer-draft-"

_changed_at: dict[str, float] = {}
_changed_at_lock = threading.Lock()


def is_local(path: str) -> bool:
    return "://" not in path


def in_bucket(path: str) -> bool:
    return path.startswith("gs://")


def names_in(folder: str) -> list[str]:
    """The sorted names in `folder`, or none if it does not exist."""
    if in_bucket(folder):
        return sorted({name.rstrip("/") for name in _listing(folder)})
    try:
        return sorted(name.rstrip("/") for name in tf.io.gfile.listdir(folder))
    except tf.errors.NotFoundError:
        return []


def entries_in(folder: str) -> dict[str, bool]:
    """Maps each name in `folder`, sorted, to whether it is a folder. A file has no entries."""
    if in_bucket(folder):
        return dict(sorted((name.rstrip("/"), name.endswith("/")) for name in _listing(folder)))
    names = names_in(folder) if is_folder(folder) else []
    return {name: is_folder(os.path.join(folder, name)) for name in names}


def exists(path: str) -> bool:
    """Whether `path` exists now. In a bucket, `gfile.exists` caches its answer for 5 s."""
    if not in_bucket(path):
        return bool(tf.io.gfile.exists(path))
    if _is_whole_bucket(path):
        return is_folder(path)
    folder, name = os.path.split(path.rstrip("/"))
    return name in names_in(folder)


def is_folder(path: str) -> bool:
    if not in_bucket(path):
        return bool(tf.io.gfile.isdir(path))
    if _is_whole_bucket(path):  # Asking about the bucket itself would take another permission.
        _listing(path)
        return True
    with _requesting(path):
        return tf_internals.is_directory(path)


def stat(path: str) -> tuple[int, int]:
    """The size, and the mtime in nanoseconds. A bucket's answer may be 5 s old."""
    with _requesting(path):
        found = tf.io.gfile.stat(path)
    return found.length, found.mtime_nsec


def glob(pattern: str) -> list[str]:
    with _requesting(pattern):
        return sorted(tf.io.gfile.glob(pattern))


def files_under(folder: str) -> list[str]:
    if in_bucket(folder):
        return [path for path in _objects_under(folder) if not path.endswith("/")]
    walked = tf.io.gfile.walk(folder)
    return sorted(os.path.join(parent, name) for parent, _, names in walked for name in names)


def make_folder(folder: str) -> None:
    """Creates `folder`, except in a bucket, where that would need `storage.buckets.get`."""
    if not in_bucket(folder):
        tf.io.gfile.makedirs(folder or ".")


def read(path: str) -> bytes | None:
    """The content of `path`, or None if it does not exist."""
    try:
        if in_bucket(path):
            content = io.BytesIO()
            _download(path, content)
            return content.getvalue()
        with tf.io.gfile.GFile(path, "rb") as file:
            return bytes(file.read())
    except tf.errors.NotFoundError:
        return None


def write(path: str, content: bytes | str) -> None:
    if in_bucket(path):
        with _changing(path):
            tf_internals.write_file(path, content)
    else:
        with tf.io.gfile.GFile(path, "wb") as file:
            file.write(content)


def draft_in(folder: str) -> str:
    """A new hidden path in `folder`, for a file or folder that is still being written."""
    return os.path.join(folder, _DRAFT + uuid.uuid4().hex)


def is_draft(name: str) -> bool:
    return bool(re.fullmatch(re.escape(_DRAFT) + "[0-9a-f]{32}", name))


def replace(path: str, content: bytes | str) -> None:
    """Writes atomically: a reader sees the old content or the new, never part of either."""
    if not is_local(path):  # An object appears whole, when its upload ends.
        write(path, content)
        return
    draft = draft_in(os.path.dirname(path))
    try:
        write(draft, content)
        make_durable(draft)
        tf.io.gfile.rename(draft, path, overwrite=True)
    finally:
        remove(draft)


def copy(source: str, destination: str) -> None:
    """Copies one file, overwriting `destination`. TensorFlow has no server-side copy."""
    if in_bucket(source) and is_local(destination):
        with open(destination, "wb") as file:
            _download(source, file)
    elif (
        is_local(source)
        and in_bucket(destination)
        and os.path.getsize(source) <= _MOST_BYTES_IN_MEMORY
    ):
        with open(source, "rb") as file:  # Half the requests of `gfile.copy`.
            write(destination, file.read())
    else:
        with _changing(destination):
            tf.io.gfile.copy(source, destination, overwrite=True)


def move(source: str, destination: str) -> None:
    with _changing(source):
        tf.io.gfile.rename(source, destination)


def make_durable(path: str) -> None:
    """Flushes a local file to disk. A preempted machine loses its page cache."""
    if is_local(path):
        descriptor = os.open(path, os.O_RDWR)  # Windows flushes no file that is open to read.
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: str) -> None:
    """Removes a file or folder, whoever wrote it. Callers should use `ownership.delete`."""
    if in_bucket(path):
        if not _delete(path):
            for_each(_delete, [*_objects_under(path), os.path.join(path, "")])
        return
    try:
        tf.io.gfile.remove(path)
    except tf.errors.OpError as error:
        if tf.io.gfile.isdir(path):
            tf.io.gfile.rmtree(path)
        elif not isinstance(error, tf.errors.NotFoundError):
            raise


def remove_if_empty(folder: str) -> None:
    if is_local(folder):
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def for_each(function: Callable[[str], T], paths: Sequence[str]) -> list[T]:
    """Maps `function` over `paths`, in parallel if they are in a bucket."""
    if len(paths) > 1 and any(map(in_bucket, paths)):
        return background.map_in_threads(function, paths, _MOST_AT_ONCE)
    return [function(path) for path in paths]


def pack(folder: str) -> str:
    """Writes the folder's contents as a zip file beside it, and returns that file's path."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in files_under(folder):
            archive.writestr(path.removeprefix(folder).lstrip("/"), read(path) or b"")
    if exists(f"{folder}.zip"):
        raise UsageError(f"Packing overwrites nothing, and {folder}.zip is taken. Export again.")
    replace(f"{folder}.zip", packed.getvalue())
    return f"{folder}.zip"


def reason(error: BaseException) -> str:
    """The first line of `error`'s message."""
    return str(getattr(error, "message", error)).strip().partition("\n")[0]


def _is_whole_bucket(path: str) -> bool:
    return "/" not in path.removeprefix("gs://").rstrip("/")


def _listing(folder: str) -> list[str]:
    """A subfolder's name ends in a slash."""
    with _requesting(folder):
        return tf_internals.list_directory(folder)


def _objects_under(folder: str) -> list[str]:
    """Every object under `folder`, including the empty ones that some tools use as folders."""
    found = []
    for name in _listing(folder):
        found.append(path := f"{folder.rstrip('/')}/{name}")
        if name.endswith("/") and name != "/":
            found += _objects_under(path)
    return sorted(found)


def _download(path: str, file: BinaryIO) -> None:
    """Reads until the object ends, whatever size TensorFlow remembers for it."""
    deadline = time.monotonic() + float(os.environ.get("GCS_STAT_CACHE_MAX_AGE", 5)) + 1
    while True:
        try:
            with _requesting(path):
                file.writelines(
                    tf_internals.read_chunks(path, _BYTES_PER_REQUEST, _BYTES_PER_CHUNK)
                )
            return
        except tf.errors.InternalError as error:
            # It has been replaced by a shorter one, and TensorFlow has yet to forget the old size.
            if "inconsistent" not in error.message or time.monotonic() > deadline:
                raise
        file.seek(0)
        file.truncate()
        time.sleep(0.5)


def _delete(path: str) -> bool:
    """Returns whether there was such an object."""
    try:
        with _changing(path):
            tf.io.gfile.remove(path)
    except tf.errors.NotFoundError:
        return False
    return True


@contextlib.contextmanager
def _requesting(path: str) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if explained := bucket_errors.from_message(error.message, path):
            raise explained from None
        raise


@contextlib.contextmanager
def _changing(path: str) -> Iterator[None]:
    """Spaces writes to one object a second apart. Being rate-limited would cost up to 2 s."""
    time.sleep(max(0, _changed_at.get(path, -1e9) + SECS_BETWEEN_CHANGES - time.monotonic()))
    with _requesting(path):
        yield
    if in_bucket(path):
        with _changed_at_lock:
            now = time.monotonic()
            for old in [key for key, at in _changed_at.items() if now - at > SECS_BETWEEN_CHANGES]:
                del _changed_at[old]
            _changed_at[path] = now
