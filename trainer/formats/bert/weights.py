"""Reads Hugging Face's weights, under the names and in the type of a float32 `BertModel`."""

import re
from typing import Any

import ml_dtypes  # noqa: F401  # It teaches NumPy the bfloat16 that safetensors asks it for.
import numpy as np
import safetensors
from numpy.typing import NDArray

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.hugging_face import ModelFiles

Weights = dict[str, NDArray[Any]]

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")
# Constants that some releases of transformers saved with the weights.
_BUFFERS = ("embeddings.position_ids", "embeddings.token_type_ids")


def read(files: ModelFiles) -> Weights:
    """No name has the prefix `bert.`, and a layer norm has a `weight` and a `bias`."""
    weights: Weights = {}
    for path in _paths(files):
        try:
            with safetensors.safe_open(path, "numpy") as file:
                names = {key: _usual_name(key) for key in file.keys()}  # noqa: SIM118
                for key, name in names.items():
                    if name not in _BUFFERS:
                        weights[name] = _float32(file, key, path)
        except safetensors.SafetensorError as error:
            raise UsageError(f"{path} cannot be read ({error}). Download it again.") from None
    return weights


def _paths(files: ModelFiles) -> list[str]:
    if whole := files.find(_WHOLE):
        return [whole]
    shards = files.read_json(_INDEX, required=False).get("weight_map")
    if not (shards and isinstance(shards, dict)):
        raise UsageError(
            f"The weights must be in {_WHOLE}, or in the shards that {_INDEX} lists; "
            f"{files.source} has neither. A pytorch_model.bin is a pickle, which takes PyTorch to "
            "read: load the model and its tokenizer with transformers, write both to a folder "
            "with save_pretrained, and convert that."
        )
    return [files.path(name) for name in sorted(set(map(str, shards.values())))]


def _usual_name(key: str) -> str:
    name = re.sub(r"LayerNorm\.gamma\Z", "LayerNorm.weight", key.removeprefix("bert."))
    return re.sub(r"LayerNorm\.beta\Z", "LayerNorm.bias", name)


def _float32(file: Any, key: str, path: str) -> NDArray[np.float32]:
    stored = file.get_slice(key).get_dtype()
    if stored not in _FLOATS:
        raise UsageError(
            f"The weights must be floats of 16 bits or more; {key} in {path} is {stored}. Convert "
            "the model as it was before it was quantized."
        )
    value = np.asarray(file.get_tensor(key), np.float32)
    if not np.isfinite(value).all():
        raise UsageError(
            f"The weights must be finite; {key} in {path} has NaN or Inf. Choose another model."
        )
    return value
