"""Makes an `input_fn` of a split.

A batch is a pure function of its number, so the global step is the input's whole position: a run
that stops, for an evaluation or for good, goes on with exactly the batch that was next.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tpu_trainer.input.augmentation import Augmentation, Draws
from tpu_trainer.input.examples import Pixels, Split

InputFn = Callable[[Mapping[str, Any]], tf.data.Dataset]
Batch = tuple[Pixels, NDArray[np.int32], NDArray[np.float32]]  # Images, labels and weights.

_FOREVER = 2**62
_PREFETCHED = 2


class TrainingStream:
    """Endless epochs, each in its own order. An example's draws depend on (seed, epoch, index)."""

    def __init__(self, split: Split, augmentation: Augmentation | None, seed: int) -> None:
        self._split = split
        self._augmentation = augmentation
        self._seed = seed
        self._epoch = functools.lru_cache(maxsize=2)(self._make_epoch)

    def batch(self, number: int, size: int) -> Batch:
        epochs, places = np.divmod(np.arange(number * size, (number + 1) * size), len(self._split))
        indices, draws = [], []
        for epoch in np.unique(epochs):
            order, epoch_draws = self._epoch(int(epoch))
            indices.append(order[places[epochs == epoch]])
            draws.append(epoch_draws[indices[-1]])
        chosen = np.concatenate(indices)
        images = self._split.images[chosen]
        if self._augmentation:
            images = self._augmentation(images, np.concatenate(draws))
        return images, self._split.labels[chosen], np.ones(size, np.float32)

    def _make_epoch(self, epoch: int) -> tuple[NDArray[np.int64], Draws]:
        random, count = np.random.default_rng([self._seed, epoch]), len(self._split)
        each = self._augmentation.draws if self._augmentation else 0
        return random.permutation(count), random.random((count, each), np.float32)


def training_input_fn(
    split: Split, augmentation: Augmentation | None = None, seed: int = 0
) -> InputFn:
    """Gives `({"image": uint8, "weight": 1}, label)`, one batch for each global step."""
    stream = TrainingStream(split, augmentation, seed)

    def input_fn(params: Mapping[str, Any]) -> tf.data.Dataset:
        first = tf.compat.v1.train.get_or_create_global_step().read_value()
        numbers = tf.data.Dataset.range(first, _FOREVER)
        return _dataset(numbers, stream.batch, split, params["batch_size"])

    return input_fn


def evaluation_input_fn(split: Split) -> InputFn:
    """Gives each example once, in order. Rows of weight 0 fill the last batch.

    The other rows weigh a little over 1, so that the mean over all rows, which is what an
    estimator reports as its loss, is the mean over the examples.
    """
    count = len(split)

    def batch(number: int, size: int) -> Batch:
        places = np.arange(number * size, (number + 1) * size)
        weights = (places < count) * ((count + -count % size) / count)
        chosen = np.minimum(places, count - 1)
        return split.images[chosen], split.labels[chosen], weights.astype(np.float32)

    def input_fn(params: Mapping[str, Any]) -> tf.data.Dataset:
        size = params["batch_size"]
        return _dataset(tf.data.Dataset.range(-(-count // size)), batch, split, size)

    return input_fn


def _dataset(
    numbers: tf.data.Dataset, batch: Callable[[int, int], Batch], split: Split, size: int
) -> tf.data.Dataset:
    # The images stay in Python: as constants they would be copied into every graph and checkpoint.
    def fetch(number: tf.Tensor) -> tuple[dict[str, tf.Tensor], tf.Tensor]:
        images, labels, weights = tf.numpy_function(
            lambda n: batch(int(n), size),
            [number],
            [tf.uint8, tf.int32, tf.float32],
            stateful=False,
        )
        images.set_shape([size, *split.images.shape[1:]])
        labels.set_shape([size])
        weights.set_shape([size])
        return {"image": images, "weight": weights}, labels

    return numbers.map(tf.autograph.experimental.do_not_convert(fetch)).prefetch(_PREFETCHED)
