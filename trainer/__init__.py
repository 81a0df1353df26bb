"""TPUEstimator for current TensorFlow. Importing it patches nothing."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpu_trainer.api import *  # noqa: F403

__version__ = "0.1.0"

# These leave TensorFlow unloaded, so that an experiment's settings can still choose how it starts.
_LIGHT = {"Experiment": "experiment.experiment", "Recipe": "experiment.recipe"}


def __getattr__(name: str) -> Any:
    if name in _LIGHT:
        return getattr(importlib.import_module(f"{__name__}.{_LIGHT[name]}"), name)
    # The API loads on first use, because the command line must set TensorFlow up before it is
    # imported. `from tpu_trainer import cli` asks here too, and must not load it.
    is_private = name.startswith("_") and name != "__all__"
    if not is_private and importlib.util.find_spec(f"{__name__}.{name}") is None:
        importlib.import_module(f"{__name__}.bootstrap.runtime").prepare()
        importlib.import_module("tensorflow")  # Under `run` this itself imports the API.
        api = importlib.import_module(f"{__name__}.api")
        if name == "__all__" or name in api.__all__:
            return getattr(api, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
