"""The part of `tf.contrib.layers` that tf-slim left out."""

from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1
import tf_slim

from tpu_trainer.common.errors import UsageError


def embed_sequence(
    ids: Any,
    vocab_size: int | None = None,
    embed_dim: int | None = None,
    unique: bool = False,  # It saved traffic to parameter servers, and changes no result.
    initializer: Any = None,
    regularizer: Any = None,
    trainable: bool = True,
    scope: Any = None,
    reuse: Any = None,
) -> tf.Tensor:
    """Looks `ids` up in the variable "embeddings", of `scope` or else "EmbedSequence"."""
    has_shape = bool(vocab_size and embed_dim)
    if not (has_shape or reuse):
        raise UsageError(
            "embed_sequence needs vocab_size and embed_dim, unless it reuses a variable; "
            f"received {vocab_size} and {embed_dim}."
        )
    with v1.variable_scope(scope, "EmbedSequence", [ids], reuse=reuse):
        table = tf_slim.model_variable(
            "embeddings",
            [vocab_size, embed_dim] if has_shape else None,
            initializer=initializer,
            regularizer=regularizer,
            trainable=trainable,
        )
        return v1.nn.embedding_lookup(table, ids)
