"""Makes a flag of each setting. They are kept out of absl's global `FLAGS`, which programs use."""

import dataclasses

from absl import flags

from tpu_trainer.experiment.config import SETTINGS
from tpu_trainer.experiment.setting import choice, count, settings_of, switch, text

MODES = ("train", "eval", "train_and_eval", "predict", "export")


@dataclasses.dataclass(frozen=True)
class CommandFlags:
    """The flags that are no part of an experiment."""

    mode: str | None = choice("Run", None, MODES, "Another way to give the command.")
    shards: int | None = count(
        "Converting", None, "Files for each split. By default one for every 200 MB."
    )
    keep_classifier: bool = switch(
        "BERT", True, "Keep a fine-tuned classifier, which fits only a task with its labels."
    )
    sidecar: bool = switch(
        "Programs", False, "Skip its train, and have its first evaluate score every checkpoint."
    )
    check: bool = switch(
        "Programs", False, "Run nothing: say what will, or may, stop a script, notebook or folder."
    )
    preflight: str | None = text(
        "Programs", "Compile its first step for this TPU, such as v5e-8, and stop."
    )
    tensorflow: str = choice(
        "Programs", "auto", ["auto", "1", "2"], "The TensorFlow that it was written for: 1 or 2."
    )
    tf_keras: str = choice(
        "Programs", "auto", ["auto", "2", "3"], "The Keras that it means by tf.keras: 2 or 3."
    )
    selftest: bool = switch("Doctor", False, "Train a tiny model on the accelerator and the CPU.")


COMMAND_FLAGS = settings_of(CommandFlags)
FLAGS = SETTINGS | COMMAND_FLAGS

_DEFINERS = {
    str: flags.DEFINE_string,
    bool: flags.DEFINE_boolean,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
}


def define_flags() -> flags.FlagValues:
    values = flags.FlagValues()
    for name, each in FLAGS.items():
        _DEFINERS[each.kind](
            name, each.default, each.help, flag_values=values, module_name=__name__
        )
    return values
