"""`export`."""

import os
import pathlib
import tempfile
from typing import Any

from tpu_trainer import checkpoints, formats
from tpu_trainer.common import storage
from tpu_trainer.experiment import named_checkpoint
from tpu_trainer.experiment.config import ExperimentConfig
from tpu_trainer.experiment.images.inputs import inputs_of
from tpu_trainer.experiment.run import Run


def export(config: ExperimentConfig) -> dict[str, Any]:
    with named_checkpoint.trained(config, "export") as (run, checkpoint):
        folder = _saved_model(run, checkpoint)
        result = {"global_step": checkpoints.global_step_of(checkpoint), "export_dir": folder}
        if config.keras:
            result |= _keras(run, checkpoint, folder)
        if config.tflite:
            result |= _tflite(run, folder)
    if config.zip:
        result["zip"] = storage.pack(folder)
    return result


def _saved_model(run: Run, checkpoint: str) -> str:
    inputs = inputs_of(run)
    base = run.config.output_dir or os.path.join(run.model_dir, "export")
    with tempfile.TemporaryDirectory() as scratch:
        assets = {name: os.path.join(scratch, name) for name in inputs.assets()}
        for name, text in inputs.assets().items():
            pathlib.Path(assets[name]).write_text(text, "utf-8", "backslashreplace")
        made = run.estimator.export_saved_model(
            base, inputs.receiver_fn(), assets, False, checkpoint
        )
    return os.fsdecode(made)


def _keras(run: Run, checkpoint: str, folder: str) -> dict[str, Any]:
    path = os.path.join(folder, "model.keras")
    made = formats.export_keras_model(run.estimator, inputs_of(run).receiver_fn(), path, checkpoint)
    return {"keras": made.path, "keras_difference": made.largest_difference}


def _tflite(run: Run, folder: str) -> dict[str, Any]:
    # TensorFlow Serving looks for this name beside a SavedModel.
    path = os.path.join(folder, "model.tflite")
    made = formats.convert_to_tflite(folder, path, inputs_of(run).tflite_signature)
    return {"tflite": made.path, "tflite_difference": made.largest_difference}
