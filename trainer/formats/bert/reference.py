"""BERT's outputs from Hugging Face's weights as they are, in NumPy and float64.

It shares no names or layouts with `variables.py`, so that it can find that file's mistakes.
"""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tpu_trainer.formats.bert import variables
from tpu_trainer.formats.bert.config import LAYER_NORM_EPSILON, BertConfig
from tpu_trainer.formats.bert.weights import Weights

Array = NDArray[Any]

EXACT_GELU = "exact_gelu"
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    EXACT_GELU: lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "gelu": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "linear": lambda x: x,
}
_SAMPLE_LENGTH = 16


@dataclasses.dataclass(frozen=True)
class Batch:
    """BERT's inputs, each of shape [batch, length]."""

    token_ids: Array
    segment_ids: Array
    mask: Array

    @classmethod
    def sample(cls, config: BertConfig, first_token: int) -> Self:
        """Two rows of random tokens, in every segment. The second row ends in padding."""
        length = min(_SAMPLE_LENGTH, config.max_position_embeddings)
        token_ids = np.random.default_rng(0).integers(config.vocab_size, size=(2, length))
        token_ids[:, 0] = first_token
        positions = np.tile(np.arange(length), (2, 1))
        mask = positions <= [[length], [length * 3 // 4]]
        return cls(token_ids, positions * config.type_vocab_size // length, mask)


def outputs(
    weights: Weights, config: BertConfig, parts: Collection[str], batch: Batch, activation: str
) -> dict[str, Array]:
    """The output of each of `parts`, by its name."""
    activate = _ACTIVATIONS[activation]

    def linear(module: str, x: Array) -> Array:
        result: Array = x @ weights[f"{module}.weight"].T + weights[f"{module}.bias"]
        return result

    def layer_norm(module: str, x: Array) -> Array:
        deviation = np.sqrt(x.var(-1, keepdims=True) + LAYER_NORM_EPSILON)
        standard = (x - x.mean(-1, keepdims=True)) / deviation
        result: Array = standard * weights[f"{module}.weight"] + weights[f"{module}.bias"]
        return result

    def attention(module: str, x: Array) -> Array:
        query, key, value = (
            np.stack(np.split(linear(f"{module}.{name}", x), config.num_attention_heads, -1))
            for name in ("query", "key", "value")
        )
        scores = query @ key.swapaxes(-1, -2) / math.sqrt(query.shape[-1])
        scores = np.where(batch.mask[:, None, :], scores, -np.inf)
        odds = np.exp(scores - scores.max(-1, keepdims=True))
        return np.concatenate(odds / odds.sum(-1, keepdims=True) @ value, -1)

    words = weights["embeddings.word_embeddings.weight"]
    x = words[batch.token_ids].astype(np.float64)
    x += weights["embeddings.token_type_embeddings.weight"][batch.segment_ids]
    x += weights["embeddings.position_embeddings.weight"][: x.shape[1]]
    x = layer_norm("embeddings.LayerNorm", x)
    for layer in (f"encoder.layer.{number}" for number in range(config.num_hidden_layers)):
        attended = linear(
            f"{layer}.attention.output.dense", attention(f"{layer}.attention.self", x)
        )
        x = layer_norm(f"{layer}.attention.output.LayerNorm", x + attended)
        wide = activate(linear(f"{layer}.intermediate.dense", x))
        x = layer_norm(f"{layer}.output.LayerNorm", x + linear(f"{layer}.output.dense", wide))

    def pooled() -> Array:
        result: Array = np.tanh(linear("pooler.dense", x[:, 0]))
        return result

    def token_logits() -> Array:
        transformed = activate(linear("cls.predictions.transform.dense", x))
        bias = weights.get("cls.predictions.decoder.bias", weights.get("cls.predictions.bias"))
        transformed = layer_norm("cls.predictions.transform.LayerNorm", transformed)
        result: Array = transformed @ words.T + np.asarray(bias)
        return result

    heads: dict[str, Callable[[], Array]] = {
        variables.ENCODER: lambda: x,
        variables.POOLER: pooled,
        variables.CLASSIFIER: lambda: linear("classifier", pooled()),
        variables.NEXT_SENTENCE: lambda: linear("cls.seq_relationship", pooled()),
        variables.SQUAD: lambda: linear("qa_outputs", x),
        variables.MASKED_LM: token_logits,
    }
    return {part: heads[part]() for part in parts}
