"""Hashes a set of examples by content, regardless of where its files are."""

import hashlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from tpu_trainer.common import storage
from tpu_trainer.input.examples import Example, Examples, Selection

_READ_AT_ONCE = 64


def fingerprint(examples: Examples, settings: Any) -> str:
    """A hash that changes with any image, and with `settings`, which must be JSON-serializable."""
    digest = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
    for part in _contents(examples):
        digest.update(hashlib.sha256(part).digest())
    return digest.hexdigest()[:32]


def _contents(examples: Examples) -> Iterator[bytes]:
    """TFRecords are not read again: their files' digests and the selected indices are enough."""
    if isinstance(examples, Selection):
        yield from (file.digest.encode() for file in examples.shards)
        yield examples.places.astype("<i8").tobytes()
        return
    chunks = (examples[i : i + _READ_AT_ONCE] for i in range(0, len(examples), _READ_AT_ONCE))
    yield from itertools.chain.from_iterable(map(_read_all, chunks))


def _read_all(examples: Examples) -> list[bytes]:
    by_name = {example.name: example for example in examples}
    return storage.for_each(lambda name: _read(by_name[name]), [each.name for each in examples])


def _read(example: Example) -> bytes:
    try:
        return bytes(example.read())
    except OSError:
        return b""
