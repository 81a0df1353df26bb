"""Writes any source as sharded TFRecords."""

import io
import itertools
import math
import os
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from PIL import Image

from tpu_trainer.common import ownership, storage
from tpu_trainer.common.errors import UsageError
from tpu_trainer.input import decoding
from tpu_trainer.input.examples import NO_LABEL, Example, Examples, Pixels, Source, join
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.record_files import Record
from tpu_trainer.input.sources import files, records
from tpu_trainer.input.splits import hold_out

_SHARD_BYTES = 200 * 2**20
_SMALL_SIDE = 32  # Images this small are written as the 2018 RevNet script reads them.
_SAMPLED = 32


def convert(
    source: Source, output_dir: str, image_size: int | None = None, shards: int | None = None
) -> tuple[str, dict[str, int]]:
    """Writes `output_dir/<dataset>/`. Returns that folder, and the examples in each split.

    With `image_size` images are raw squares. Without it, photographs keep their own files.
    """
    folder = os.path.join(output_dir, source.name)
    if os.path.isfile(output_dir) or os.path.isfile(folder) or files.entries(folder):
        raise UsageError(
            f"Converting overwrites nothing, and {folder} is taken. Delete it, or choose another "
            "--output_dir."
        )
    splits = _splits_of(source)
    sample = _sample_of(next(iter(splits.values())))
    if image_size is None and all(max(image.shape[:2]) <= _SMALL_SIDE for _, image in sample):
        image_size = _SMALL_SIDE
    frame = Framing(image_size) if image_size else None
    if frame and {"train", "validation"} <= splits.keys() and "train_all" not in splits:
        splits["train_all"] = join(splits["train"], splits["validation"])
    typical = 3 * frame.size**2 if frame else np.mean([len(_file_of(*each)) for each in sample])

    # Write drafts and rename them last, so that an interrupted conversion is not mistaken for data.
    drafts: dict[str, str] = {}
    counts = {}
    storage.make_folder(folder)
    try:
        for split, examples in splits.items():
            count = min(shards or math.ceil(len(examples) * typical / _SHARD_BYTES), len(examples))
            paths = [records.shard_path(folder, split, index, count) for index in range(count)]
            drafts |= {path: storage.draft_in(folder) for path in paths}
            rows = _records(
                _mixed(examples) if split.startswith("train") else examples, frame, split
            )
            counts[split] = _write([drafts[path] for path in paths], rows, len(examples))
        # In a bucket, renaming is slow enough to be interrupted too, so a marker covers it.
        storage.write(marker := os.path.join(folder, records.UNFINISHED), "")
        records.write_description(folder, source)
        storage.for_each(lambda path: storage.move(drafts[path], path), list(drafts))
        drafts.clear()
        ownership.delete(marker, ownership.is_empty)
    finally:
        for draft in drafts.values():
            ownership.delete(draft)
    return folder, counts


def _splits_of(source: Source) -> dict[str, Examples]:
    splits = {split: source.examples(split) for split in source.splits}
    if "train" in splits and splits.keys().isdisjoint({"validation", "train_all"}):
        splits["train"], splits["validation"] = hold_out(splits["train"])
    if source.unlabelled:
        splits["unlabelled"] = source.unlabelled()
    return {split: examples for split, examples in splits.items() if examples}


def _sample_of(examples: Examples) -> list[tuple[Example, Pixels]]:
    some = examples[:_SAMPLED]
    pairs = zip(some, decoding.decode_all(some, None), strict=True)
    return [(example, image) for example, image in pairs if not isinstance(image, Exception)]


def _mixed(examples: Examples) -> Examples:
    """Shuffles images that may be sorted by class, which a stream's small buffer cannot do."""
    if isinstance(examples[0].read, Record):
        return examples
    return [examples[index] for index in np.random.default_rng(0).permutation(len(examples))]


def _records(examples: Examples, frame: Framing | None, split: str) -> Iterator[bytes]:
    for index, image in decoding.usable(examples, frame, f"Writing {split}"):
        example, record = examples[index], tf.train.Example()
        features = record.features.feature
        content = image.transpose(2, 0, 1).tobytes() if frame else _file_of(example, image)
        features["image"].bytes_list.value.append(content)
        if example.label != NO_LABEL:
            features["label"].int64_list.value.append(example.label)
        if example.id:
            features["image_id"].bytes_list.value.append(example.id.encode(errors="replace"))
        yield record.SerializeToString(deterministic=True)


def _file_of(example: Example, image: Pixels) -> bytes:
    """The original bytes if they are a JPEG or PNG, and otherwise the pixels encoded as a PNG."""
    content = example.read()
    if isinstance(content, bytes) and content.startswith((b"\xff\xd8\xff", b"\x89PNG")):
        return content
    written = io.BytesIO()
    Image.fromarray(image).save(written, "PNG")
    return written.getvalue()


def _write(paths: list[str], rows: Iterator[bytes], most: int) -> int:
    written = 0
    for index, path in enumerate(paths):
        count = None if path == paths[-1] else (index + 1) * most // len(paths) - written
        with tf.io.TFRecordWriter(path) as writer:
            for row in itertools.islice(rows, count):
                writer.write(row)
                written += 1
    return written
