"""The names that `from tpu_trainer import ...` offers."""

from tpu_trainer.checkpoints import checkpoints_iterator
from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.estimator import early_stopping, export
from tpu_trainer.estimator.estimator import Estimator
from tpu_trainer.estimator.export import (
    PredictOutput,
    ServingInputReceiver,
    TensorServingInputReceiver,
)
from tpu_trainer.estimator.exporters import BestExporter, Exporter, FinalExporter, LatestExporter
from tpu_trainer.estimator.extending import InMemoryEvaluatorHook, add_metrics
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.optimizer import CrossShardOptimizer
from tpu_trainer.estimator.run_config import BaseRunConfig, RunConfig
from tpu_trainer.estimator.running.hooks import Progress, ProgressHook
from tpu_trainer.estimator.specs import EstimatorSpec, TPUEstimatorSpec
from tpu_trainer.estimator.tpu_config import InputPipelineConfig, TPUConfig
from tpu_trainer.estimator.tpu_estimator import TPUEstimator
from tpu_trainer.estimator.warm_start import WarmStartSettings
from tpu_trainer.jobs.sidecar import evaluate_checkpoints
from tpu_trainer.jobs.tf_trainer import TFTrainer
from tpu_trainer.jobs.train_and_evaluate import EvalSpec, TrainSpec, train_and_evaluate

__all__ = [
    "BaseRunConfig",
    "BestExporter",
    "CrossShardOptimizer",
    "Estimator",
    "EstimatorSpec",
    "EvalSpec",
    "Exporter",
    "FinalExporter",
    "InMemoryEvaluatorHook",
    "InputPipelineConfig",
    "LatestExporter",
    "ModeKeys",
    "PredictOutput",
    "Progress",
    "ProgressHook",
    "RunConfig",
    "ServingInputReceiver",
    "TFTrainer",
    "TPUConfig",
    "TPUEstimator",
    "TPUEstimatorSpec",
    "TensorServingInputReceiver",
    "TrainSpec",
    "UnsupportedError",
    "UsageError",
    "WarmStartSettings",
    "add_metrics",
    "checkpoints_iterator",
    "early_stopping",
    "evaluate_checkpoints",
    "export",
    "train_and_evaluate",
]
