"""Streams TFRecords with TensorFlow ops alone, so that any host of a pod can run the input.

Nothing is held in memory but a shuffle buffer. Each host reads its own shard of the files, and
derives its position from the global step.

A shuffle buffer can be restored only by replaying everything that went into it. So each epoch's
files are divided into rounds, each with its own buffer, and a restart replays only one round.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_trainer.common.errors import UsageError
from tpu_trainer.input import batches, framing, record_files
from tpu_trainer.input.augmentation import Augmentation
from tpu_trainer.input.examples import Examples, Mask, Selection
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.record_files import RecordFile

_SHUFFLE_BUFFER = 4096
_OPEN_FILES = 8
_READ_BYTES, _PREFETCHED_BYTES = 2**18, 2**29
# A round has enough files to fill the buffer twice, within these limits.
_FEWEST_IN_A_ROUND, _MOST_IN_A_ROUND = 16, 64
# Loading more than this at each start would take minutes.
_MOST_FILES_TO_LOAD, _MOST_BYTES_TO_LOAD = 256, 10**10
_DECODED_AT_ONCE = 16

_plain = tf.autograph.experimental.do_not_convert
Row = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # An image, its label and its weight.


@dataclasses.dataclass(frozen=True)
class _Part:
    """A file, or one block of a large one."""

    file: RecordFile
    first: int  # The number of its first record in the file,
    offset: int  # and where that begins.
    chosen: Mask  # For each of its records.

    @property
    def count(self) -> int:
        return int(np.count_nonzero(self.chosen))


def can_stream(examples: Examples) -> bool:
    return isinstance(examples, Selection)


def is_better_streamed(examples: Examples) -> bool:
    """Whether these are records that can be streamed, and would be slow to load into memory."""
    files = examples.masks() if isinstance(examples, Selection) else {}
    size = sum(file.stamp.size for file in files)
    is_slow = len(files) > _MOST_FILES_TO_LOAD or size > _MOST_BYTES_TO_LOAD
    return is_slow and len({file.schema for file in files}) == 1


def training_input_fn(
    examples: Examples, frame: Framing, augmentation: Augmentation | None, seed: int
) -> batches.InputFn:
    parts = _parts_of(examples)

    def input_fn(params: batches.Params) -> tf.data.Dataset:
        (host, hosts), size = batches.shard_of(params), params["batch_size"]
        own = _shard(parts, host, hosts)
        step = tf.compat.v1.train.get_or_create_global_step().read_value()

        def finish(number: tf.Tensor, batch: Row) -> Any:
            images, labels, weights = batch
            if augmentation:
                key = tf.stack([seed * hosts + host, -1 - number])
                draws = tf.random.stateless_uniform([size, augmentation.draws], key)
                images = augmentation(images, draws)
            return {"image": images, "weight": weights}, labels

        records = _shuffled(own, seed * hosts + host, start=step * size)
        rows = _decoded(records, own[0].file, frame).batch(size, drop_remainder=True)
        finished = rows.enumerate(step).map(_plain(finish), tf.data.AUTOTUNE, deterministic=True)
        return finished.prefetch(batches.PREFETCHED)

    return input_fn


def evaluation_input_fn(examples: Examples, frame: Framing) -> batches.InputFn:
    """Gives each example once, in the files' order. All of them must be decodable."""
    parts = _parts_of(examples)

    def input_fn(params: batches.Params) -> tf.data.Dataset:
        (host, hosts), size = batches.shard_of(params), params["batch_size"]
        weight = batches.evaluation_weight(len(examples), size)

        def fill(images: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor) -> Any:
            places, count = tf.range(size), tf.size(labels)
            picks = tf.minimum(places, count - 1)
            weights = tf.gather(weights, picks) * tf.cast(places < count, tf.float32) * weight
            return {"image": tf.gather(images, picks), "weight": weights}, tf.gather(labels, picks)

        records = tf.data.Dataset.range(len(parts)).flat_map(_reader(parts))
        records = records.batch(size).shard(hosts, host).unbatch()
        rows = _decoded(records, parts[0].file, frame)
        return rows.batch(size).map(_plain(fill)).prefetch(batches.PREFETCHED)

    return input_fn


def _parts_of(examples: Examples) -> list[_Part]:
    assert isinstance(examples, Selection)
    masks: dict[RecordFile, Mask] = examples.masks()
    like, parts = next(iter(masks)), []
    for file, mask in masks.items():
        if file.schema != like.schema:
            raise UsageError(
                f"Streamed files must have one schema; {file.path} differs from {like.path}. "
                "Rewrite them with `tpu-trainer data convert`."
            )
        pieces = np.split(mask, [first for first, _ in file.blocks[1:]])
        for (first, offset), chosen in zip(file.blocks, pieces, strict=True):
            parts.append(_Part(file, first, offset, chosen))
    return [part for part in parts if part.count]


def _shard(parts: Sequence[_Part], host: int, hosts: int) -> list[_Part]:
    """A host's shard: whole parts if that balances to within 10%, else every nth record."""
    shards: list[list[_Part]] = [[] for _ in range(hosts)]
    counts = np.zeros(hosts, int)
    for part in sorted(parts, key=lambda part: -part.count):
        shards[counts.argmin()].append(part)
        counts[counts.argmin()] += part.count
    if counts.min() >= 0.9 * counts.max():
        return shards[host]
    if counts.sum() < hosts:
        raise UsageError(f"{hosts} hosts need as many training images; there are {counts.sum()}.")
    starts = np.cumsum([0, *(part.count for part in parts)])
    turns = (start + part.chosen.cumsum() for part, start in zip(parts, starts, strict=False))
    return [
        dataclasses.replace(part, chosen=part.chosen & (turn % hosts == host))
        for part, turn in zip(parts, turns, strict=True)
    ]


def _shuffled(parts: Sequence[_Part], seed: int, start: tf.Tensor) -> tf.data.Dataset:
    """Endless shuffled epochs of the parts' records, skipping the first `start`."""
    read, counts = _reader(parts), np.array([part.count for part in parts])
    count = int(counts.sum())
    wanted = np.clip(2 * _SHUFFLE_BUFFER / counts.mean(), _FEWEST_IN_A_ROUND, _MOST_IN_A_ROUND)
    rounds = max(1, int(len(parts) / wanted))
    edges = np.arange(rounds + 1) * len(parts) // rounds  # Round boundaries in an epoch's order.
    buffer = min(count, _SHUFFLE_BUFFER)

    def order_of(epoch: tf.Tensor) -> tf.Tensor:
        key = tf.stack([seed, epoch])
        return tf.random.experimental.stateless_shuffle(tf.range(len(parts)), key)

    def one_round(number: tf.Tensor) -> tf.data.Dataset:
        epoch, turn = number // rounds, number % rounds
        own = order_of(epoch)[tf.gather(edges, turn) : tf.gather(edges, turn + 1)]
        records = tf.data.Dataset.from_tensor_slices(own).interleave(
            read, _OPEN_FILES, num_parallel_calls=_OPEN_FILES, deterministic=True
        )
        mixing = tf.random.stateless_uniform([], tf.stack([seed, epoch]), 1, 2**31 - 1, tf.int64)
        return records.shuffle(buffer, mixing + turn, reshuffle_each_iteration=False)

    epoch, place = start // count, start % count
    starts = tf.gather(tf.cumsum(tf.gather(counts, order_of(epoch)), exclusive=True), edges[:-1])
    turn = tf.searchsorted(starts, place[None], "right", tf.int64)[0] - 1
    numbers = tf.data.Dataset.range(epoch * rounds + turn, batches.FOREVER)
    records = numbers.flat_map(_plain(one_round)).skip(place - starts[turn])
    # Prefetch enough to last while the next round fills its shuffle buffer.
    record_bytes = max(part.file.stamp.size // len(part.file.labels) for part in parts)
    fit = _PREFETCHED_BYTES // max(record_bytes, 1)
    return records.prefetch(min(count // rounds, buffer, max(fit, 1)))


def _reader(parts: Sequence[_Part]) -> Callable[[tf.Tensor], tf.data.Dataset]:
    """Maps a part's index to its chosen records, each with its file's path and its number there."""
    rows = [
        (part.file.path, part.file.compression, part.offset, part.first, len(part.chosen))
        for part in parts
    ]
    columns = [np.array(column) for column in zip(*rows, strict=True)]
    totals = np.array([len(part.file.labels) for part in parts])
    chosen = np.concatenate([part.chosen for part in parts])
    starts = np.cumsum([0, *(len(part.chosen) for part in parts)])

    def read(which: tf.Tensor) -> tf.data.Dataset:
        path, compression, offset, first, length = (tf.gather(each, which) for each in columns)
        total, start = tf.gather(totals, which), tf.gather(starts, which) - first

        def is_wanted(index: tf.Tensor, record: tf.Tensor) -> tf.Tensor:
            is_as_counted = tf.equal(tf.equal(record, b""), tf.equal(index, total))
            check = tf.raw_ops.Assert(
                condition=is_as_counted, data=[path, record_files.HAS_CHANGED]
            )
            with tf.control_dependencies([check]):
                return index < total

        # TFRecordDataset's class takes no offset.
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=path,
            compression_type=compression,
            buffer_size=_READ_BYTES,
            byte_offsets=offset,
        )
        records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        # An empty record marks the file's end, which must be where it was when it was counted.
        records = records.concatenate(tf.data.Dataset.from_tensors(b"")).enumerate(first)
        records = records.take(length + tf.cast(tf.equal(first + length, total), tf.int64))
        records = records.filter(_plain(is_wanted))
        if not chosen.all():
            records = records.filter(_plain(lambda index, _: tf.gather(chosen, start + index)))
        return records.map(_plain(lambda index, record: (path, index, record)))

    reader: Callable[[tf.Tensor], tf.data.Dataset] = _plain(read)
    return reader


def _decoded(records: tf.data.Dataset, like: RecordFile, frame: Framing) -> tf.data.Dataset:
    """An image that cannot be decoded is named, and keeps its place as a row of weight 0."""
    schema = like.schema
    assert schema is not None
    features = {
        schema.image: tf.io.FixedLenFeature([], tf.string),
        schema.label: tf.io.FixedLenFeature([], tf.int64),
    }

    def decode(record: tf.Tensor) -> Row:
        parsed = tf.io.parse_single_example(record, features)
        if side := schema.raw_side:
            planes = tf.reshape(tf.io.decode_raw(parsed[schema.image], tf.uint8), [3, side, side])
            image = tf.transpose(planes, [1, 2, 0])
        else:
            image = framing.decode(parsed[schema.image])
        image = image if side == frame.size else frame(image)
        return image, tf.cast(parsed[schema.label], tf.int32), tf.constant(1.0)

    def blank(path: tf.Tensor, index: tf.Tensor) -> Row:
        words = ["Warning: Skipping ", path, ", record ", tf.as_string(index)]
        with tf.control_dependencies(
            [tf.print(tf.strings.join(words) + ": it cannot be decoded.")]
        ):
            weight = tf.identity(0.0)
        return tf.zeros([frame.size, frame.size, 3], tf.uint8), tf.constant(0), weight

    def either(path: tf.Tensor, index: tf.Tensor, record: tf.Tensor) -> tf.data.Dataset:
        one: Callable[[Any], tf.data.Dataset] = tf.data.Dataset.from_tensors
        decoded = one(record).map(_plain(decode)).ignore_errors()
        return decoded.concatenate(one((path, index)).map(_plain(blank))).take(1)

    return records.interleave(
        _plain(either), _DECODED_AT_ONCE, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True
    )
