"""Lists and reads files, locally or in Cloud Storage, passing over hidden ones."""

import os
import pathlib

import tensorflow as tf

from tpu_trainer.common import storage


def entries(folder: str) -> list[str]:
    """The names in a folder, sorted. A file has none."""
    if not tf.io.gfile.isdir(folder):
        return []
    return [name for name in storage.names_in(folder) if not name.startswith((".", "__MACOSX"))]


def subfolders(folder: str) -> list[str]:
    return [name for name in entries(folder) if tf.io.gfile.isdir(os.path.join(folder, name))]


def read(path: str) -> bytes:
    if storage.is_local(path):  # For a small file, GFile takes as long as decoding does.
        return pathlib.Path(path).read_bytes()
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            return bytes(file.read())
    except tf.errors.OpError as error:
        raise OSError(error.message) from None


def base_name(path: str) -> str:
    return os.path.basename(os.path.abspath(path))
