"""Short names for our recipes' modules. Reading this list does not load TensorFlow."""

import dataclasses
import importlib
import types
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Alias:
    """`--config=NAME` is `--config=MODULE`, with these in place of the module's default params."""

    module: str
    params: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def load(self) -> types.ModuleType:
        return importlib.import_module(self.module)


RECIPES = {
    **{
        name: Alias("tpu_trainer.models.revnet.recipe", {"config": name})
        for name in ("revnet-38", "revnet-110", "revnet-164")
    },
    "cifar-cnn": Alias("tpu_trainer.models.cifar_cnn"),
    "small-cnn": Alias("tpu_trainer.models.small_cnn"),
    "resnet50-transfer": Alias("tpu_trainer.models.transfer"),
    "xception-cassava": Alias("tpu_trainer.models.xception"),
}
