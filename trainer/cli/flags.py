"""The commands and their flags. They are kept out of absl's global `FLAGS`, which programs use."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from absl import flags

from tpu_trainer.models.catalog import RECIPES

DEFAULT_RECIPE = "revnet-38"
MODES = ("train", "eval", "train_and_eval")


@dataclasses.dataclass(frozen=True)
class Command:
    summary: str
    function: str  # Takes the flags, and returns what the last line of output should say.
    groups: tuple[str, ...]


_RECIPE_GROUPS = ("Data", "Recipe", "Job", "Stalls", "Devices")

COMMANDS = {
    "demo": Command(
        "Train and evaluate on the bundled sample, offline.",
        "tpu_trainer.cli.recipe_commands:demo",
        ("Recipe", "Job", "Devices"),
    ),
    "train_and_eval": Command(
        "Train a recipe, evaluating every --steps_per_eval. The default.",
        "tpu_trainer.cli.recipe_commands:train_and_eval",
        _RECIPE_GROUPS,
    ),
    "train": Command("Train a recipe.", "tpu_trainer.cli.recipe_commands:train", _RECIPE_GROUPS),
    "eval": Command(
        "Score each checkpoint in --model_dir once, until training ends.",
        "tpu_trainer.cli.recipe_commands:evaluate",
        (*_RECIPE_GROUPS, "Sidecar"),
    ),
    "run": Command(
        "Run a legacy program: run [these flags] SCRIPT [its flags], or run -m MODULE.",
        "tpu_trainer.cli.run_command:run",
        ("Legacy programs", "Stalls"),
    ),
    "data convert": Command(
        "Write --data_dir as TFRecords in --output_dir.",
        "tpu_trainer.cli.data_commands:convert",
        ("Data", "Converting"),
    ),
}


def define_flags() -> tuple[flags.FlagValues, dict[str, list[str]]]:
    """Returns new flags, and the names in each of their groups."""
    values = flags.FlagValues()
    groups: dict[str, list[str]] = {}
    for group, define in _DEFINITIONS.items():
        before = set(values)
        define(_Definer(values))
        groups[group] = [name for name in values if name not in before]
    return values, groups


class _Definer:
    def __init__(self, values: flags.FlagValues) -> None:
        self._values = values

    def text(self, name: str, meaning: str) -> None:
        self._add(flags.DEFINE_string, name, None, meaning)

    def switch(self, name: str, default: bool | None, meaning: str) -> None:
        self._add(flags.DEFINE_boolean, name, default, meaning)

    def count(self, name: str, default: int | None, meaning: str, least: int = 1) -> None:
        self._add(flags.DEFINE_integer, name, default, meaning, lower_bound=least)
        self._require(name, lambda value: value < 2**62, "must be below 2**62")

    def amount(self, name: str, meaning: str) -> None:
        self._add(flags.DEFINE_float, name, None, meaning)
        self._require(name, lambda value: 0 < value < math.inf, "must be a positive number")

    def choice(self, name: str, default: str | None, choices: Any, meaning: str) -> None:
        self._add(flags.DEFINE_enum, name, default, list(choices), meaning)

    def _add(self, define: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        define(*arguments, flag_values=self._values, module_name=__name__, **options)

    def _require(self, name: str, holds: Callable[[Any], bool], rule: str) -> None:
        flags.register_validator(name, lambda v: v is None or holds(v), rule, self._values)


def _data(define: _Definer) -> None:
    define.text(
        "data_dir", "Where the data is. Without it, TensorFlow Datasets provides --dataset."
    )
    define.text("dataset", "Such as cifar-100. By default what is in --data_dir, else cifar-10.")
    define.count("image_size", None, "The side to which images are resized; 32 for most recipes.")


def _recipe(define: _Definer) -> None:
    define.choice("config", None, RECIPES, f"The recipe; {DEFAULT_RECIPE} by default.")
    define.count("train_steps", None, "The global step at which training ends.")
    define.amount("epochs", "Passes over the training images, in place of --train_steps.")
    define.count("train_batch_size", None, "Examples in a step, over all replicas.")
    define.count("eval_batch_size", None, "The same for evaluation. It changes no result.")
    define.count("per_replica_batch_size", None, "Sets both batch sizes, for each replica.")
    define.amount("learning_rate", "The initial rate.")
    define.switch("augment_data", None, "Shift and flip training images. On for RevNet.")
    define.choice("precision", "float32", ["float32", "bfloat16"], "What layers compute in.")
    define.count("seed", 0, "Decides the initial weights, the order and every draw.", least=0)


def _job(define: _Definer) -> None:
    define.text("model_dir", "For checkpoints, events and results. A run that is there continues.")
    define.choice("mode", None, MODES, "Another way to give the command.")
    define.count("steps_per_eval", 1000, "Steps between evaluations in train_and_eval.")
    define.count(
        "save_checkpoints_steps", None, "Steps between checkpoints, instead of 10 minutes."
    )
    define.count("eval_timeout", 24 * 60 * 60, "Seconds that eval waits for a checkpoint.", least=0)


def _sidecar(define: _Definer) -> None:
    define.switch("eval_once", False, "Score the newest checkpoint and exit.")
    define.switch("eval_newest_only", False, "Pass over a checkpoint when a newer one is there.")
    define.choice(
        "best_metric", "loss", ["loss", "accuracy"], "Decides which checkpoint best/ keeps."
    )
    define.switch("export_best", False, "Keep a SavedModel of that checkpoint in export/best/.")


def _stalls(define: _Definer) -> None:
    define.amount("stall_timeout", "Fail when no step has ended for this many seconds.")


def _devices(define: _Definer) -> None:
    define.switch("use_tpu", True, "Use a TPU, else all GPUs, else the CPU. False is one replica.")
    define.text("tpu", "A Cloud TPU's name or grpc:// address. With it there is no fallback.")
    define.text("tpu_zone", "That TPU's zone, if not this machine's.")
    define.text("gcp_project", "That TPU's project, if not this machine's.")
    define.count("num_shards", None, "Replicas. By default one for each device.")
    define.count("iterations_per_loop", 100, "Steps that a TPU runs between visits to the host.")
    define.text("device", "The one device to use, such as GPU:1 or CPU:0.")


def _legacy(define: _Definer) -> None:
    define.choice("tensorflow", "auto", ["auto", "1", "2"], "What the program was written for.")
    define.switch(
        "check", False, "Run nothing: list what the given files or folders need that we lack."
    )


def _converting(define: _Definer) -> None:
    define.text("output_dir", "Gets a folder named after the data set.")


_DEFINITIONS = {
    "Data": _data,
    "Recipe": _recipe,
    "Job": _job,
    "Sidecar": _sidecar,
    "Stalls": _stalls,
    "Devices": _devices,
    "Legacy programs": _legacy,
    "Converting": _converting,
}
