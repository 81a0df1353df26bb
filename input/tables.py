"""A split with random access to its rows, either held in memory or decoded on demand."""

import dataclasses
import pathlib
from typing import Any, Protocol

import numpy as np
import psutil
from numpy.typing import NDArray

from tpu_trainer.common.log import logger
from tpu_trainer.input import decoding
from tpu_trainer.input.examples import Example, Examples, labels_of, reading_order, take
from tpu_trainer.input.framing import Framing

Indices = NDArray[np.int64]


class Table(Protocol):
    @property
    def labels(self) -> NDArray[np.int32]: ...

    @property
    def examples(self) -> Examples: ...

    @property
    def feature(self) -> tuple[str, np.dtype[Any], tuple[int, ...]]:
        """The feature's key in `features`, and one row's dtype and shape."""

    def rows(self, indices: Indices) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Returns the rows, and a mask of those that could be read. The others are zeros."""


@dataclasses.dataclass(frozen=True)
class InMemory:
    values: NDArray[Any]  # Images, or whatever `key` says.
    labels: NDArray[np.int32]
    examples: Examples = ()
    key: str = "image"

    @property
    def feature(self) -> tuple[str, np.dtype[Any], tuple[int, ...]]:
        return self.key, self.values.dtype, self.values.shape[1:]

    def rows(self, indices: Indices) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        return self.values[indices], np.ones(len(indices), bool)


class OnDemand:
    """For more images than memory holds. Each is decoded whenever it is needed."""

    def __init__(self, examples: Examples, framing: Framing) -> None:
        self.examples = examples
        self.labels = row_labels(examples)
        self.feature = "image", np.dtype(np.uint8), (framing.size, framing.size, 3)
        self._framing = framing
        self._skipped: set[str] = set()

    def rows(self, indices: Indices) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        distinct, places = np.unique(indices, return_inverse=True)
        examples = [self.examples[index] for index in distinct]
        images = np.zeros((len(examples), *self.feature[2]), np.uint8)
        is_read = np.zeros(len(examples), bool)
        for row, image in enumerate(decoding.decode_all(examples, self._framing)):
            if isinstance(image, Exception):
                self._skip(examples[row], image)
            else:
                images[row], is_read[row] = image, True
        return images[places], is_read[places]

    def _skip(self, example: Example, error: Exception) -> None:
        if isinstance(error, decoding.TooLargeError):
            raise error
        if example.name not in self._skipped:
            self._skipped.add(example.name)
            logger.warning(
                "Skipping %s, which cannot be decoded (%d so far).",
                example.name,
                len(self._skipped),
            )


def load(examples: Examples, framing: Framing) -> InMemory:
    """Decodes every image once, and leaves out those that cannot be."""
    images = np.empty((len(examples), framing.size, framing.size, 3), np.uint8)
    order, is_read = reading_order(examples), np.zeros(len(examples), bool)
    for index, image in decoding.usable(take(examples, order), framing):
        images[order[index]], is_read[order[index]] = image, True
    if not is_read.all():  # In place, since memory may not hold two copies.
        for row, old_row in enumerate(np.flatnonzero(is_read)):
            images[row] = images[old_row]
    kept = take(examples, is_read)
    return InMemory(images[: len(kept)], row_labels(kept), kept)


def row_labels(examples: Examples) -> NDArray[np.int32]:
    """The labels as int32, with -1 for an unlabelled example."""
    return np.maximum(labels_of(examples), -1).astype(np.int32)


def usual_memory_budget() -> int:
    """A quarter of the machine's memory, or of its container's."""
    limit = pathlib.Path("/sys/fs/cgroup/memory.max")
    text = limit.read_text().strip() if limit.exists() else ""
    total = psutil.virtual_memory().total
    return min(total, int(text) if text.isdigit() else total) // 4
