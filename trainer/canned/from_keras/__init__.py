"""`model_to_estimator`: each call of the estimator builds a copy of the model in its own graph."""

from tpu_trainer.canned.from_keras.estimator import model_to_estimator
from tpu_trainer.canned.from_keras.interface import MissingKeyError

__all__ = ["MissingKeyError", "model_to_estimator"]
