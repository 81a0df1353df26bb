"""What a classifier got right and wrong on one split."""

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class ClassScore(NamedTuple):
    label: int
    images: int
    precision: float | None  # None if it was never predicted.
    recall: float
    f1: float


@dataclasses.dataclass(frozen=True)
class Outcome:
    """Each array has an entry for each image."""

    global_step: int
    data: str  # Where the images are from.
    names: Sequence[str]
    labels: NDArray[Any]
    predicted: NDArray[Any]
    confidence: NDArray[Any]  # The probability given to the predicted class.
    likelihood: NDArray[Any]  # That given to the true class.
    picture_of: Callable[[int], NDArray[np.uint8] | None]

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.labels == self.predicted))

    @property
    def loss(self) -> float | None:
        """The cross-entropy. None if a probability is too small to have kept its value."""
        is_known = (self.likelihood > 0).all()
        return float(-np.log(self.likelihood.astype(np.float64)).mean()) if is_known else None

    def confusions(self) -> collections.Counter[tuple[int, int]]:
        """How many images of each class were taken for each class."""
        return collections.Counter(zip(self.labels.tolist(), self.predicted.tolist(), strict=True))

    def class_scores(self) -> list[ClassScore]:
        """Of the classes that the split has, the worst first."""
        pairs, guessed = self.confusions(), collections.Counter(self.predicted.tolist())
        scores = []
        for label, images in collections.Counter(self.labels.tolist()).items():
            right, guesses = pairs[label, label], guessed[label]
            precision = right / guesses if guesses else None
            f1 = 2 * right / (images + guesses)
            scores.append(ClassScore(label, images, precision, right / images, f1))
        return sorted(scores, key=lambda score: (score.f1, score.label))

    def worst_mistakes(self, most: int) -> list[int]:
        """The images about which it was surest, and wrong."""
        wrong = np.flatnonzero(self.labels != self.predicted)
        return list(wrong[np.argsort(-self.confidence[wrong], kind="stable")][:most].tolist())
