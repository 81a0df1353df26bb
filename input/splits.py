"""Decides which of a source's examples are for training, for evaluation and for the test."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import some_of
from tpu_trainer.input.examples import Examples, Source, are_among, join, labels_of, take

_HELD_OUT_SHARE = 5  # One example in this many.


@dataclasses.dataclass(frozen=True)
class Splits:
    """Each expression, such as `train[:80%]`, is as TensorFlow Datasets reads it, or None."""

    source: Source
    train_split: str | None = None
    eval_split: str | None = None
    test_split: str | None = None

    @functools.cached_property
    def training(self) -> Examples:
        """By default, whatever of the training split the other expressions leave."""
        train, evaluation, test = self._expressions
        if train:
            return self._select(train)
        examples = self.source.examples(self._training_name())
        for expression in filter(None, (evaluation, test)):
            examples = _without(examples, self._select(expression))
        if not examples:
            raise UsageError(
                "--eval_split and --test_split must leave images to train on; they take them all. "
                "Slice them, as in 'train[80%:]'."
            )
        return examples if evaluation or self._evaluation_name() else hold_out(examples)[0]

    @functools.cached_property
    def evaluation(self) -> Examples:
        train, evaluation, test = self._expressions
        if expression := evaluation or self._evaluation_name():
            return self._select(expression)
        rest = self.source.examples(self._training_name())
        rest = _without(rest, self._select(test)) if test else rest
        rest = _without(rest, self.training) if train else hold_out(rest)[1]
        if not rest:
            raise UsageError(
                f"Evaluation needs a test folder, an --eval_split, or {_HELD_OUT_SHARE} images in "
                f"some class so as to hold one out; {self.source.location} has none of these."
            )
        return rest

    @functools.cached_property
    def test(self) -> Examples:
        """Scored once, at the end. It is empty unless it is apart from the evaluation's."""
        _, evaluation, test = self._expressions
        if not test and not evaluation and self._evaluation_name() == "validation":
            test = "test" if "test" in self.source.splits else None
        return self._select(test) if test else ()

    @property
    def is_held_out(self) -> bool:
        """Whether evaluation has no split of its own, and gets what training leaves."""
        return not (self._expressions[1] or self._evaluation_name())

    def check(self) -> None:
        """Refuses splits whose scores would mislead."""
        labels = labels_of(self.training)
        for use, examples in (("evaluation", self.evaluation), ("test", self.test)):
            if shared := take(examples, are_among(examples, self.training)):
                raise UsageError(
                    f"No {use} image may be trained on; {len(shared):,} are, such as "
                    f"{shared[0].name}. Choose --train_split, --eval_split and --test_split that "
                    "do not overlap."
                )
            if missing := np.setdiff1d(labels_of(examples), labels).tolist():
                classes = [repr(self.source.class_names[label]) for label in missing]
                raise UsageError(
                    f"Every class must have training images; the {use} split has "
                    f"{some_of(classes, 5)}, and training does not. Add images, or split otherwise."
                )

    @property
    def _expressions(self) -> tuple[str | None, ...]:
        given = self.train_split, self.eval_split, self.test_split
        return given if any(given) else self.source.usual_splits or given

    def _training_name(self) -> str:
        splits = self.source.splits
        if "train_all" in splits and self._evaluation_name() == "test" and not self.eval_split:
            return "train_all"
        for name in ("train", "train_all"):
            if name in splits:
                return name
        other = next(iter(splits))
        raise UsageError(
            f"Training needs a train split; {self.source.location} has only {', '.join(splits)}. "
            f"To use that, pass --train_split='{other}[:80%]' --eval_split='{other}[80%:]'."
        )

    def _evaluation_name(self) -> str | None:
        splits = self.source.splits
        # train_all contains the validation examples.
        may_validate = "train_all" not in splits or (
            "train" in splits and ("test" not in splits or bool(self.train_split))
        )
        wanted = ("validation", "test") if may_validate else ("test",)
        return next((name for name in wanted if name in splits), None)

    def _select(self, expression: str) -> Examples:
        if expression in self.source.splits:
            return self.source.examples(expression)
        import tensorflow_datasets as tfds  # Slow to import.

        try:
            parts = tfds.core.ReadInstruction.from_spec(expression).to_absolute(_Sizes(self.source))
        except UsageError:
            raise
        except (ValueError, KeyError, AssertionError):
            raise UsageError(
                f"A split must be one of {', '.join(self.source.splits)}, or slices of them such "
                f"as 'train[:80%]+test[:100]'; received {expression!r}."
            ) from None
        chosen: Examples = ()
        for part in parts:
            examples = self.source.examples(part.splitname)
            more = (examples if self.source.is_shuffled else _mixed(examples))[part.from_ : part.to]
            chosen = join(chosen, _without(more, chosen)) if chosen else more
        if not chosen:
            raise UsageError(f"A split must hold images; {expression!r} holds none.")
        return chosen


class _Sizes(Mapping[str, Any]):
    """Describes a split as TensorFlow Datasets would, reading it only if asked."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def __getitem__(self, name: str) -> Any:
        import tensorflow_datasets as tfds

        return tfds.core.SplitInfo(name, [len(self._source.splits[name]())], num_bytes=0)

    def __iter__(self) -> Iterator[str]:
        return iter(self._source.splits)

    def __len__(self) -> int:
        return len(self._source.splits)


def hold_out(examples: Examples) -> tuple[Examples, Examples]:
    """Sets aside every fifth example of each class. Returns the rest, then those."""
    is_held_out = (_ranks(labels_of(examples)) + 1) % _HELD_OUT_SHARE == 0
    return take(examples, ~is_held_out), take(examples, is_held_out)


def _ranks(labels: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each label, how many like it come before it."""
    order, ranks = np.argsort(labels, kind="stable"), np.empty_like(labels)
    ranks[order] = np.arange(len(labels)) - labels[order].searchsorted(labels[order])
    return ranks


def _mixed(examples: Examples) -> Examples:
    """Spreads each class evenly, so that a slice of images sorted by class has all of them."""
    labels = labels_of(examples)
    return take(examples, np.argsort(_ranks(labels) / np.bincount(labels)[labels], kind="stable"))


def _without(examples: Examples, others: Examples) -> Examples:
    return take(examples, ~are_among(examples, others))
