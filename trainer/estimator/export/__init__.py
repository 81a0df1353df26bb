"""Describes a SavedModel's inputs and outputs.

A receiver gives the inputs. The outputs are the values of a spec's `export_outputs`, and are
TensorFlow's own classes.

Attributes:
    PredictOutput: `PredictOutput(outputs)` takes a tensor, or a dictionary of them.
    ClassificationOutput: `ClassificationOutput(scores=None, classes=None)` takes float scores,
        string class names, or both. Its receiver must have a single string input.
    RegressionOutput: `RegressionOutput(value)` takes a float tensor. Its receiver must have a
        single string input.
    EvalOutput: `EvalOutput(loss, predictions, metrics)` is the signature of a graph that is
        exported for evaluation.
    ExportOutput: Their base class.
"""

from tpu_trainer.common.tf_internals import export_output as _outputs
from tpu_trainer.estimator.export.receivers import (
    ServingInputReceiver,
    SupervisedInputReceiver,
    TensorServingInputReceiver,
    UnsupervisedInputReceiver,
    build_parsing_serving_input_receiver_fn,
    build_raw_serving_input_receiver_fn,
    build_raw_supervised_input_receiver_fn,
    build_supervised_input_receiver_fn_from_input_fn,
)

ExportOutput = _outputs.ExportOutput
ClassificationOutput = _outputs.ClassificationOutput
EvalOutput = _outputs.EvalOutput
PredictOutput = _outputs.PredictOutput
RegressionOutput = _outputs.RegressionOutput

__all__ = [
    "ClassificationOutput",
    "EvalOutput",
    "ExportOutput",
    "PredictOutput",
    "RegressionOutput",
    "ServingInputReceiver",
    "SupervisedInputReceiver",
    "TensorServingInputReceiver",
    "UnsupervisedInputReceiver",
    "build_parsing_serving_input_receiver_fn",
    "build_raw_serving_input_receiver_fn",
    "build_raw_supervised_input_receiver_fn",
    "build_supervised_input_receiver_fn_from_input_fn",
]
