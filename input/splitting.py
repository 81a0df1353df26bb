"""Decides which of a source's examples are for training, for evaluation and for the test."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import some_of
from tpu_trainer.input.examples import Example, Examples, Source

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

    def check(self) -> None:
        """Refuses splits whose scores would mislead."""
        names = {example.name for example in self.training}
        labels = {example.label for example in self.training}
        for use, examples in (("evaluation", self.evaluation), ("test", self.test)):
            if shared := [example.name for example in examples if example.name in names]:
                raise UsageError(
                    f"No {use} image may be trained on; {len(shared):,} are, such as {shared[0]}. "
                    "Choose --train_split, --eval_split and --test_split that do not overlap."
                )
            if missing := sorted({example.label for example in examples} - labels):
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
        chosen: list[Example] = []
        for part in parts:
            examples = self.source.examples(part.splitname)
            chosen += (examples if self.source.is_shuffled else _mixed(examples))[
                part.from_ : part.to
            ]
        if not chosen:
            raise UsageError(f"A split must hold images; {expression!r} holds none.")
        return list({example.name: example for example in chosen}.values())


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


def hold_out(examples: Examples) -> tuple[list[Example], list[Example]]:
    """Sets aside every fifth example of each class. Returns the rest, then those."""
    parts: tuple[list[Example], list[Example]] = [], []
    for example, rank in zip(examples, _ranks(examples), strict=True):
        parts[rank % _HELD_OUT_SHARE == 0].append(example)
    return parts


def _ranks(examples: Examples) -> Iterator[int]:
    """Each example's place in its class, from 1."""
    seen: collections.Counter[int] = collections.Counter()
    for example in examples:
        seen[example.label] += 1
        yield seen[example.label]


def _mixed(examples: Examples) -> list[Example]:
    """Spreads each class evenly, so that a slice of images sorted by class has all of them."""
    sizes = collections.Counter(example.label for example in examples)
    places = [
        (rank - 1) / sizes[example.label]
        for example, rank in zip(examples, _ranks(examples), strict=True)
    ]
    return [examples[index] for index in sorted(range(len(examples)), key=places.__getitem__)]


def _without(examples: Examples, others: Examples) -> list[Example]:
    names = {example.name for example in others}
    return [example for example in examples if example.name not in names]
