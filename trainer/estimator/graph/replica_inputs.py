"""Turns what `input_fn` returns into a batch for each replica."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import TpuRuleError, UnsupportedError, UsageError
from tpu_trainer.estimator.graph import batch_fitting
from tpu_trainer.estimator.graph.input_sharding import DATASETS, CallInputFn, Input, call_for_hosts
from tpu_trainer.estimator.graph.replication import InputMode, Replication
from tpu_trainer.estimator.modes import ModeKeys


class NotDenseError(TpuRuleError, UnsupportedError):
    """A sparse or ragged input, which only a step with no replicas can take."""


@dataclasses.dataclass
class Feed:
    """One replica's view of the input."""

    features: Any = None
    labels: Any = None
    initializers: list[tf.Operation] = dataclasses.field(default_factory=list)
    replica_inputs: list[tuple[tf.Tensor, list[tf.Tensor]]] = dataclasses.field(
        default_factory=list
    )
    # The last step may be padded. These count its real rows and replicas.
    real_rows: tf.Tensor | None = None
    real_replicas: tf.Tensor | None = None
    real_rows_by_replica: tf.Tensor | None = None  # If `batch_fitting` has filled the batches.
    is_sharded: bool = False  # Whether `input_fn` took only this worker's part of the data.


def build_feed(call_input_fn: CallInputFn, replication: Replication, mode: str) -> Feed:
    feed = Feed()
    inputs = call_for_hosts(call_input_fn, replication)
    feed.is_sharded = inputs[0].is_sharded
    shard = replication.placement.local_replicas // sum(each.turns for each in inputs)
    batches = []
    for each in inputs:
        with tf.device(each.device):
            if replication.input_mode is InputMode.WHOLE:
                feed.features, feed.labels = _puller(feed, each.source)()
                if replication.fits_batches and mode == ModeKeys.EVAL:
                    feed.real_rows = _rows_of(feed.features if feed.labels is None else feed.labels)
                return feed
            batches += _replica_batches(feed, each, shard, replication, mode)
    feed.features, feed.labels = _placeholders(feed, batches, replication)
    return feed


def _replica_batches(
    feed: Feed, given: Input, shard: int, replication: Replication, mode: str
) -> list[Any]:
    """A batch for each of the `shard` replicas of each of the input's turns."""
    source, input_mode = given.source, replication.input_mode
    if replication.fits_batches and batch_fitting.can_fit(source):
        if mode == ModeKeys.EVAL:
            return _fitted_batches(feed, source, replication)
        size = replication.input_params["batch_size"]
        source = source.rebatch(size, drop_remainder=mode == ModeKeys.TRAIN)
    if input_mode is InputMode.OWN_INPUT:
        return [_puller(feed, source)()]
    if input_mode is InputMode.IN_TURN:
        if not isinstance(source, DATASETS):
            raise UsageError(
                "With PER_HOST_V2 or train_distribute, input_fn must return a tf.data.Dataset; "
                f"received {source!r}."
            )
        if mode != ModeKeys.PREDICT:
            are_full = mode == ModeKeys.TRAIN or replication.full_steps_only
            return _consecutive_batches(feed, source, shard * given.turns, are_full)
        source = source.rebatch(replication.global_batch_size)
    pull = _puller(feed, source)
    batches: list[Any] = []
    for _ in range(given.turns):
        batch = _pad(feed, pull(), replication) if mode == ModeKeys.PREDICT else pull()
        batches += (
            [batch] * shard
            if input_mode is InputMode.BROADCAST
            else _split(batch, shard, replication)
        )
    return batches


def _iterator(feed: Feed, dataset: tf.data.Dataset) -> v1.data.Iterator:
    iterator = v1.data.make_initializable_iterator(dataset)
    feed.initializers.append(iterator.initializer)
    return iterator


def _puller(feed: Feed, source: Any) -> Callable[[], tuple[Any, Any]]:
    pull = _iterator(feed, source).get_next if isinstance(source, DATASETS) else lambda: source
    return lambda: _features_and_labels(pull())


def _features_and_labels(batch: Any) -> tuple[Any, Any]:
    if batch is None:
        raise UsageError("input_fn must return a tf.data.Dataset or tensors; it returned None.")
    if not isinstance(batch, list | tuple):
        return batch, None
    if len(batch) != 2:
        raise UsageError(
            f"input_fn must give features, or (features, labels); it gave {len(batch)} items. "
            "Put several features in a dictionary."
        )
    return batch[0], batch[1]


def _consecutive_batches(
    feed: Feed, dataset: tf.data.Dataset, replicas: int, are_full: bool
) -> list[Any]:
    if are_full:
        iterator = _iterator(feed, dataset)
        return [_features_and_labels(iterator.get_next()) for _ in range(replicas)]
    return [_features_and_labels(batch) for batch in _up_to(replicas, feed, dataset)]


def _fitted_batches(feed: Feed, dataset: tf.data.Dataset, replication: Replication) -> list[Any]:
    replicas = replication.replicas
    filled = batch_fitting.filled_batches(dataset, replication.model_params["batch_size"])
    batches, rows = zip(*_up_to(replicas, feed, filled), strict=True)
    feed.real_rows_by_replica = tf.where(tf.range(replicas) < feed.real_replicas, rows, 0)
    feed.real_rows = tf.reduce_sum(feed.real_rows_by_replica)
    return [_features_and_labels(batch) for batch in batches]


def _up_to(replicas: int, feed: Feed, dataset: tf.data.Dataset) -> list[Any]:
    """Evaluation must not drop the last few batches, so replicas with none repeat the first."""
    iterator = _iterator(feed, dataset)
    first = iterator.get_next()
    others = [iterator.get_next_as_optional() for _ in range(replicas - 1)]
    present = [optional.has_value() for optional in others]
    feed.real_replicas = 1 + tf.reduce_sum(tf.cast(present, tf.int32))
    batches = [
        tf.cond(has_value, optional.get_value, lambda: first)
        for has_value, optional in zip(present, others, strict=True)
    ]
    return [first, *batches]


def _rows_of(batch: Any) -> tf.Tensor | None:
    first = tf.nest.flatten(batch)[0]
    if isinstance(first, tf.RaggedTensor):
        return first.nrows(tf.int32)
    return tf.shape(first)[0] if tf.is_tensor(first) and first.shape.rank != 0 else None


def _tensors(batch: Any) -> list[tf.Tensor]:
    leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
    for leaf in leaves:
        if isinstance(leaf, tf.SparseTensor | tf.RaggedTensor):
            raise NotDenseError(
                f"Replicas take only dense tensors; input_fn gave a {type(leaf).__name__}. "
                "Make it dense and pad it, or use use_tpu=False."
            )
    return [tf.convert_to_tensor(leaf) for leaf in leaves]


def _repack(batch: Any, tensors: Sequence[tf.Tensor]) -> Any:
    remaining = iter(tensors)
    return tf.nest.map_structure(lambda leaf: None if leaf is None else next(remaining), batch)


def _batch_axes(batch: tuple[Any, Any], replication: Replication) -> list[int]:
    features, labels = (len(_tensors(part)) for part in batch)
    axes = replication.batch_axis
    if axes is None:
        return [0] * (features + labels)
    if len(axes) == features + labels:
        return list(axes)
    if len(axes) == 2:
        return [axes[0]] * features + [axes[1]] * labels
    raise UsageError(
        f"batch_axis must have an entry for features and for labels, or for each of their "
        f"{features + labels} tensors; received {axes}."
    )


def _pad(feed: Feed, batch: tuple[Any, Any], replication: Replication) -> Any:
    """Pads a short batch by repeating its last row, which is sure to be valid input."""
    tensors, axes = _tensors(batch), _batch_axes(batch, replication)
    if not all(t.shape.rank and axis < t.shape.rank for t, axis in zip(tensors, axes, strict=True)):
        return batch  # Refused later, with the other shapes that break the rules.
    rows = feed.real_rows = tf.shape(tensors[0])[axes[0]]
    size = tensors[0].shape.as_list()[axes[0]] or replication.global_batch_size
    assert size is not None
    size += -size % replication.replicas
    message = f"A batch for prediction may have at most {size} rows, the predict_batch_size."
    with tf.control_dependencies([tf.debugging.assert_less_equal(rows, size, message)]):
        picks = tf.minimum(tf.range(size), rows - 1)
    return _repack(batch, [tf.gather(t, picks, axis=a) for t, a in zip(tensors, axes, strict=True)])


def _split(batch: tuple[Any, Any], replicas: int, replication: Replication) -> list[Any]:
    pieces = []
    for tensor, axis in zip(_tensors(batch), _batch_axes(batch, replication), strict=True):
        _check_static(tensor)
        if replicas == 1:
            pieces.append([tensor])
            continue
        if axis >= tensor.shape.rank or tensor.shape.as_list()[axis] % replicas:
            raise UsageError(
                f"Each input is split among {replicas} replicas along axis {axis}; one has "
                f'shape {tensor.shape}. Batch it by params["batch_size"].'
            )
        pieces.append(_slices(tensor, replicas, axis))
    return [_repack(batch, own) for own in zip(*pieces, strict=True)]


def _slices(tensor: tf.Tensor, count: int, axis: int) -> list[tf.Tensor]:
    """As `tf.split`. Grappler would hoist each replica's wait for its turn above that: a cycle."""
    size = tensor.shape.as_list()
    size[axis] //= count
    steps = [length if each == axis % len(size) else 0 for each, length in enumerate(size)]
    return [tf.slice(tensor, [number * step for step in steps], size) for number in range(count)]


def _check_static(tensor: tf.Tensor) -> None:
    if not tensor.shape.is_fully_defined():
        remedy = "Pad every example to a fixed size, and call tf.ensure_shape."
        if tensor.shape.rank and tensor.shape[1:].is_fully_defined():
            remedy = "Batch with drop_remainder=True."
        raise TpuRuleError(
            f"With use_tpu=True every input must have a static shape; input_fn gave one of shape "
            f"{tensor.shape}. {remedy}"
        )


def _placeholders(feed: Feed, batches: list[Any], replication: Replication) -> Any:
    for tensors in zip(*map(_tensors, batches), strict=True):
        if replication.use_tpu:
            _check_static(tensors[0])
        placeholder = v1.placeholder(tensors[0].dtype, tensors[0].shape, name="replica_input")
        feed.replica_inputs.append((placeholder, list(tensors)))
    return _repack(batches[0], [placeholder for placeholder, _ in feed.replica_inputs])
