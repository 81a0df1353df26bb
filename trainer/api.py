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
from tpu_trainer.estimator.extenders import InMemoryEvaluatorHook, add_metrics
from tpu_trainer.estimator.graph.scalars import log_scalar
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.optimizer import CrossShardOptimizer
from tpu_trainer.estimator.predictor import Predictor
from tpu_trainer.estimator.run_config import BaseRunConfig, RunConfig
from tpu_trainer.estimator.running.hooks import Progress, ProgressHook
from tpu_trainer.estimator.sidecar.evaluator import evaluate_checkpoints
from tpu_trainer.estimator.specs import EstimatorSpec, TPUEstimatorSpec
from tpu_trainer.estimator.tpu_config import InputPipelineConfig, TPUConfig
from tpu_trainer.estimator.tpu_estimator import TPUEstimator
from tpu_trainer.estimator.train_and_evaluate import EvalSpec, TrainSpec, train_and_evaluate
from tpu_trainer.estimator.warm_start import WarmStartSettings
from tpu_trainer.experiment.experiment import Experiment
from tpu_trainer.experiment.recipe import Recipe
from tpu_trainer.launch.tf_trainer import TFTrainer

__all__ = [
    "BaseRunConfig",
    "BestExporter",
    "CrossShardOptimizer",
    "Estimator",
    "EstimatorSpec",
    "EvalSpec",
    "Experiment",
    "Exporter",
    "FinalExporter",
    "InMemoryEvaluatorHook",
    "InputPipelineConfig",
    "LatestExporter",
    "ModeKeys",
    "PredictOutput",
    "Predictor",
    "Progress",
    "ProgressHook",
    "Recipe",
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
    "log_scalar",
    "train_and_evaluate",
]
