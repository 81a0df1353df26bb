"""`Experiment`: the commands, from Python. Importing it does not load TensorFlow."""

import json
import os
import pkgutil
from collections.abc import Sequence
from typing import Any

from tpu_trainer.bootstrap import loading, options, runtime
from tpu_trainer.common import json_text, log
from tpu_trainer.experiment import on_ray
from tpu_trainer.experiment.config import ExperimentConfig
from tpu_trainer.launch import supervisor

Path = str | os.PathLike[str]
Result = dict[str, Any]


class Experiment:
    """A recipe and its settings, with a method for each command of `tpu-trainer`.

    Each method takes more settings, for that call alone, and returns what the command's last line
    would say. Bad settings raise `UsageError`. A run's folder is the only state, so a new
    `Experiment(model_dir="runs/a")`, or the command line, takes up where this one left off.

    Args:
        config: The recipe: a file's path, a module or its name, one of our recipes' names, or a
            `Recipe`. By default the one that `model_dir` was trained with.
        **settings: Any flag, under its name: `model_dir`, `params`, `num_shards` and so on.
            Without `model_dir`, the first call makes a temporary folder, which later ones use.

    Example:
        experiment = Experiment("my_model.py", model_dir="runs/a", params={"rate": 0.2})
        scores = experiment.train_and_eval(train_steps=500)
        experiment.predict("new.csv", output="predictions.csv")
        experiment.export()
    """

    def __init__(self, config: Any = None, **settings: Any) -> None:
        self._config = ExperimentConfig.of(config=config, **settings)

    @property
    def model_dir(self) -> str | None:
        """The run's folder."""
        return self._config.model_dir

    def train(self, **settings: Any) -> Result:
        """Trains up to `train_steps`, from wherever the run is.

        Args:
            **settings: Such as `train_steps` or `init_checkpoint`.

        Returns:
            The `global_step` and the `model_dir`.
        """
        return self._training("train", settings)

    def train_and_eval(self, **settings: Any) -> Result:
        """Trains, and evaluates every `steps_per_eval` steps and at the end.

        Args:
            **settings: Such as `early_stopping` and `best_metric`.

        Returns:
            The last evaluation's metrics, each under its own name, and the `global_step`.
        """
        return self._training("train_and_eval", settings)

    def eval(self, **settings: Any) -> Result:
        """Scores each checkpoint once, until training has ended; or else one `checkpoint`.

        Args:
            **settings: Such as `checkpoint`, `eval_once` or `export_best`.

        Returns:
            The metrics of that checkpoint or the latest, each under its own name.
        """
        return self._run("evaluation:evaluate", settings)

    def predict(self, *paths: Path, **settings: Any) -> Result:
        """Writes a prediction for each example, as CSV or as JSON lines.

        Args:
            *paths: For the recipe's `predict_input_fn`, or the images to classify.
            **settings: Such as `output` and `checkpoint`.

        Returns:
            The count of `examples`, and the path of the `output`.
        """
        return self._run("predictions:predict", settings, _texts(paths))

    def export(self, **settings: Any) -> Result:
        """Writes a SavedModel.

        Args:
            **settings: Such as `output_dir`, `checkpoint`, `tflite` and `keras`.

        Returns:
            Its folder, as `export_dir`, and the paths of any `tflite` and `keras` files.
        """
        return self._run("exporting:export", settings)

    def report(self, *others: Path, **settings: Any) -> Result:
        """Writes one HTML page about the run.

        Args:
            *others: The folders of runs to compare it with.
            **settings: Such as `output`.

        Returns:
            The page's path, as `report`.
        """
        return self._run("reporting:report", settings, _texts(others))

    def preflight(self, mode: str = "train", **settings: Any) -> Result:
        """Compiles the recipe's step for a TPU that is not there, and prints the verdict.

        Args:
            mode: Whose step: "train", "eval" or "predict".
            **settings: `accelerator`, such as "v5e-8", is needed.

        Returns:
            The verdict. Its `fits` is None if there is no compiler to say.
        """
        return self._run("preflight:preflight", settings, mode)

    def _training(self, command: str, settings: dict[str, Any]) -> Result:
        config = self._with(settings)
        if config.is_on_ray and not supervisor.is_supervised():
            result = on_ray.run(command, config)
        else:
            result = self._run(f"training:{command}", settings)
        if config.model_dir is None:
            self._config = self._config.giving(model_dir=result["model_dir"])
        return result

    def _run(self, function: str, settings: dict[str, Any], *arguments: Any) -> Result:
        """`function` is in a module that needs TensorFlow, and so is imported only now."""
        config = self._with(settings)
        with options.using(**config.runtime_options()), log.shown_plainly():
            if config.needs_no_local_tpu and not loading.is_loaded():
                runtime.leave_chips_alone()
            loading.load_tensorflow(config.device)
            result = pkgutil.resolve_name(f"{__package__}.{function}")(config, *arguments)
        return dict(json.loads(json_text.dumps(result)))

    def _with(self, settings: dict[str, Any]) -> ExperimentConfig:
        if isinstance(settings.get("checkpoint"), int):
            settings = {**settings, "checkpoint": str(settings["checkpoint"])}
        return self._config.overridden_by(**settings)


def _texts(paths: Sequence[Path]) -> list[str]:
    return [os.fspath(each) for each in paths]
