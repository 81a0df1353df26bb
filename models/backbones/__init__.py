"""Pretrained networks: from Hugging Face, from Keras, or a TF-Hub SavedModel."""

import os
from collections.abc import Callable

from tpu_trainer import UsageError
from tpu_trainer.common.hugging_face import is_hub_name
from tpu_trainer.models.backbones import hugging_face, keras_application, saved_model
from tpu_trainer.models.backbones.base import Backbone, Description

__all__ = ["Backbone", "Description", "build", "describe"]

_KINDS: dict[str, Callable[[Description, bool], Backbone]] = {
    "hugging_face": hugging_face.ResNet,
    "keras": keras_application.Application,
    "saved_model": saved_model.Loaded,
}
_KERAS_NAMES = ("imagenet", "none")


def describe(name: str, architecture: str) -> Description:
    """`name` is a `--backbone`. Keras weights are taken to be those of `architecture`."""
    if name.lower() in _KERAS_NAMES:
        return {"kind": "keras", "source": name.lower(), "architecture": architecture}
    if os.path.isfile(name) and name.lower().endswith((".h5", ".hdf5", ".keras")):
        return {"kind": "keras", "source": os.path.abspath(name), "architecture": architecture}
    if os.path.isfile(os.path.join(name, "saved_model.pb")):
        return {"kind": "saved_model", "source": os.path.abspath(name)}
    if os.path.isfile(os.path.join(name, "config.json")):
        return hugging_face.describe(os.path.abspath(name))
    if is_hub_name(name) and not name.lower().endswith((".h5", ".hdf5", ".keras")):
        return hugging_face.describe(name)
    raise UsageError(
        "--backbone must be a Hugging Face ResNet (owner/name, or its folder), a Keras .h5 file, "
        f"an unpacked TF-Hub SavedModel, `imagenet` or `none`; received {name!r}. Check the path."
    )


def build(description: Description, trainable: bool) -> Backbone:
    return _KINDS[description["kind"]](description, trainable)
