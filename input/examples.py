"""A data set as it is found, and a split as it is held once decoded."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tpu_trainer.common.errors import UsageError

Pixels = NDArray[np.uint8]

_HELD_OUT_SHARE = 5  # One example in this many.


@dataclasses.dataclass(frozen=True)
class Example:
    name: str  # Says where it is, in messages.
    label: int
    read: Callable[[], bytes | Pixels]  # An image file's contents, or [height, width, channels].


@dataclasses.dataclass(frozen=True)
class Split:
    images: Pixels  # [examples, size, size, 3]
    labels: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.labels)


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set. Its splits are among `train`, `validation`, `train_all` and `test`."""

    name: str
    location: str
    class_names: Sequence[str]
    splits: Mapping[str, Callable[[], Sequence[Example]]]

    def examples(self, split: str) -> Sequence[Example]:
        examples = self.splits[split]()
        if not examples:
            raise UsageError(f"The {split} split of {self.location} must hold images; it is empty.")
        classes = len(self.class_names)
        for example in examples:
            if not 0 <= example.label < classes:
                raise UsageError(
                    f"Labels must be from 0 to {classes - 1}; {example.name} has {example.label}. "
                    "Check that --dataset names this data."
                )
        return examples

    def training_examples(self) -> Sequence[Example]:
        if "train_all" in self.splits and "test" in self.splits:
            return self.examples("train_all")
        examples = self.examples(self._training_split())
        return examples if self._evaluation_split() else hold_out(examples)[0]

    def evaluation_examples(self) -> Sequence[Example]:
        """Never any that `training_examples` gives."""
        split = self._evaluation_split()
        if split:
            return self.examples(split)
        held_out = hold_out(self.examples(self._training_split()))[1]
        if not held_out:
            raise UsageError(
                f"Evaluation needs a test folder, or {_HELD_OUT_SHARE} images in some class so as "
                f"to hold one out; {self.location} has neither."
            )
        return held_out

    def _training_split(self) -> str:
        for split in ("train", "train_all"):
            if split in self.splits:
                return split
        raise UsageError(
            f"Training needs a train split; {self.location} has only {', '.join(self.splits)}."
        )

    def _evaluation_split(self) -> str | None:
        # train_all contains the validation examples.
        may_validate = "train_all" not in self.splits or (
            "train" in self.splits and "test" not in self.splits
        )
        wanted = ("validation", "test") if may_validate else ("test",)
        return next((split for split in wanted if split in self.splits), None)


def hold_out(examples: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """Sets aside every fifth example of each class. Returns the rest, then those."""
    seen: collections.Counter[int] = collections.Counter()
    parts: tuple[list[Example], list[Example]] = [], []
    for example in examples:
        seen[example.label] += 1
        parts[seen[example.label] % _HELD_OUT_SHARE == 0].append(example)
    return parts


def from_arrays(where: str, images: Pixels, labels: Sequence[int]) -> list[Example]:
    return [
        Example(f"{where}, image {index}", int(label), image.view)
        for index, (image, label) in enumerate(zip(images, labels, strict=True))
    ]
