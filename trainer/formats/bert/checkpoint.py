"""Writes Google's checkpoint, and computes BERT's outputs from what the files then hold."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.formats.bert import variables
from tpu_trainer.formats.bert.config import LAYER_NORM_EPSILON, BertConfig
from tpu_trainer.formats.bert.reference import Array, Batch
from tpu_trainer.formats.bert.weights import Weights

_ACTIVATIONS = {
    "gelu": functools.partial(tf.nn.gelu, approximate=True),
    "relu": tf.nn.relu,
    "tanh": tf.tanh,
    "linear": tf.identity,
}


def write(prefix: str, values: Weights) -> None:
    """Writes a name-based checkpoint of one shard."""
    with _on_cpu():
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=list(values),
            shape_and_slices=[""] * len(values),
            tensors=list(values.values()),
        )


def outputs(
    prefix: str, config: BertConfig, parts: Collection[str], batch: Batch
) -> dict[str, Array]:
    """The output of each of `parts`, by its name, in TensorFlow and float32."""
    read = tf.train.load_checkpoint(prefix).get_tensor
    activate = _ACTIVATIONS[config.hidden_act]

    def dense(scope: str, x: tf.Tensor) -> tf.Tensor:
        return tf.tensordot(x, read(f"{scope}/kernel"), 1) + read(f"{scope}/bias")

    def layer_norm(scope: str, x: tf.Tensor) -> tf.Tensor:
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        beta, gamma = read(f"{scope}/beta"), read(f"{scope}/gamma")
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, LAYER_NORM_EPSILON)

    def attention(scope: str, x: tf.Tensor) -> tf.Tensor:
        by_head = [*x.shape[:2], config.num_attention_heads, -1]
        query, key, value = (
            tf.reshape(dense(f"{scope}/{name}", x), by_head) for name in ("query", "key", "value")
        )
        scores = tf.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
        probabilities = tf.nn.softmax(tf.where(batch.mask[:, None, None], scores, tf.float32.min))
        return tf.reshape(tf.einsum("bhqk,bkhd->bqhd", probabilities, value), x.shape)

    def encode() -> tf.Tensor:
        x = tf.constant(
            read("bert/embeddings/word_embeddings")[batch.token_ids]
            + read("bert/embeddings/token_type_embeddings")[batch.segment_ids]
            + read("bert/embeddings/position_embeddings")[: batch.token_ids.shape[1]]
        )
        x = layer_norm("bert/embeddings/LayerNorm", x)
        for layer in (f"bert/encoder/layer_{n}" for n in range(config.num_hidden_layers)):
            x += dense(f"{layer}/attention/output/dense", attention(f"{layer}/attention/self", x))
            x = layer_norm(f"{layer}/attention/output/LayerNorm", x)
            x += dense(f"{layer}/output/dense", activate(dense(f"{layer}/intermediate/dense", x)))
            x = layer_norm(f"{layer}/output/LayerNorm", x)
        return x

    def logits(scope: str, x: tf.Tensor, weights: str | None = None) -> tf.Tensor:
        matrix = read(weights or f"{scope}output_weights")
        return tf.einsum("...h,ch->...c", x, matrix) + read(f"{scope}output_bias")

    def pooled(x: tf.Tensor) -> tf.Tensor:
        return tf.tanh(dense("bert/pooler/dense", x[:, 0]))

    def token_logits(x: tf.Tensor) -> tf.Tensor:
        x = activate(dense("cls/predictions/transform/dense", x))
        x = layer_norm("cls/predictions/transform/LayerNorm", x)
        return logits("cls/predictions/", x, "bert/embeddings/word_embeddings")

    heads: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
        variables.ENCODER: tf.identity,
        variables.POOLER: pooled,
        variables.CLASSIFIER: lambda x: logits("", pooled(x)),
        variables.NEXT_SENTENCE: lambda x: logits("cls/seq_relationship/", pooled(x)),
        variables.SQUAD: lambda x: logits("cls/squad/", x),
        variables.MASKED_LM: token_logits,
    }
    with _on_cpu():
        encoded = encode()
        return {part: heads[part](encoded).numpy() for part in parts}


@contextlib.contextmanager
def _on_cpu() -> Iterator[None]:
    """An accelerator's matmuls round too coarsely for the comparison."""
    with tf_internals.eager(), tf.device("CPU:0"):
        yield
