"""The names that `from tpu_trainer import ...` offers."""

from tpu_trainer.checkpoints import checkpoints_iterator
from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.estimator import export
from tpu_trainer.estimator.estimator import Estimator
from tpu_trainer.estimator.export import (
    PredictOutput,
    ServingInputReceiver,
    TensorServingInputReceiver,
)
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.optimizer import CrossShardOptimizer
from tpu_trainer.estimator.run_config import BaseRunConfig, RunConfig
from tpu_trainer.estimator.running.hooks import Progress, ProgressHook
from tpu_trainer.estimator.specs import EstimatorSpec, TPUEstimatorSpec
from tpu_trainer.estimator.tpu_config import InputPipelineConfig, TPUConfig
from tpu_trainer.estimator.tpu_estimator import TPUEstimator
from tpu_trainer.estimator.warm_start import WarmStartSettings

__all__ = [
    "BaseRunConfig",
    "CrossShardOptimizer",
    "Estimator",
    "EstimatorSpec",
    "InputPipelineConfig",
    "ModeKeys",
    "PredictOutput",
    "Progress",
    "ProgressHook",
    "RunConfig",
    "ServingInputReceiver",
    "TPUConfig",
    "TPUEstimator",
    "TPUEstimatorSpec",
    "TensorServingInputReceiver",
    "UnsupportedError",
    "UsageError",
    "WarmStartSettings",
    "checkpoints_iterator",
    "export",
]
