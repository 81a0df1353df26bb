"""Decodes every image of a source, to count its classes, image sizes and bad files."""

import collections
import dataclasses

from tpu_trainer.input import decoding
from tpu_trainer.input.examples import NO_LABEL, Examples, Source


@dataclasses.dataclass
class Findings:
    """What was found in one split."""

    by_label: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)
    bad_files: dict[str, str] = dataclasses.field(default_factory=dict)  # Name to problem.
    sizes: collections.Counter[tuple[int, int]] = dataclasses.field(
        default_factory=collections.Counter
    )

    @property
    def count(self) -> int:
        return self.by_label.total()

    @property
    def is_labelled(self) -> bool:
        return NO_LABEL not in self.by_label


def check(source: Source) -> dict[str, Findings]:
    splits = {name: source.examples(name) for name in source.splits}
    if source.unlabelled:
        splits["unlabelled" if "test" in splits else "test"] = source.unlabelled()
    return {name: _examine(name, examples) for name, examples in splits.items()}


def _examine(split: str, examples: Examples) -> Findings:
    found = Findings()
    with decoding.progress_bar(f"Reading {split}", len(examples)) as bar:
        for example, image in zip(examples, decoding.decode_all(examples, None), strict=True):
            bar.update()
            if isinstance(image, Exception):
                is_unknown = "cannot identify" in str(image)
                found.bad_files[example.name] = "it is not an image" if is_unknown else str(image)
            else:
                found.by_label[example.label] += 1
                found.sizes[image.shape[1], image.shape[0]] += 1
    return found
