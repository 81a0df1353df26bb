"""The commands: what each is for, the function behind it, and its groups of flags."""

import dataclasses

from tpu_trainer.cli.flags import FLAGS


@dataclasses.dataclass(frozen=True)
class Command:
    summary: str
    function: str  # In `cli`. It takes the `Invocation`, and returns what the last line says.
    groups: tuple[str, ...]  # In the order of `--help`, so its own come first.
    arguments: str = ""  # How `--help` shows those that are not flags, if it takes any.
    loads_tensorflow: bool = True  # Whether that is done for it.
    verdict: str | None = None  # The entry of the last line that gives the exit status.

    @property
    def flags(self) -> list[str]:
        return [name for name, each in FLAGS.items() if each.group in self.groups]

    @property
    def has_workers(self) -> bool:
        return "Workers" in self.groups


def status_of(verdict: bool | None) -> int:
    """None is a check that could not be finished, which is no pass."""
    return {True: 0, False: 1, None: 3}[verdict]


def _leading(*groups: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(groups))


_RECIPE = ("Run", "Recipe")
_IMAGES = ("Image data", "Images", "Augmentation")
_MODEL = (*_RECIPE, "Data", "Params", "Replicas", "Devices", *_IMAGES)
_TRAINING = ("Training", "Early stopping", "Best checkpoint")
_MACHINES = ("Replicas", "Devices", "Running", "Cloud TPU", "Workers", "Waiting")
_JOB = (*_RECIPE, "Data", *_TRAINING, "Params", *_IMAGES, *_MACHINES)

COMMANDS = {
    "demo": Command(
        "Train and evaluate on the bundled sample, offline.",
        "experiment_commands:demo",
        (*_RECIPE, *_TRAINING, "Params", "Augmentation", *_MACHINES),
    ),
    "train_and_eval": Command(
        "Train a recipe, evaluating every --steps_per_eval. The default.",
        "experiment_commands:train_and_eval",
        _JOB,
    ),
    "train": Command("Train a recipe.", "experiment_commands:train", _JOB),
    "eval": Command(
        "Score each checkpoint in --model_dir once, until training ends; or one --checkpoint.",
        "experiment_commands:evaluate",
        _leading(
            *("Sidecar", "Weights", "Best checkpoint", "Waiting", *_MODEL),
            *(*_TRAINING, "Running", "Cloud TPU"),
        ),
    ),
    "predict": Command(
        "Write a prediction for each example. An image recipe's default is its test images.",
        "experiment_commands:predict",
        ("Predictions", "Output file", "Weights", *_MODEL),
        arguments="[PATH ...]",
    ),
    "export": Command(
        "Write a SavedModel, and with it a TFLite or a Keras file if asked.",
        "experiment_commands:export",
        ("Exporting", "Output folder", "Weights", *_MODEL),
    ),
    "report": Command(
        "Write one HTML page about any --model_dir, or one that compares several folders.",
        "experiment_commands:report",
        ("Output file", "Weights", *_MODEL),
        arguments="[MODEL_DIR ...]",
    ),
    "run": Command(
        "Run an Estimator program, unedited, as `python` would.",
        "run_command:run",
        (
            *("Programs", "Replicas", "Best checkpoint", "Waiting"),
            *("Batch search", "Running", "Workers"),
        ),
        arguments="SCRIPT|-m MODULE [its flags]",
    ),
    "preflight": Command(
        "Compile a recipe's step for a TPU that is not there.",
        "experiment_commands:preflight",
        ("Preflight", "Batch search", *_MODEL, "Cloud TPU"),
        verdict="fits",
    ),
    "data check": Command(
        "Read all the images of --data_dir, and report counts, class balance and bad files.",
        "data_commands:check",
        ("Data", "Image data"),
    ),
    "data convert": Command(
        "Write the images of --data_dir as TFRecords in --output_dir.",
        "data_commands:convert",
        ("Output folder", "Converting", "Images", "Data", "Image data"),
    ),
    "convert_bert": Command(
        "Write a Hugging Face BERT (a folder, or owner/name) as the files of Google's scripts.",
        "bert_command:convert_bert",
        ("BERT",),
        arguments="SOURCE DESTINATION",
    ),
    "doctor": Command(
        "Say what this machine has, and what to fix.",
        "doctor:doctor",
        ("Doctor",),
        loads_tensorflow=False,
        verdict="ok",
    ),
}
