"""Lists and reads files, locally or in Cloud Storage, passing over hidden ones."""

import os
import pathlib

import tensorflow as tf


def entries(folder: str) -> list[str]:
    """The names in a folder, sorted. A file has none."""
    if not tf.io.gfile.isdir(folder):
        return []
    names = (name.rstrip("/") for name in tf.io.gfile.listdir(folder))
    return sorted(name for name in names if not name.startswith((".", "__MACOSX")))


def subfolders(folder: str) -> list[str]:
    return [name for name in entries(folder) if tf.io.gfile.isdir(os.path.join(folder, name))]


def read(path: str) -> bytes:
    if "://" not in path:  # For a small file, GFile takes as long as decoding does.
        return pathlib.Path(path).read_bytes()
    try:
        with tf.io.gfile.GFile(path, "rb") as file:
            return bytes(file.read())
    except tf.errors.OpError as error:
        raise OSError(error.message) from None


def base_name(path: str) -> str:
    return os.path.basename(os.path.abspath(path))
