"""Protects users' files: we delete or overwrite only what we can prove that we wrote.

A name that merely looks like one of ours proves nothing. There are three proofs:

- A token: the name holds 128 random bits that we generated, as a draft's or a lease's does.
- A signature: the content is in a format of our own, as `finished.json`'s is.
- A receipt: `.tpu-trainer/NAME.json` lists the files that we wrote as NAME, and they are unchanged.
  Checkpoints and exports need one, since TensorFlow and people write the same formats.

A receipt names files relative to its folder, so it holds when the whole folder is moved or copied,
and not for a checkpoint that is copied by itself.
"""

import contextlib
import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf

from tpu_trainer.common import storage
from tpu_trainer.common.log import logger

FORMAT_VERSION = 1
RECEIPTS = ".tpu-trainer"

Signature = Callable[[bytes], bool]
# For each file, relative to the folder, the fingerprints that it may have.
_Receipt = Mapping[str, Sequence[str]]

_TOKEN = re.compile(r"\.?(lease|tpu-trainer-[a-z]+)-[0-9a-f]{32}")
# These are too large to hash, so their fingerprint is their size. The index beside them has every
# tensor's checksum.
_BULKY = re.compile(r".*\.(data-\d{5}-of-\d{5}|meta|pb|pbtxt)")


def delete(path: str, signature: Signature | None = None) -> bool:
    """Deletes what we wrote as `path`. Nothing else in the package deletes anything.

    Args:
        path: A name with a token, a file that `signature` recognises, or the name on a receipt.
            If any file of a receipt has been changed, they all stay.
        signature: Says whether a file's content is ours.

    Returns:
        Whether there was proof.
    """
    folder, name = os.path.split(path)
    if has_token(name):
        storage.remove(path)
        return True
    if signature:
        if is_ours := read(path, signature) is not None:
            storage.remove(path)
        return is_ours
    found = _unchanged_files(path)
    if found is None:
        return False
    paths = [os.path.join(folder, each) for each in found]
    storage.for_each(storage.remove, paths[-1:])  # The one that made the rest visible.
    storage.for_each(storage.remove, paths[:-1])
    for subfolder in sorted({up for each in found for up in _parents(each)}, reverse=True):
        storage.remove_if_empty(os.path.join(folder, subfolder))
    forget(path)
    return True


def delete_drafts(folder: str) -> None:
    """Deletes the drafts that a killed process left. Needs the folder's lease."""
    names = filter(storage.is_draft, storage.names_in(folder))
    storage.for_each(delete, [os.path.join(folder, name) for name in names])


def delete_if_empty(folder: str) -> None:
    """Removes a folder that we made, if nothing is left in it."""
    storage.remove_if_empty(os.path.join(folder, RECEIPTS))
    storage.remove_if_empty(folder)


def has_token(name: str) -> bool:
    return bool(_TOKEN.fullmatch(name))


def is_empty(content: bytes) -> bool:
    """The signature of a marker file, which has no content."""
    return not content


def read(path: str, signature: Signature) -> bytes | None:
    """The content of `path`, or None unless it is a file that `signature` recognises."""
    content = _content(path)
    return content if isinstance(content, bytes) and signature(content) else None


def may_overwrite(path: str, signature: Signature) -> bool:
    """Whether nothing is there, or a file that `signature` recognises."""
    content = _content(path)
    return content is None or (isinstance(content, bytes) and signature(content))


def record(path: str, sources: Mapping[str, str]) -> None:
    """Writes the receipt for `path`. Call it before the files appear, so a crash orphans none.

    Args:
        path: The name under which the files are recorded.
        sources: Maps each file, relative to the folder of `path`, to where its content is now. The
            file that makes the others visible, such as an index, comes last.
    """
    marks = storage.for_each(_fingerprint, list(sources.values()))
    _write_receipt(path, {name: [mark] for name, mark in zip(sources, marks, strict=True) if mark})


def recorded_in(folder: str) -> set[str]:
    """The names that have a receipt, whatever has become of their files."""
    names = storage.names_in(os.path.join(folder, RECEIPTS))
    return {name.removesuffix(".json") for name in names if name.endswith(".json")}


def has_receipt(path: str) -> bool:
    folder, name = os.path.split(path)
    return name in recorded_in(folder)


def is_unchanged(path: str) -> bool:
    """Whether `path` has a receipt, and those of its files that remain still match it."""
    return _unchanged_files(path) is not None


def forget(path: str) -> None:
    """Deletes the receipt for `path`, and leaves its files."""
    storage.remove(_receipt_path(path))


def replace(path: str, content: bytes) -> bool:
    """`storage.replace`, unless someone else's file is there. Returns whether it wrote."""
    name, now = os.path.basename(path), _fingerprint(path)
    if now and now not in (_read_receipt(path) or {}).get(name, ()):
        return False
    _write_receipt(path, {name: [*filter(None, [now]), _fingerprint_of(name, content)]})
    storage.replace(path, content)
    return True


@contextlib.contextmanager
def output(path: str, signature: Signature) -> Iterator[str]:
    """Gives the path to write a result to: `path`, or a numbered one if that is someone else's.

    `signature` recognises a result that was written before there were receipts.
    """

    def is_usable(each: str) -> bool:
        if _read_receipt(each) is None:
            return may_overwrite(each, signature)
        return is_unchanged(each)

    chosen = next(filter(is_usable, numbered(*os.path.splitext(path))))
    if chosen != path:
        logger.warning("%s is not as tpu-trainer wrote it, so it stays. Writing %s.", path, chosen)
    yield chosen
    record(chosen, {os.path.basename(chosen): chosen})


def numbered(stem: str, ending: str = "") -> Iterator[str]:
    """Yields `name.ext`, `name_2.ext`, `name_3.ext` and so on."""
    yield stem + ending
    yield from (f"{stem}_{number}{ending}" for number in itertools.count(2))


def _unchanged_files(path: str) -> list[str] | None:
    receipt, folder = _read_receipt(path), os.path.dirname(path)
    if receipt is None:
        return None
    marks = storage.for_each(_fingerprint, [os.path.join(folder, name) for name in receipt])
    found = {name: mark for name, mark in zip(receipt, marks, strict=True) if mark}
    return list(found) if all(mark in receipt[name] for name, mark in found.items()) else None


def _receipt_path(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, RECEIPTS, f"{name}.json")


def _write_receipt(path: str, receipt: _Receipt) -> None:
    storage.make_folder(os.path.dirname(_receipt_path(path)))
    entries = {"format_version": FORMAT_VERSION, "files": receipt}
    storage.replace(_receipt_path(path), json.dumps(entries, indent=2) + "\n")


def _read_receipt(path: str) -> _Receipt | None:
    """Returns None for a receipt that is missing, damaged or from a later release."""
    content = _content(_receipt_path(path))
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
        entries = json.loads(content if isinstance(content, bytes) else b"")
        receipt = {name: list(marks) for name, marks in entries["files"].items()}
        leaves_folder = any(os.path.isabs(name) or ".." in name.split("/") for name in receipt)
        if entries["format_version"] == FORMAT_VERSION and not leaves_folder:
            return receipt
    return None


class _NotAFile:
    """A folder, or a link that leads nowhere."""


def _content(path: str) -> bytes | _NotAFile | None:
    if storage.is_local(path) and not os.path.isfile(path):
        return _NotAFile() if os.path.lexists(path) else None
    return storage.read(path)


def _fingerprint(path: str) -> str | None:
    """None if nothing is there."""
    if _BULKY.fullmatch(path) and (os.path.isfile(path) or not storage.is_local(path)):
        try:
            return str(storage.stat(path)[0])
        except tf.errors.NotFoundError:
            return None
    content = _content(path)
    if isinstance(content, _NotAFile):
        return "not a file"
    return None if content is None else _fingerprint_of(path, content)


def _fingerprint_of(name: str, content: bytes) -> str:
    return str(len(content)) if _BULKY.fullmatch(name) else hashlib.sha256(content).hexdigest()


def _parents(name: str) -> Iterator[str]:
    while name := os.path.dirname(name):
        yield name
