"""A data set as it is found: its examples are named and labelled, but not yet read."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tpu_trainer.common.errors import UsageError

Pixels = NDArray[np.uint8]

MOST_CLASSES = 100_000
NO_LABEL = -(2**63)


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    name: str  # Says where it is, in messages. No two have the same.
    label: int
    read: Callable[[], bytes | Pixels]  # An image file's contents, or [height, width, channels].
    id: str = ""  # What predictions call it, if not by its name.


Examples = Sequence[Example]


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set. Most have splits among `train`, `validation`, `train_all` and `test`."""

    name: str
    location: str
    class_names: Sequence[str]
    splits: Mapping[str, Callable[[], Examples]]
    unlabelled: Callable[[], Examples] | None = None  # A competition's test images.
    labels_are_names: bool = False  # Whether the data gives labels as text, as predictions should.
    is_shuffled: bool = False  # Whether any stretch of a split is a fair sample of it.
    # Expressions for training, evaluation and test, where the data set has a custom.
    usual_splits: tuple[str, str, str] | None = None

    def __post_init__(self) -> None:
        check_class_count(len(self.class_names), self.location)

    def examples(self, split: str) -> Examples:
        examples = self.splits[split]()
        if not examples:
            raise UsageError(f"The {split} split of {self.location} must hold images; it is empty.")
        classes = len(self.class_names)
        for example in examples:
            if not 0 <= example.label < classes:
                label = "none" if example.label == NO_LABEL else example.label
                raise UsageError(
                    f"Labels must be from 0 to {classes - 1}; {example.name} has {label}. "
                    "Correct it, or the list of classes, or --dataset."
                )
        return examples


def check_class_count(count: int, where: str) -> None:
    if count > MOST_CLASSES:
        raise UsageError(
            f"A data set may have at most {MOST_CLASSES:,} classes; {where} has {count:,}. "
            "Number the classes from 0, without gaps."
        )


def numbered_classes(examples: Examples) -> list[str]:
    """For data that names none: as many classes as its highest label calls for."""
    highest = max(examples, key=lambda each: each.label, default=None)
    count = 0 if highest is None else highest.label + 1
    check_class_count(count, f"the label of {highest and highest.name} means that it")
    return [str(label) for label in range(max(count, 1))]


def from_arrays(where: str, images: Pixels, labels: Sequence[int]) -> list[Example]:
    return [
        Example(f"{where}, image {index}", int(label), image.view)
        for index, (image, label) in enumerate(zip(images, labels, strict=True))
    ]
