"""Makes an `input_fn` of TFRecords with TensorFlow's ops alone, so that any host can run it.

Nothing is held in memory but a shuffle buffer. Each host reads its own files, and finds its place
in them from the global step.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tpu_trainer.common.errors import UsageError
from tpu_trainer.input import batches, framing
from tpu_trainer.input.augmentation import Augmentation
from tpu_trainer.input.examples import Examples
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.record_files import Record, RecordFile

_SHUFFLE_BUFFER = 4096
_OPEN_FILES = 8
_DECODED_AT_ONCE = 16

_plain = tf.autograph.experimental.do_not_convert
Row = tuple[tf.Tensor, tf.Tensor, tf.Tensor]  # An image, its label and its weight.


@dataclasses.dataclass(frozen=True)
class _Part:
    file: RecordFile
    chosen: NDArray[np.bool_]  # For each of its records.


def can_stream(examples: Examples) -> bool:
    return all(isinstance(example.read, Record) for example in examples)


def training_input_fn(
    examples: Examples, frame: Framing, augmentation: Augmentation | None, seed: int
) -> batches.InputFn:
    parts = _parts_of(examples)

    def input_fn(params: batches.Params) -> tf.data.Dataset:
        (host, hosts), size = batches.share_of(params), params["batch_size"]
        own = _share(parts, host, hosts)
        count = sum(int(part.chosen.sum()) for part in own)
        step = tf.compat.v1.train.get_or_create_global_step().read_value()

        def epoch(number: tf.Tensor) -> tf.data.Dataset:
            key = tf.stack([seed * hosts + host, number])
            order = tf.random.experimental.stateless_shuffle(tf.range(len(own)), key)
            mixing = tf.random.stateless_uniform([], key, 1, 2**31 - 1, tf.int64)
            records = _records(own, order, _OPEN_FILES)
            return records.shuffle(min(count, _SHUFFLE_BUFFER), mixing, False)

        def finish(number: tf.Tensor, batch: Row) -> Any:
            images, labels, weights = batch
            if augmentation:
                key = tf.stack([seed * hosts + host, -1 - number])
                draws = tf.random.stateless_uniform([size, augmentation.draws], key)
                images = augmentation(images, draws)
            return {"image": images, "weight": weights}, labels

        epochs = tf.data.Dataset.range(step * size // count, batches.FOREVER)
        records = epochs.flat_map(_plain(epoch)).skip(step * size % count)
        rows = _decoded(records, own[0].file, frame).batch(size, drop_remainder=True)
        finished = rows.enumerate(step).map(_plain(finish), tf.data.AUTOTUNE, deterministic=True)
        return finished.prefetch(batches.PREFETCHED)

    return input_fn


def evaluation_input_fn(examples: Examples, frame: Framing) -> batches.InputFn:
    """Gives each example once, in the files' order. All of them must be decodable."""
    parts = _parts_of(examples)

    def input_fn(params: batches.Params) -> tf.data.Dataset:
        (host, hosts), size = batches.share_of(params), params["batch_size"]
        weight = batches.evaluation_weight(len(examples), size)

        def fill(images: tf.Tensor, labels: tf.Tensor, weights: tf.Tensor) -> Any:
            places, count = tf.range(size), tf.size(labels)
            picks = tf.minimum(places, count - 1)
            weights = tf.gather(weights, picks) * tf.cast(places < count, tf.float32) * weight
            return {"image": tf.gather(images, picks), "weight": weights}, tf.gather(labels, picks)

        records = _records(parts, tf.range(len(parts)), 1).batch(size).shard(hosts, host).unbatch()
        rows = _decoded(records, parts[0].file, frame)
        return rows.batch(size).map(_plain(fill)).prefetch(batches.PREFETCHED)

    return input_fn


def _parts_of(examples: Examples) -> list[_Part]:
    parts: dict[RecordFile, _Part] = {}
    for example in examples:
        assert isinstance(example.read, Record)
        file = example.read.file
        if file not in parts:
            parts[file] = _Part(file, np.zeros(file.count, bool))
        parts[file].chosen[example.read.index] = True
    first, *others = parts
    for file in others:
        if file.schema != first.schema:
            raise UsageError(
                f"Streamed files must have one schema; {file.path} differs from {first.path}. "
                "Rewrite them with `tpu-trainer data convert`."
            )
    return list(parts.values())


def _share(parts: Sequence[_Part], host: int, hosts: int) -> list[_Part]:
    """Whole files where that is fair to within a tenth, and else every so many records."""
    shares: list[list[_Part]] = [[] for _ in range(hosts)]
    counts = np.zeros(hosts, int)
    for part in sorted(parts, key=lambda part: -part.chosen.sum()):
        shares[counts.argmin()].append(part)
        counts[counts.argmin()] += part.chosen.sum()
    if counts.min() >= 0.9 * counts.max():
        return shares[host]
    if counts.sum() < hosts:
        raise UsageError(f"{hosts} hosts need as many training images; there are {counts.sum()}.")
    starts = np.cumsum([0, *(part.chosen.sum() for part in parts)])
    return [
        _Part(part.file, part.chosen & ((start + part.chosen.cumsum()) % hosts == host))
        for part, start in zip(parts, starts, strict=False)
    ]


def _records(parts: Sequence[_Part], order: tf.Tensor, open_files: int) -> tf.data.Dataset:
    """The chosen records, each with its file's path and its number there."""
    paths = [part.file.path for part in parts]
    compressions = [part.file.compression for part in parts]
    chosen = np.concatenate([part.chosen for part in parts])
    starts = np.cumsum([0, *(len(part.chosen) for part in parts)])

    def read(which: tf.Tensor) -> tf.data.Dataset:
        path, start = tf.gather(paths, which), tf.gather(starts, which)
        records = tf.data.TFRecordDataset(path, tf.gather(compressions, which)).enumerate()
        if not chosen.all():
            records = records.filter(_plain(lambda index, _: tf.gather(chosen, start + index)))
        return records.map(_plain(lambda index, record: (path, index, record)))

    return tf.data.Dataset.from_tensor_slices(order).interleave(_plain(read), open_files)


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
