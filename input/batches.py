"""Makes an `input_fn` of a table.

A batch is a pure function of its number, so the global step is the input's whole position: a run
that stops, for an evaluation or for good, goes on with exactly the batch that was next.
"""

import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tpu_trainer.common.errors import UsageError
from tpu_trainer.input import decoding
from tpu_trainer.input.augmentation import Augmentation
from tpu_trainer.input.examples import Examples, Pixels
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.tables import Indices, Table

Params = Mapping[str, Any]
InputFn = Callable[[Params], tf.data.Dataset]
Floats = NDArray[np.float32]
Choice = tuple[Indices, Floats, Floats]  # A batch's rows, weights and random numbers.

FOREVER = 2**62
PREFETCHED = 2
# Small batches make short steps, so more of those are kept ready.
_MOST_PREFETCHED, _PREFETCHED_BYTES = 16, 2**23
_MOST_AT_ONCE = 16  # Batches that are made side by side.


class Epochs:
    """Endless epochs, each in its own order. Random numbers depend on (seed, epoch, example)."""

    def __init__(self, count: int, draws: int, seed: int) -> None:
        self._count = count
        self._draws = draws
        self._seed = seed
        self._epoch = functools.lru_cache(maxsize=2)(self._make_epoch)
        self._lock = threading.Lock()  # Or every thread would make a new epoch's order.

    def batch(self, number: int, size: int) -> Choice:
        epochs, places = np.divmod(np.arange(number * size, (number + 1) * size), self._count)
        indices, draws = [], []
        for epoch in np.unique(epochs):
            with self._lock:
                order, epoch_draws = self._epoch(int(epoch))
            indices.append(order[places[epochs == epoch]])
            draws.append(epoch_draws[indices[-1]])
        return np.concatenate(indices), np.ones(size, np.float32), np.concatenate(draws)

    def _make_epoch(self, epoch: int) -> tuple[Indices, Floats]:
        random = np.random.default_rng([self._seed, epoch])
        order = random.permutation(self._count)
        return order, random.random((self._count, self._draws), np.float32)


def training_input_fn(
    table: Table, augmentation: Augmentation | None = None, seed: int = 0
) -> InputFn:
    """Gives `({"image": uint8, "weight": 1}, label)`, one batch for each global step.

    Each of several hosts gives its own part of the same batch.
    """
    epochs = Epochs(len(table.labels), augmentation.draws if augmentation else 0, seed)

    def input_fn(params: Params) -> tf.data.Dataset:
        host, hosts = shard_of(params)
        first = tf.compat.v1.train.get_or_create_global_step().read_value()
        numbers = tf.data.Dataset.range(first * hosts + host, FOREVER, hosts)
        return _dataset(numbers, epochs.batch, table, params, augmentation)

    return input_fn


def evaluation_input_fn(table: Table) -> InputFn:
    """Gives each example once, in order. Rows of weight 0 fill the last batch."""
    count = len(table.labels)

    def batch(number: int, size: int) -> Choice:
        places = np.arange(number * size, (number + 1) * size)
        weights = ((places < count) * evaluation_weight(count, size)).astype(np.float32)
        return np.minimum(places, count - 1), weights, np.empty((size, 0), np.float32)

    def input_fn(params: Params) -> tf.data.Dataset:
        host, hosts = shard_of(params)
        numbers = tf.data.Dataset.range(host, -(-count // params["batch_size"]), hosts)
        return _dataset(numbers, batch, table, params)

    return input_fn


def prediction_input_fn(examples: Examples, frame: Framing, note: Callable[[int], None]) -> InputFn:
    """Decodes as it goes. `note` hears the index of each image that is given, in their order."""

    def images() -> Iterator[Pixels]:
        for index, image in decoding.usable(examples, frame, "Predicting"):
            note(index)
            yield image

    def input_fn(params: Params) -> tf.data.Dataset:
        one = tf.TensorSpec([frame.size, frame.size, 3], tf.uint8)
        rows = tf.data.Dataset.from_generator(images, output_signature=one)
        return _ahead(tf.data.Dataset.zip({"image": rows.batch(params["batch_size"])}))

    return input_fn


def blank_input_fn(image_size: int) -> InputFn:
    """Black images of class 0, for when only the shapes matter."""

    def input_fn(params: Params) -> tf.data.Dataset:
        shard_of(params)  # Any shard of these is as good as another.
        row = {"image": tf.zeros([image_size, image_size, 3], tf.uint8), "weight": 1.0}, 0
        return tf.data.Dataset.from_tensors(row).repeat().batch(params["batch_size"], True)

    return input_fn


def evaluation_weight(count: int, batch_size: int) -> float:
    """A little over 1, so that an estimator's loss, a mean over all rows, is the examples' mean."""
    return (count + -count % batch_size) / count


def shard_of(params: Params) -> tuple[int, int]:
    """Which of how many calls of `input_fn` this is."""
    context = params.get("context")
    index, count = context.current_input_fn_deployment()[1:3] if context else (0, 1)
    return index, count


def _dataset(
    numbers: tf.data.Dataset,
    choose: Callable[[int, int], Choice],
    table: Table,
    params: Params,
    augmentation: Augmentation | None = None,
) -> tf.data.Dataset:
    if getattr(params.get("context"), "is_remote", False):
        raise UsageError(
            "A named TPU or a pod reads its input itself, and can read only TFRecords. Write them "
            "with `tpu-trainer data convert --output_dir=gs://...`, and use that as --data_dir."
        )
    size, (key, dtype, shape) = params["batch_size"], table.feature

    def gather(number: np.int64) -> tuple[NDArray[Any], ...]:
        indices, weights, draws = choose(int(number), size)
        values, is_read = table.rows(indices)
        return values, table.labels[indices].astype(np.int32), weights * is_read, draws

    # The images stay in Python: as constants they would be copied into every graph and checkpoint.
    def fetch(number: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        dtypes = [tf.as_dtype(dtype), tf.int32, tf.float32, tf.float32]
        values, labels, weights, draws = tf.numpy_function(gather, [number], dtypes, stateful=False)
        values.set_shape([size, *shape])
        labels.set_shape([size])
        weights.set_shape([size])
        if augmentation:
            values = augmentation(values, tf.ensure_shape(draws, [size, augmentation.draws]))
        return {key: values, "weight": weights}, labels

    fit = _PREFETCHED_BYTES // (size * math.prod(shape) * dtype.itemsize)
    plain = tf.autograph.experimental.do_not_convert(fetch)
    at_once = _batches_at_once()
    fetched = numbers.map(plain, at_once, deterministic=True) if at_once else numbers.map(plain)
    return _ahead(fetched, min(max(fit, PREFETCHED), _MOST_PREFETCHED))


def _batches_at_once() -> int | None:
    """None where the CPU runs the model too: there, more threads would only take its cores."""
    if not any(each.device_type in ("TPU", "GPU") for each in tf.config.list_logical_devices()):
        return None
    return min(os.cpu_count() or 1, _MOST_AT_ONCE)


def _ahead(dataset: tf.data.Dataset, count: int = PREFETCHED) -> tf.data.Dataset:
    """There is nothing to tune, and ending a call could mean waiting for the autotuner to wake."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.prefetch(count).with_options(options)
