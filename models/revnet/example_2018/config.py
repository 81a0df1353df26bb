"""`revnet.main.get_config`."""

import json
import os
import types

from tpu_trainer import UsageError
from tpu_trainer.input.sources.cifar import CLASS_COUNTS
from tpu_trainer.models.revnet import recipe
from tpu_trainer.models.revnet.network import ARCHITECTURES

# The script has no flags for these settings, so a JSON object in this variable may change them.
OVERRIDES = "TPU_TRAINER_REVNET_CONFIG"


def get_config(config_name: str = "revnet-38", dataset: str = "cifar-10") -> types.SimpleNamespace:
    for flag, value, known in (
        ("config", config_name, ARCHITECTURES),
        ("dataset", dataset, CLASS_COUNTS),
    ):
        if value not in known:
            raise UsageError(f"--{flag} must be one of {', '.join(known)}; received {value!r}.")
    defaults = recipe.defaults
    settings = {
        "max_train_iter": defaults.train_steps,
        "tpu_batch_size": defaults.tpu_batch_size,
        # The script scores 10,000 // this many batches, so this must divide 10,000.
        "tpu_eval_batch_size": 1000,
        "tpu_epochs": None,  # Training ends at max_train_iter, not with the input.
    }
    config = types.SimpleNamespace(**settings | _overrides(list(settings)))
    config.name, config.dataset, config.n_classes = config_name, dataset, CLASS_COUNTS[dataset]
    config.data_format, config.momentum = "channels_last", recipe.MOMENTUM
    # piecewise_constant holds a rate up to and including its boundary.
    config.lr_decay_steps = [int(cut * config.max_train_iter) - 1 for cut in recipe.RATE_CUTS]
    config.lr_list = [recipe.LEARNING_RATE * factor for factor in (1, 0.1, 0.01)]
    return config


def _overrides(known: list[str]) -> dict[str, int]:
    text = os.environ.get(OVERRIDES) or "{}"
    try:
        given = dict(json.loads(text))
        if all(key in known and type(value) is int and value > 0 for key, value in given.items()):
            return given
    except (TypeError, ValueError):
        pass
    raise UsageError(
        f"{OVERRIDES} must be a JSON object of positive integers, with keys among "
        f"{', '.join(known)}; received {text!r}."
    )
