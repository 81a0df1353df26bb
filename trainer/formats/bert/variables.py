"""Which of Hugging Face's weights becomes which variable of Google's checkpoint."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import some_of
from tpu_trainer.formats.bert.config import BertConfig
from tpu_trainer.formats.bert.weights import Weights

ENCODER, POOLER, CLASSIFIER = "encoder", "pooler", "classifier"
MASKED_LM, NEXT_SENTENCE, SQUAD = "masked_lm", "next_sentence", "squad"

_BODY = ("embeddings.", "encoder.", "pooler.")
_DECODER = "cls.predictions.decoder."


@dataclasses.dataclass(frozen=True)
class _Entry:
    weight: str  # Hugging Face's name.
    shape: tuple[int, ...]  # Of that weight.
    variable: str  # Google's name.
    is_transposed: bool = False


@dataclasses.dataclass(frozen=True)
class Variables:
    values: Weights  # By Google's names.
    parts: list[str]  # The encoder, and the pooler and heads that were converted with it.
    left_out: list[str]  # Weights of the source that are not among the values.


def rename(weights: Weights, config: BertConfig, labels: Sequence[str], source: str) -> Variables:
    """Takes the encoder, and each other part that the source has and Google's scripts can load.

    Args:
        weights: As `weights.read` gives them.
        config: The sizes that they must have.
        labels: Those of the classifier to keep. With none, it is left out.
        source: The model's name, for messages.
    """
    weights = _with_tied_decoder(weights)
    hidden = config.hidden_size
    optional = {
        POOLER: [*_dense("pooler.dense", "bert/pooler/dense", hidden, hidden)],
        NEXT_SENTENCE: [*_output("cls.seq_relationship", "cls/seq_relationship/", 2, hidden)],
        SQUAD: [*_output("qa_outputs", "cls/squad/", 2, hidden)],
    }
    if _DECODER + "weight" not in weights:
        optional[MASKED_LM] = [*_masked_lm(config)]
    parts = {ENCODER: [*_encoder(config)]} | {
        part: entries
        for part, entries in optional.items()
        if any(entry.weight in weights for entry in entries)
    }
    if labels:
        parts[CLASSIFIER] = [*_output("classifier", "", len(labels), hidden)]
    if parts.keys() & {CLASSIFIER, NEXT_SENTENCE}:  # These read the pooled output.
        parts[POOLER] = optional[POOLER]
    entries = [entry for part in parts.values() for entry in part]
    values = {entry.variable: _value(weights, entry, source) for entry in entries}
    left_out = sorted(weights.keys() - {entry.weight for entry in entries})
    if unknown := [name for name in left_out if name.startswith(_BODY)]:
        raise UsageError(
            f"The weights must be those of the BERT that config.json describes; {source} also has "
            f"{some_of(unknown, 3)}, which Google's code would ignore. Choose another model."
        )
    return Variables(values, list(parts), left_out)


def classifier_labels(given: Mapping[str, Any]) -> list[str]:
    """The labels in Hugging Face's `config.json`, if run_classifier.py can use the model's head.

    That script takes a softmax over the pooled output. A tagger's head and a regressor's have the
    same names, and another meaning.
    """
    is_classifier = "BertForSequenceClassification" in (given.get("architectures") or ())
    has_softmax = given.get("problem_type") in (None, "single_label_classification")
    names = given.get("id2label") or {}
    count = (len(names) or given.get("num_labels") or 2) if isinstance(names, dict) else None
    if not isinstance(count, int):
        raise UsageError(
            "config.json's id2label must be an object, and its num_labels an integer; received "
            f"{names!r} and {given.get('num_labels')!r}. Correct them."
        )
    if not (is_classifier and has_softmax and count > 1):
        return []
    return [names.get(str(number), f"LABEL_{number}") for number in range(count)]


def _with_tied_decoder(weights: Weights) -> Weights:
    """Drops the decoder's copy of the word embeddings. One that differs from them stays."""
    weights = dict(weights)
    embeddings = weights.get("embeddings.word_embeddings.weight", ())
    if np.array_equal(weights.get(_DECODER + "weight", ()), embeddings):
        weights.pop(_DECODER + "weight", None)
    if _DECODER + "bias" in weights:
        weights["cls.predictions.bias"] = weights.pop(_DECODER + "bias")
    return weights


def _value(weights: Weights, entry: _Entry, source: str) -> Any:
    value = weights.get(entry.weight)
    if value is None or value.shape != entry.shape:
        found = "none" if value is None else f"one of shape {value.shape}"
        raise UsageError(
            f"The BERT that config.json describes has a {entry.weight} of shape {entry.shape}; "
            f"{source} has {found}. Check that both files are of one BERT model."
        )
    return value.T if entry.is_transposed else value


def _encoder(config: BertConfig) -> Iterator[_Entry]:
    hidden, wide = config.hidden_size, config.intermediate_size
    rows = {
        "word_embeddings": config.vocab_size,
        "position_embeddings": config.max_position_embeddings,
        "token_type_embeddings": config.type_vocab_size,
    }
    for table, count in rows.items():
        yield _Entry(f"embeddings.{table}.weight", (count, hidden), f"bert/embeddings/{table}")
    yield from _layer_norm("embeddings.LayerNorm", "bert/embeddings/LayerNorm", hidden)
    dense_sizes = {
        "attention.self.query": (hidden, hidden),
        "attention.self.key": (hidden, hidden),
        "attention.self.value": (hidden, hidden),
        "attention.output.dense": (hidden, hidden),
        "intermediate.dense": (hidden, wide),
        "output.dense": (wide, hidden),
    }
    for layer in range(config.num_hidden_layers):
        module, scope = f"encoder.layer.{layer}.", f"bert/encoder/layer_{layer}/"
        for name, sizes in dense_sizes.items():
            yield from _dense(module + name, scope + name.replace(".", "/"), *sizes)
        for name in ("attention.output.LayerNorm", "output.LayerNorm"):
            yield from _layer_norm(module + name, scope + name.replace(".", "/"), hidden)


def _masked_lm(config: BertConfig) -> Iterator[_Entry]:
    module, scope, hidden = "cls.predictions.", "cls/predictions/", config.hidden_size
    yield from _dense(module + "transform.dense", scope + "transform/dense", hidden, hidden)
    yield from _layer_norm(module + "transform.LayerNorm", scope + "transform/LayerNorm", hidden)
    yield _Entry(module + "bias", (config.vocab_size,), scope + "output_bias")


def _dense(module: str, scope: str, inputs: int, outputs: int) -> Iterator[_Entry]:
    yield _Entry(f"{module}.weight", (outputs, inputs), f"{scope}/kernel", is_transposed=True)
    yield _Entry(f"{module}.bias", (outputs,), f"{scope}/bias")


def _layer_norm(module: str, scope: str, size: int) -> Iterator[_Entry]:
    yield _Entry(f"{module}.weight", (size,), f"{scope}/gamma")
    yield _Entry(f"{module}.bias", (size,), f"{scope}/beta")


def _output(module: str, prefix: str, classes: int, hidden: int) -> Iterator[_Entry]:
    """Google's heads keep their weights the same way round as PyTorch does."""
    yield _Entry(f"{module}.weight", (classes, hidden), f"{prefix}output_weights")
    yield _Entry(f"{module}.bias", (classes,), f"{prefix}output_bias")
