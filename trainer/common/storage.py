"""File operations that are safe on a local disk and on Cloud Storage, which cannot rename."""

import io
import os
import uuid
import zipfile

import tensorflow as tf

# What a failed read or write raises, through gfile or not.
ERRORS = (tf.errors.OpError, OSError)


def is_local(path: str) -> bool:
    return "://" not in path


def names_in(folder: str) -> list[str]:
    """Sorted. A folder that does not exist is empty."""
    try:
        return sorted(name.rstrip("/") for name in tf.io.gfile.listdir(folder))
    except tf.errors.NotFoundError:
        return []


def read(path: str) -> bytes | None:
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            return bytes(file.read())
    except tf.errors.NotFoundError:
        return None


def write(path: str, content: bytes | str) -> None:
    with tf.io.gfile.GFile(path, "wb") as file:
        file.write(content)


def replace(path: str, content: bytes | str) -> None:
    """A reader sees the old content or the new, never a part of either."""
    if not is_local(path):  # An object appears whole, when its upload ends.
        write(path, content)
        return
    draft = f"{path}.{uuid.uuid4().hex}.partial"
    try:
        write(draft, content)
        make_durable(draft)
        tf.io.gfile.rename(draft, path, overwrite=True)
    finally:
        remove(draft)


def make_durable(path: str) -> None:
    """A machine that is taken away loses what its kernel had not yet written."""
    if is_local(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(path: str) -> None:
    """Removes a file or a folder, if it is there."""
    try:
        tf.io.gfile.remove(path)
    except tf.errors.OpError as error:
        if tf.io.gfile.isdir(path):
            tf.io.gfile.rmtree(path)
        elif not isinstance(error, tf.errors.NotFoundError):
            raise


def files_under(folder: str) -> list[str]:
    walked = tf.io.gfile.walk(folder)
    return sorted(os.path.join(parent, name) for parent, _, names in walked for name in names)


def pack(folder: str) -> str:
    """Writes the folder's contents as a zip file beside it, and returns that file's path."""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in files_under(folder):
            archive.writestr(path.removeprefix(folder).lstrip("/"), read(path) or b"")
    replace(f"{folder}.zip", packed.getvalue())
    return f"{folder}.zip"


def reason(error: BaseException) -> str:
    return str(getattr(error, "message", error)).strip().partition("\n")[0]
