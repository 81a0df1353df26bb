"""Data sets and their examples, which are named and labelled here but not yet read."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, Protocol, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger, some_of

Pixels = NDArray[np.uint8]
Mask = NDArray[np.bool_]
LeftOut = dict[str, str]  # The path of each file or folder that is not read, and the reason.

MOST_CLASSES = 100_000
NO_LABEL = -(2**63)


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    name: str  # Its location, for messages. Unique.
    label: int
    read: Callable[[], bytes | Pixels]  # An image file's contents, or [height, width, channels].
    id: str = ""  # Its id in predictions, if that is not its name.


Examples = Sequence[Example]


class Shard(Protocol):
    """Examples that are stored together, such as those of one file."""

    @property
    def labels(self) -> NDArray[np.int64]: ...

    def example(self, index: int) -> Example: ...


S = TypeVar("S", bound=Shard)


class Selection(Sequence[Example], Generic[S]):
    """Some of the examples of some shards. It holds arrays, not a million Python objects.

    Args:
        shards: Each at most once.
        places: Which examples, counting through the shards from 0. All of them by default.
    """

    def __init__(self, shards: Sequence[S], places: NDArray[np.int64] | None = None) -> None:
        self.shards = shards
        self._starts = np.cumsum([0, *(len(shard.labels) for shard in shards)])
        self.places = np.arange(self._starts[-1]) if places is None else places

    def __len__(self) -> int:
        return len(self.places)

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> "Selection[S]": ...

    def __getitem__(self, index: int | slice) -> "Example | Selection[S]":
        if isinstance(index, slice):
            return Selection(self.shards, self.places[index])
        place = self.places[index]
        shard = int(self._starts.searchsorted(place, "right")) - 1
        return self.shards[shard].example(int(place - self._starts[shard]))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    def pick(self, values: Callable[[S], NDArray[Any]]) -> NDArray[Any]:
        """Gathers one value per selected example. `values` returns those of a whole shard."""
        return np.concatenate([*map(values, self.shards)] or [self.places])[self.places]

    def masks(self) -> dict[S, Mask]:
        """A mask of the selected examples, for each shard that has any."""
        chosen = np.zeros(self._starts[-1], bool)
        chosen[self.places] = True
        pairs = zip(self.shards, np.split(chosen, self._starts[1:]), strict=False)
        return {shard: mask for shard, mask in pairs if mask.any()}


def labels_of(examples: Examples) -> NDArray[np.int64]:
    if isinstance(examples, Selection):
        return examples.pick(lambda shard: shard.labels)
    # No dtype is forced, so that a label too large for int64 reaches the range check.
    return np.array([example.label for example in examples], None if examples else np.int64)


def take(examples: Examples, which: ArrayLike) -> Examples:
    """The examples selected by `which`, a boolean mask or an array of indices."""
    if isinstance(examples, Selection):
        return Selection(examples.shards, examples.places[np.asarray(which)])
    return [examples[index] for index in np.arange(len(examples))[np.asarray(which)]]


def join(first: Examples, second: Examples) -> Examples:
    if not (isinstance(first, Selection) and isinstance(second, Selection)):
        return [*first, *second]
    shards = list(dict.fromkeys([*first.shards, *second.shards]))
    starts = dict(zip(shards, np.cumsum([0, *(len(s.labels) for s in shards)]), strict=False))
    moved = second.pick(lambda shard: starts[shard] + np.arange(len(shard.labels)))
    return Selection(shards, np.concatenate([first.places, moved]))


def are_among(examples: Examples, others: Examples) -> Mask:
    """For each of `examples`, whether it is one of the `others`."""
    if not examples or not others:
        return np.zeros(len(examples), bool)
    if isinstance(examples, Selection) and isinstance(others, Selection):
        masks = others.masks()
        return examples.pick(lambda shard: masks.get(shard, np.zeros(len(shard.labels), bool)))
    names = {example.name for example in others}
    return np.array([example.name in names for example in examples], bool)


def reading_order(examples: Examples) -> NDArray[np.int64]:
    """The indices that sort `examples` into storage order, for sequential reads."""
    if isinstance(examples, Selection):
        return np.argsort(examples.places)
    return np.arange(len(examples))


@dataclasses.dataclass(frozen=True)
class Source:
    """A data set. Most have splits among `train`, `validation`, `train_all` and `test`."""

    name: str
    location: str
    class_names: Sequence[str]
    splits: Mapping[str, Callable[[], Examples]]
    unlabelled: Callable[[], Examples] | None = None  # A competition's test images.
    labels_are_names: bool = False  # Whether the data gives labels as text, as predictions should.
    # Whether a split's order is random, so that any slice is a fair sample.
    is_shuffled: bool = False
    # The conventional train, evaluation and test split expressions, if the data set has any.
    usual_splits: tuple[str, str, str] | None = None
    left_out: LeftOut = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_class_count(len(self.class_names), self.location)

    def examples(self, split: str) -> Examples:
        examples = self.splits[split]()
        if not examples:
            raise UsageError(f"The {split} split of {self.location} must hold images; it is empty.")
        classes, labels = len(self.class_names), labels_of(examples)
        if wrong := take(examples, (labels < 0) | (labels >= classes)):
            label = "none" if wrong[0].label == NO_LABEL else wrong[0].label
            raise UsageError(
                f"Labels must be from 0 to {classes - 1}; {wrong[0].name} has {label}. "
                "Correct it, or the list of classes, or --dataset."
            )
        return examples


def warn_of(left_out: LeftOut) -> None:
    """Logs one warning for each reason, with the count and the first few paths."""
    for reason in dict.fromkeys(left_out.values()):
        paths = [path for path, its in left_out.items() if its == reason]
        logger.warning("Left out %s as %s: %s", f"{len(paths):,}", reason, some_of(paths, 10))


def check_class_count(count: int, where: str) -> None:
    if count > MOST_CLASSES:
        raise UsageError(
            f"A data set may have at most {MOST_CLASSES:,} classes; {where} has {count:,}. "
            "Number the classes from 0, without gaps."
        )


def numbered_classes(examples: Examples) -> list[str]:
    """Class names "0", "1" and so on up to the highest label, for data with no names."""
    highest = examples[int(labels_of(examples).argmax())] if examples else None
    count = 0 if highest is None else highest.label + 1
    check_class_count(count, f"the label of {highest and highest.name} means that it")
    return [str(label) for label in range(max(count, 1))]


def from_arrays(where: str, images: Pixels, labels: Sequence[int]) -> list[Example]:
    return [
        Example(f"{where}, image {index}", int(label), image.view)
        for index, (image, label) in enumerate(zip(images, labels, strict=True))
    ]
