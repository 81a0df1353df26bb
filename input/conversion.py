"""Writes any source in the TFRecord layout."""

import os
import uuid

import tensorflow as tf

from tpu_trainer.common.errors import UsageError
from tpu_trainer.input import decoding
from tpu_trainer.input.examples import Source, Split, hold_out
from tpu_trainer.input.sources import files, records


def convert(source: Source, output_dir: str, image_size: int) -> tuple[str, dict[str, int]]:
    """Writes `output_dir/<dataset>/`. Returns that folder, and the examples in each split."""
    folder = os.path.join(output_dir, source.name)
    if os.path.isfile(output_dir) or os.path.isfile(folder) or files.entries(folder):
        raise UsageError(
            f"Converting overwrites nothing, and {folder} is taken. Delete it, or choose another "
            "--output_dir."
        )
    splits = _decoded_splits(source, image_size)
    # The files get their names last, so that a conversion that is cut short is not taken for data.
    draft = f".{uuid.uuid4().hex}.partial"
    tf.io.gfile.makedirs(folder)
    for split, parts in splits.items():
        records.write_split(os.path.join(folder, f".{split}{draft}"), parts)
    records.write_description(folder, source.class_names)
    for split in splits:
        tf.io.gfile.rename(
            os.path.join(folder, f".{split}{draft}"), records.split_path(folder, split)
        )
    return folder, {split: sum(map(len, parts)) for split, parts in splits.items()}


def _decoded_splits(source: Source, image_size: int) -> dict[str, list[Split]]:
    examples = {split: source.examples(split) for split in source.splits}
    if "train" in examples and examples.keys().isdisjoint({"validation", "train_all"}):
        examples["train"], examples["validation"] = hold_out(examples["train"])
    splits = {split: [decoding.load(each, image_size)] for split, each in examples.items() if each}
    if "train" in splits:
        splits.setdefault("train_all", splits["train"] + splits.get("validation", []))
    return {split: splits[split] for split in records.SPLITS if split in splits}
