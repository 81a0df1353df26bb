"""Checks logits, labels and weights: as the graph is built where possible, and else as it runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tpu_trainer.common.errors import UsageError


def logits_of_width(logits: Any, width: int) -> tf.Tensor:
    """Returns them as float32."""
    logits = tf.cast(logits, tf.float32)
    rule = f"logits must have shape [D0, ..., DN, {width}]"
    is_ranked = logits.shape.rank is not None
    if is_ranked and (logits.shape.rank < 2 or not logits.shape[-1:].is_compatible_with([width])):
        raise UsageError(f"{rule}; received {logits.shape}.")
    if is_ranked and logits.shape[-1:].is_fully_defined():
        return logits
    shape = tf.shape(logits)
    holds = (tf.rank(logits) >= 2) & tf.reduce_all(tf.equal(shape[-1:], width))
    return _requiring(logits, holds, rule, shape)


def aligned(what: str, tensor: Any, logits: tf.Tensor, widths: Sequence[int]) -> tf.Tensor:
    """Returns it with the logits' shape, but for a last dimension that is one of `widths`.

    A last dimension of 1 may be left out.
    """
    if isinstance(tensor, tf.SparseTensor | tf.compat.v1.SparseTensorValue):
        raise UsageError(f"{what} must be dense; received a SparseTensor. Use tf.sparse.to_dense.")
    tensor = tf.convert_to_tensor(tensor)
    given = tensor.shape
    if given.rank is None or logits.shape.rank is None:
        missing = tf.cast(tf.equal(tf.rank(tensor), tf.rank(logits) - 1), tf.int32)
        tensor = tf.reshape(tensor, tf.concat([tf.shape(tensor), tf.ones([missing], tf.int32)], 0))
    elif given.rank == logits.shape.rank - 1:
        tensor = tensor[..., None]
    leading = logits.shape[:-1] if logits.shape.rank else logits.shape
    if not any(tensor.shape.is_compatible_with(leading.concatenate([each])) for each in widths):
        raise UsageError(f"{_rule(what, widths)}; received {given}, for logits of {logits.shape}.")
    return aligned_when_run(what, tensor, logits, widths)


def aligned_when_run(
    what: str, tensor: tf.Tensor, logits: tf.Tensor, widths: Sequence[int]
) -> tf.Tensor:
    is_known = tensor.shape.is_fully_defined() and logits.shape.is_fully_defined()
    if is_known and any(tensor.shape == logits.shape[:-1].concatenate([each]) for each in widths):
        return tensor
    shape, wanted = tf.shape(tensor), tf.shape(logits)
    shared = tf.minimum(tf.size(shape), tf.size(wanted)) - 1
    holds = (
        tf.equal(tf.size(shape), tf.size(wanted))
        & tf.reduce_all(tf.equal(shape[:shared], wanted[:shared]))
        & tf.reduce_any(tf.equal(shape[-1:, None], widths))
    )
    return _requiring(tensor, holds, _rule(what, widths), shape, "for logits of", wanted)


def labels_within(labels: tf.Tensor, most: float | None, remedy: str = "") -> tf.Tensor:
    """Requires them to lie between 0 and `most`."""
    lowest, highest = tf.reduce_min(labels), tf.reduce_max(labels)
    holds = lowest >= 0 if most is None else (lowest >= 0) & (highest <= most)
    rule = "labels must be at least 0" if most is None else f"labels must be from 0 to {most}"
    known = None if tf.executing_eagerly() else tf.get_static_value(labels)
    if known is not None and (np.any(known < 0) or (most is not None and np.any(known > most))):
        # The error that running it would give, but sooner.
        message = f"{rule}{remedy}; received from {known.min()} to {known.max()}."
        raise tf.errors.InvalidArgumentError(None, None, message)
    return _requiring(labels, holds, rule + remedy, "from", lowest, "to", highest)


def _rule(what: str, widths: Sequence[int]) -> str:
    last = " or ".join(map(str, sorted(set(widths))))
    return f"{what} must have the logits' shape, with a last dimension of {last}"


def _requiring(tensor: tf.Tensor, holds: tf.Tensor, rule: str, *received: Any) -> tf.Tensor:
    if tf.executing_eagerly():
        if not holds:
            shown = (each if isinstance(each, str) else str(each.numpy()) for each in received)
            raise UsageError(f"{rule}; received {' '.join(shown)}.")
        return tensor
    with tf.control_dependencies([tf.Assert(holds, [f"{rule}; received", *received], 8)]):
        return tf.identity(tensor)
