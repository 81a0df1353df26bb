"""Lists and reads files, locally or in Cloud Storage, skipping hidden ones."""

import os
import pathlib

from tpu_trainer.common import storage

_HIDDEN = (".", "__MACOSX", "@eaDir", "~$")


def entries(folder: str) -> list[str]:
    """The names in a folder, sorted. A file has none."""
    if not storage.in_bucket(folder) and not storage.is_folder(folder):
        return []
    return [name for name in storage.names_in(folder) if not name.startswith(_HIDDEN)]


def listing(folder: str) -> dict[str, bool]:
    """The same names, and whether each is a folder."""
    found = storage.entries_in(folder).items()
    return {name: is_folder for name, is_folder in found if not name.startswith(_HIDDEN)}


def subfolders(folder: str) -> list[str]:
    return [name for name, is_folder in listing(folder).items() if is_folder]


def files_in(folder: str) -> list[str]:
    return [name for name, is_folder in listing(folder).items() if not is_folder]


def read(path: str) -> bytes:
    """A file's bytes. `OSError` means that this file is bad; a bucket failure is `BucketError`."""
    if storage.is_local(path):  # For a small file, GFile takes as long as decoding does.
        return pathlib.Path(path).read_bytes()
    content = storage.read(path)
    if content is None:
        raise FileNotFoundError(f"{path} has gone")
    return content


def read_text(path: str) -> str:
    """Decodes UTF-8, UTF-16 with a byte order mark, or Windows-1252, as Excel may write."""
    from bs4 import UnicodeDammit  # Slow to import, and few data sets need it.

    decoded = UnicodeDammit(read(path), user_encodings=["utf-8", "windows-1252"])
    return decoded.unicode_markup or ""


def base_name(path: str) -> str:
    return os.path.basename(os.path.abspath(path))
