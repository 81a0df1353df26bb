"""Heads: what turns a network's logits into a loss, predictions, metrics and signatures."""

from tpu_trainer.canned.heads.base import Head
from tpu_trainer.canned.heads.classification import BinaryClassHead, MultiClassHead, MultiLabelHead
from tpu_trainer.canned.heads.multi_head import MultiHead
from tpu_trainer.canned.heads.regression import (
    LogisticRegressionHead,
    PoissonRegressionHead,
    RegressionHead,
)

__all__ = [
    "BinaryClassHead",
    "Head",
    "LogisticRegressionHead",
    "MultiClassHead",
    "MultiHead",
    "MultiLabelHead",
    "PoissonRegressionHead",
    "RegressionHead",
]
