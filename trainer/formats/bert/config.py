"""`bert_config.json`, from Hugging Face's `config.json`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from tpu_trainer.common.errors import UsageError

LAYER_NORM_EPSILON = 1e-12

# Google's "gelu" is the tanh approximation. Hugging Face's is exact, and has other names for that.
_ACTIVATIONS = {
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"], "gelu"),
    "relu": "relu",
    "tanh": "tanh",
    "linear": "linear",
}
_EXACT_GELUS = ("gelu", "gelu_python")
# Google's code has no setting for these: it always behaves as these values say.
_FIXED = {
    "position_embedding_type": "absolute",
    "layer_norm_eps": LAYER_NORM_EPSILON,
    "is_decoder": False,
    "add_cross_attention": False,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,  # The model brings code of its own.
}


@dataclasses.dataclass(frozen=True)
class BertConfig:
    """The entries of `bert_config.json`. The defaults are those that `transformers` assumes."""

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    initializer_range: float = 0.02

    @classmethod
    def from_hugging_face(cls, given: Mapping[str, Any], source: str) -> Self:
        """Refuses a model that Google's code would load, and then compute something else with."""
        _check_is_bert(given, source)
        for key, value in _FIXED.items():
            if given.get(key) not in (None, value):
                raise UsageError(
                    f"Google's BERT can only run a model whose {key} is {value!r}; that of "
                    f"{source} is {given[key]!r}. Choose another model."
                )
        activation = given.get("hidden_act", cls.hidden_act)
        if str(activation) not in _ACTIVATIONS:
            raise UsageError(
                f"Google's BERT has only the activations gelu, relu, tanh and linear; the "
                f"hidden_act of {source} is {activation!r}. Choose another model."
            )
        numbers = {
            field.name: _number(given, field, source)
            for field in dataclasses.fields(cls)
            if field.type is not str
        }
        config = cls(hidden_act=_ACTIVATIONS[activation], **numbers)
        if config.hidden_size % config.num_attention_heads:
            raise UsageError(
                f"hidden_size must be a multiple of num_attention_heads; those of {source} are "
                f"{config.hidden_size} and {config.num_attention_heads}. Check its config.json."
            )
        return config


def has_exact_gelu(given: Mapping[str, Any]) -> bool:
    """Whether Hugging Face's `config.json` asks for the GELU that Google's code approximates."""
    return given.get("hidden_act", BertConfig.hidden_act) in _EXACT_GELUS


def _check_is_bert(given: Mapping[str, Any], source: str) -> None:
    # The first models on the hub have no model_type. Their weights' names are checked later.
    model_type = given.get("model_type", "bert")
    if model_type != "bert":
        raise UsageError(
            f"Google's code runs only the original BERT, whose model_type is 'bert'; that of "
            f"{source} is {model_type!r}. Choose a model such as google-bert/bert-base-uncased."
        )


def _number(given: Mapping[str, Any], field: "dataclasses.Field[Any]", source: str) -> Any:
    value = given.get(field.name, field.default)
    if field.type is int:
        is_valid, rule = type(value) is int and value > 0, "a positive integer"
    else:
        is_valid, rule = type(value) in (int, float) and value >= 0, "a number from 0 up"
    if not is_valid:
        raise UsageError(
            f"{field.name} must be {rule}; that of {source} is {value!r}. Check its config.json."
        )
    return value
