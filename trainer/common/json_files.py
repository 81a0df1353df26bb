"""Reads and writes our JSON and JSON Lines files. Every object has a `format_version`."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common import ownership, storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.json_text import dumps

_VERSION = "format_version"
_LINE_START = f'{{"{_VERSION}":'.encode()


def read(path: str, version: int, *required: str) -> dict[str, Any] | None:
    """Returns None if there is no such file."""
    content = storage.read(path)
    return None if content is None else parse(content, path, version, *required)


def parse(content: bytes, path: str, version: int, *required: str) -> dict[str, Any]:
    entries = _parse(content)
    if entries is not None:
        _check_version(path, entries, version)
    if entries is None or not entries.keys() >= set(required):
        raise UsageError(
            f"{path} must be the JSON object that tpu-trainer wrote, with {', '.join(required)}; "
            f"it starts with {content[:40]!r}. Restore it, or delete it."
        )
    return entries


def write(path: str, version: int, entries: Mapping[str, Any]) -> None:
    """Writes atomically. Refuses to overwrite a file that is not in our format."""
    if not ownership.may_overwrite(path, is_ours):
        raise _taken(path)
    storage.replace(path, dumps({_VERSION: version, **entries}, indent=2) + "\n")


def is_ours(content: bytes) -> bool:
    """Whether `content` is in the format that `write` writes."""
    return _VERSION in (_parse(content) or {})


def read_lines(path: str, version: int) -> list[dict[str, Any]]:
    """Skips a line that a crash cut short, or that we did not write."""
    parsed = map(_parse, (storage.read(path) or b"").splitlines())
    lines = [each for each in parsed if each and _VERSION in each]
    for line in lines:
        _check_version(path, line, version)
    return lines


def append_line(path: str, version: int, entries: Mapping[str, Any]) -> None:
    append_lines(path, version, [entries])


def append_lines(path: str, version: int, lines: Sequence[Mapping[str, Any]]) -> None:
    text = "".join(dumps({_VERSION: version, **entries}) + "\n" for entries in lines)
    if storage.in_bucket(path):
        earlier = storage.read(path) or b""
        if not _has_our_lines(earlier):
            raise _taken(path)
        storage.write(path, b"\n".join([*earlier.splitlines(), text.encode()]))
        return
    start, end = _ends_of(path)
    if not (_has_our_lines(start) or ownership.may_overwrite(path, _has_our_lines)):
        raise _taken(path)
    with tf.io.gfile.GFile(path, "a") as file:
        file.write(text if end in (b"", b"\n") else "\n" + text)


def _has_our_lines(content: bytes) -> bool:
    """Whether `content` has one of our lines, or the start of one that a crash truncated."""
    return _LINE_START in content or _LINE_START.startswith(content.rstrip(b"\0"))


def _ends_of(path: str) -> tuple[bytes, bytes]:
    """The first few bytes, and the last one."""
    size = tf.io.gfile.stat(path).length if tf.io.gfile.exists(path) else 0
    if not size:
        return b"", b""
    with tf.io.gfile.GFile(path, "rb") as file:
        start = file.read(len(_LINE_START))
        file.seek(size - 1)
        return start, file.read(1)


def _taken(path: str) -> UsageError:
    return UsageError(
        f"tpu-trainer changes no file that it did not write, and {path} is one. Move it, or use "
        "another folder."
    )


def _parse(content: bytes) -> dict[str, Any] | None:
    try:
        parsed = json.loads(content)
    except ValueError:
        return None
    return parsed if isinstance(parsed, dict) else None


def _check_version(path: str, entries: Mapping[str, Any], version: int) -> None:
    found = entries.get(_VERSION, version)
    if not isinstance(found, int) or found > version:
        raise UsageError(
            f"This release reads format {version} of {path}; it has format {found!r}. "
            "Upgrade tpu-trainer."
        )
