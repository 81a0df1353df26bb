"""Fits batches of any size to the static shapes that replicas need, with no padding by the user.

A model's loss is a mean over its batch, so a short batch cannot be filled with extra rows. But
repeating every row equally often changes no mean. So the rows that are left at the end of an
evaluation are cut into pieces whose sizes divide a replica's batch, and each piece is repeated to
fill one. The host then drops the repeats, and weights each loss by its real rows.
"""

from typing import Any

import tensorflow as tf

from tpu_trainer.estimator.graph.input_sharding import DATASETS

_plain = tf.autograph.experimental.do_not_convert


def can_fit(source: Any) -> bool:
    """Whether it is a dataset of dense batches whose only unknown dimension is the first."""
    return isinstance(source, DATASETS) and all(
        isinstance(spec, tf.TensorSpec)
        and spec.shape.rank
        and spec.shape.as_list()[0] is None
        and spec.shape[1:].is_fully_defined()
        for spec in tf.nest.flatten(tf.data.experimental.get_structure(source))
    )


def filled_batches(dataset: tf.data.Dataset, rows: int) -> tf.data.Dataset:
    """Gives `(batch, real_rows)`. Each batch has `rows` rows, of which the first are real."""
    divisors = [size for size in range(1, rows + 1) if rows % size == 0]
    largest = [0, *(max(size for size in divisors if size <= n) for n in range(1, rows + 1))]

    def pieces(_: tf.Tensor, batch: Any) -> tf.data.Dataset:
        total = tf.shape(tf.nest.flatten(batch)[0])[0]

        def next_span(start: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, Any]:
            size = tf.gather(largest, total - start)
            return start + size, (start, size)

        def repeated(start: tf.Tensor, size: tf.Tensor) -> tuple[Any, tf.Tensor]:
            picks = tf.ensure_shape(start + tf.range(rows) % size, [rows])
            return tf.nest.map_structure(lambda each: tf.gather(each, picks), batch), size

        spans = tf.data.Dataset.range(rows).scan(0, _plain(next_span))
        return spans.take_while(_plain(lambda _, size: size > 0)).map(_plain(repeated))

    # Numbering keeps a batch that is a tuple from being unpacked into arguments.
    return dataset.rebatch(rows).enumerate().flat_map(_plain(pieces))
