"""Describes what a SavedModel takes and returns."""

from tpu_trainer.common.tf_internals import export_output as _outputs
from tpu_trainer.estimator.export.receivers import (
    ServingInputReceiver,
    TensorServingInputReceiver,
    build_parsing_serving_input_receiver_fn,
    build_raw_serving_input_receiver_fn,
)

ExportOutput = _outputs.ExportOutput
ClassificationOutput = _outputs.ClassificationOutput
PredictOutput = _outputs.PredictOutput
RegressionOutput = _outputs.RegressionOutput

__all__ = [
    "ClassificationOutput",
    "ExportOutput",
    "PredictOutput",
    "RegressionOutput",
    "ServingInputReceiver",
    "TensorServingInputReceiver",
    "build_parsing_serving_input_receiver_fn",
    "build_raw_serving_input_receiver_fn",
]
