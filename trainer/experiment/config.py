"""`ExperimentConfig`: every setting of an experiment. A new field here is a new flag.

The names are a stored format, in `run.json`.
"""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Self

from tpu_trainer.bootstrap.runtime import LOCAL
from tpu_trainer.common.errors import UsageError
from tpu_trainer.experiment.setting import (
    amount,
    anything,
    choice,
    count,
    path,
    settings_of,
    switch,
    text,
)

DEFAULT_RECIPE = "revnet-38"

_ALTERNATIVES = (
    ("train_steps", "epochs"),
    ("train_batch_size", "per_replica_batch_size"),
    ("batch_size", "per_replica_batch_size"),
    ("batch_size", "train_batch_size"),
    ("smoke_test", "train_steps"),
    ("smoke_test", "epochs"),
    ("smoke_test", "replan"),
    ("checkpoint", "export_best"),
    ("checkpoint", "eval_newest_only"),
    ("tpu", "device"),
    ("tpu", "address"),
    ("tpu", "num_replicas"),
)


@dataclasses.dataclass(frozen=True)
class ExperimentConfig:
    """Make one with `of`, which checks the values. None leaves a setting to the run or recipe."""

    model_dir: str | None = path(
        "Run", "For checkpoints, events and results. A run that is there continues."
    )

    config: Any = anything(
        "Recipe",
        f"Your my_model.py or package.module, or one of ours; {DEFAULT_RECIPE} by default.",
        inherited=True,
    )
    params: str | Mapping[str, Any] | None = anything(
        "Recipe", "Changes the recipe's params: rate=0.2,layers=3, or a JSON or YAML file."
    )
    train_steps: int | None = count(
        "Recipe", None, "The global step at which training ends.", inherited="length"
    )
    epochs: float | None = amount(
        "Recipe", "Passes over the training data, in place of --train_steps.", inherited="length"
    )
    train_batch_size: int | None = count(
        "Recipe", None, "Examples in a step, over all replicas.", inherited="batch"
    )
    batch_size: int | None = count("Recipe", None, "Another name for --train_batch_size.")
    eval_batch_size: int | None = count("Recipe", None, "The same for evaluation and prediction.")
    per_replica_batch_size: int | None = count(
        "Recipe", None, "Sets both batch sizes, for each replica.", inherited="batch"
    )
    seed: int = count(
        "Recipe", 0, "Decides the initial weights and every random number.", 0, inherited=True
    )

    learning_rate: float | None = amount("Params", "The initial learning rate.", is_param=True)
    precision: str = choice(
        "Params", "float32", ["float32", "bfloat16"], "What layers compute in.", is_param=True
    )
    backbone: str | None = path(
        "Params",
        "A Hugging Face ResNet, Keras weights, a SavedModel, imagenet or none.",
        is_param=True,
        is_fixed=True,
    )
    fine_tune: bool = switch(
        "Params", False, "Train resnet50-transfer's backbone too.", is_param=True, is_fixed=True
    )
    shear: float | None = amount(
        "Params", "The deviation of xception-cassava's shear, in degrees.", is_param=True
    )
    reversible: bool = switch(
        "Params", True, "Rebuild RevNet's activations, instead of storing them.", is_param=True
    )

    data_dir: str | None = path(
        "Data",
        "Where the data is. Without it, an image recipe asks TensorFlow Datasets for --dataset.",
        inherited="data",
    )

    dataset: str | None = text(
        "Image data",
        "Such as cifar-100. By default what is in --data_dir, else cifar-10.",
        inherited="data",
    )
    train_split: str | None = text(
        "Image data", "What to train on, such as 'train[:80%]'.", inherited=True
    )
    eval_split: str | None = text(
        "Image data", "What to evaluate on during training.", inherited=True
    )
    test_split: str | None = text("Image data", "What to score once, at the end.", inherited=True)
    memory_gb: float | None = amount(
        "Image data", "Stream a split that is larger. A quarter of the memory by default."
    )
    image_size: int | None = count(
        "Images",
        None,
        "The side to which images are resized; 32 for most recipes.",
        inherited=True,
        is_fixed=True,
    )
    augment_data: bool | None = switch(
        "Augmentation", None, "Augment training images. On for RevNet and Xception.", inherited=True
    )

    init_checkpoint: str | None = path(
        "Training", "A checkpoint, or a run's folder, that gives a new run its first weights."
    )
    steps_per_eval: int | None = count(
        "Training", None, "Steps between evaluations: 1,000, or an epoch.", inherited=True
    )
    save_checkpoints_steps: int | None = count(
        "Training", None, "Steps between checkpoints, instead of 10 minutes."
    )
    replan: bool = switch(
        "Training", False, "Let fewer --train_steps shorten the run and its schedule."
    )
    smoke_test: bool = switch("Training", False, "Train for 10 steps, and evaluate for 10.")
    report: bool = switch("Training", True, "Write report.html when training ends.")

    best_metric: str | None = text(
        "Best checkpoint",
        "The metric that decides best/ and early stopping; loss by default.",
        inherited="metric",
    )
    higher_is_better: bool | None = switch(
        "Best checkpoint", None, "For that metric, if its name does not say.", inherited="metric"
    )

    early_stopping: bool | None = switch(
        "Early stopping",
        None,
        "Sets the next three to true, 2 and 5. On for Xception.",
        inherited="plateau",
    )
    keep_best: bool | None = switch(
        "Early stopping", None, "Keep the best checkpoint in best/.", inherited="plateau"
    )
    rate_patience: int | None = count(
        "Early stopping",
        None,
        "Evaluations with no gain that cut params['learning_rate'] tenfold.",
        0,
        inherited="plateau",
    )
    stop_patience: int | None = count(
        "Early stopping",
        None,
        "As many stop the run, at its best. 0 is never.",
        0,
        inherited="plateau",
    )
    min_delta: float | None = amount(
        "Early stopping", "The least change that is a gain; 0.001 by default.", True, inherited=True
    )

    eval_once: bool = switch("Sidecar", False, "Score the latest checkpoint and exit.")
    eval_newest_only: bool = switch(
        "Sidecar", False, "Pass over a checkpoint when a newer one is there."
    )
    export_best: bool = switch(
        "Sidecar", False, "Keep a SavedModel of the best checkpoint in export/best/."
    )
    eval_timeout: int = count(
        "Waiting", 24 * 60 * 60, "Seconds that a sidecar waits for a checkpoint.", 0
    )
    checkpoint: str | None = path("Weights", "latest (the default), best, a step or a path.")

    input: str | None = path("Predictions", "What to predict. Such paths may also follow.")
    class_names: bool = switch("Predictions", False, "For images, add the predicted class's name.")
    probabilities: bool = switch("Predictions", False, "For images, add every class's probability.")
    output: str | None = path(
        "Output file", "By default predictions.csv or report.html, in --model_dir."
    )
    output_dir: str | None = path(
        "Output folder", "Gets a new folder. For an export it is export/ in --model_dir."
    )
    tflite: bool = switch("Exporting", False, "Add model.tflite, with builtin ops alone.")
    keras: bool = switch("Exporting", False, "Add model.keras: the Keras model of model_fn.")
    zip: bool = switch("Exporting", False, "Also pack the SavedModel as a zip file.")

    stall_timeout: float | None = amount(
        "Running", "Fail when no step has ended for this many seconds."
    )
    deterministic: bool = switch(
        "Running", False, "Tune nothing, for the same bits on any number of cores."
    )
    bfloat16_products: bool = switch(
        "Running", False, "Run matmuls and convolutions in bfloat16, on a CPU that has it."
    )
    profile_steps: str | None = text(
        "Running", "Trace these steps for TensorBoard, such as 100,110."
    )

    num_shards: int | None = count("Replicas", None, "How many. By default one for each device.")
    use_tpu: bool = switch(
        "Devices", True, "Use a TPU, else all GPUs, else the CPU. False is one replica."
    )
    iterations_per_loop: int = count(
        "Devices", 100, "Steps that a TPU runs between visits to the host."
    )
    device: str | None = text(
        "Devices", "The one device to use, such as GPU:1. Beside a trainer, the CPU."
    )

    tpu: str | None = text(
        "Cloud TPU", "A Cloud TPU's name or grpc:// address. With it there is no fallback."
    )
    tpu_zone: str | None = text("Cloud TPU", "That TPU's zone, if not this machine's.")
    gcp_project: str | None = text("Cloud TPU", "That TPU's project, if not this machine's.")

    address: str | None = text("Workers", "Run on Ray: local, auto or HOST:PORT.")
    num_replicas: int | None = count("Workers", None, "Ray workers; -n for short.")
    use_gpu: bool = switch("Workers", False, "Give each Ray worker a GPU.")
    max_restarts: int = count("Workers", 3, "How often a job may restart after losing a worker.", 0)

    accelerator: str | None = text("Preflight", "The TPU to compile for, such as v5e-8.")
    classes: int = count("Preflight", 10, "How many classes an image recipe's data will have.")
    largest_batch: bool = switch(
        "Batch search", False, "In a preflight, also find the largest batch that fits."
    )

    # The names that the user gave, as against those left to a default.
    given: frozenset[str] = frozenset()

    @classmethod
    def of(cls, **values: Any) -> Self:
        for name in values.keys() - SETTINGS.keys():
            raise UsageError(f"There is no setting {name!r}. {nearest(name, SETTINGS)}")
        checked = {name: SETTINGS[name].checked(name, value) for name, value in values.items()}
        for first, second in _ALTERNATIVES:
            if checked.get(first) and checked.get(second):
                raise UsageError(
                    f"Only one of --{first} and --{second} may be given; received "
                    f"{checked[first]} and {checked[second]}."
                )
        given = {name for name, value in values.items() if value is not None}
        if size := checked.pop("batch_size", None):
            checked["train_batch_size"] = size
            given = given - {"batch_size"} | {"train_batch_size"}
        return cls(**checked, given=frozenset(given))

    def given_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in SETTINGS if name in self.given}

    def giving(self, **values: Any) -> Self:
        """A copy, as if the user had given these too. None takes one back."""
        return self.of(**{**self.given_values(), **values})

    def overridden_by(self, **values: Any) -> Self:
        """The same, but `epochs` also takes back `train_steps`, and so for all alternatives."""
        pairs = (pair for pair in _ALTERNATIVES if any(map(values.get, pair)))
        return self.giving(**{**dict.fromkeys(name for pair in pairs for name in pair), **values})

    def filled_in(self, **values: Any) -> Self:
        """A copy with values that come from the run or the recipe."""
        return dataclasses.replace(self, **values)

    @property
    def is_on_ray(self) -> bool:
        return self.address is not None or bool(self.num_replicas) or self.use_gpu

    @property
    def needs_no_local_tpu(self) -> bool:
        return self.tpu != LOCAL and bool(self.tpu or self.device or not self.use_tpu)

    def runtime_options(self) -> dict[str, Any]:
        """The changes to `RuntimeOptions` that it asks for."""
        names = ("deterministic", "bfloat16_products", "profile_steps", "stall_timeout")
        return {name: getattr(self, name) for name in names}


SETTINGS = settings_of(ExperimentConfig)


def nearest(name: str, known: Iterable[str], prefix: str = "", cutoff: float = 0.0) -> str:
    """A sentence that suggests the nearest of `known`. It is empty if none is near enough."""
    close = difflib.get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f"Did you mean {prefix}{close[0]}?" if close else ""
