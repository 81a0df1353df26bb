"""TensorFlow 1's forms, each derived from TensorFlow 2's by what differs.

Their losses are sums by default, names mean `tf.compat.v1.train`'s optimizers, variables can be
partitioned, and AUCs are trapezoidal.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.canned import estimators, heads
from tpu_trainer.canned.heads.base import is_mean
from tpu_trainer.canned.heads.metrics import trapezoidal_auc
from tpu_trainer.canned.heads.single import LossParts, SingleHead
from tpu_trainer.canned.keys import MetricKeys

_SUM = v1.losses.Reduction.SUM


class _Head(SingleHead):
    _auc = staticmethod(trapezoidal_auc)
    _is_above = staticmethod(tf.greater_equal)
    _loss_collection = v1.GraphKeys.LOSSES

    def create_loss(self, features: Any, mode: str, logits: Any, labels: Any) -> LossParts:
        """The loss, with the examples' own losses, their weights and their labels."""
        labels, losses, weights = self._score(features, logits, labels)
        return LossParts(self._reduce(losses, weights), losses, weights, labels)

    def _update_ops(self, given: Sequence[Any] | None) -> list[Any]:
        return [*(given or ()), *v1.get_collection(v1.GraphKeys.UPDATE_OPS)]

    def _optimizer_scope(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()  # The head's own.

    def _summarize(self, features: Any, logits: Any, labels: Any) -> None:
        if not is_mean(self.loss_reduction):
            _, losses, weights = self._score(features, logits, labels)
            total = tf.reduce_sum(weights * tf.ones_like(losses))
            self._scalar_summary(MetricKeys.LOSS_MEAN, tf.reduce_sum(losses * weights) / total)


class BinaryClassHead(_Head, heads.BinaryClassHead):
    """`tf.contrib.estimator.binary_classification_head`."""


class MultiClassHead(_Head, heads.MultiClassHead):
    """`tf.contrib.estimator.multi_class_head`."""


class MultiLabelHead(_Head, heads.MultiLabelHead):
    """`tf.contrib.estimator.multi_label_head`."""


class RegressionHead(_Head, heads.RegressionHead):
    """What `regression_head` makes."""


class PoissonRegressionHead(_Head, heads.PoissonRegressionHead):
    """What `poisson_regression_head` makes."""


class LogisticRegressionHead(_Head, heads.LogisticRegressionHead):
    """`tf.contrib.estimator.logistic_regression_head`."""


class MultiHead(heads.MultiHead):
    """`tf.contrib.estimator.multi_head`."""

    def _optimizer_scope(self) -> contextlib.AbstractContextManager[Any]:
        graph = v1.get_default_graph()
        around_the_head = graph.get_name_scope().rpartition("/")[0]
        scope: contextlib.AbstractContextManager[Any] = graph.name_scope(
            around_the_head and f"{around_the_head}/"
        )
        return scope


def regression_head(
    weight_column: Any = None, label_dimension: int = 1, *args: Any, **kwargs: Any
) -> RegressionHead:
    """`RegressionHead`, with its first two arguments in TensorFlow 1's order."""
    return RegressionHead(label_dimension, weight_column, *args, **kwargs)


def poisson_regression_head(
    weight_column: Any = None, label_dimension: int = 1, *args: Any, **kwargs: Any
) -> PoissonRegressionHead:
    """`PoissonRegressionHead`, with its first two arguments in TensorFlow 1's order."""
    return PoissonRegressionHead(label_dimension, weight_column, *args, **kwargs)


def _summing(make_head: Callable[..., heads.Head], position: int) -> Callable[..., heads.Head]:
    """Makes the sum the default of `loss_reduction`, which is the argument at `position`."""

    def make(*args: Any, **kwargs: Any) -> heads.Head:
        default = {"loss_reduction": _SUM} if len(args) <= position else {}
        return make_head(*args, **(default | kwargs))

    return make


# The heads that the canned estimators themselves have. Programs take them for `DNNEstimator`.
summing_binary_head = _summing(BinaryClassHead, 3)
summing_multi_class_head = _summing(MultiClassHead, 3)
summing_regression_head = _summing(regression_head, 2)


def _v1_form(estimator: type) -> Any:
    """A subclass whose arguments are TensorFlow 1's: with a partitioner, and a summed loss."""
    parameters = [
        each.replace(default=_SUM) if each.name == "loss_reduction" else each
        for each in inspect.signature(estimator.__init__).parameters.values()  # type: ignore[misc]
    ]
    config = [each.name for each in parameters].index("config")
    is_linear = estimator.__name__.startswith("Linear")
    partitioner = "partitioner" if is_linear else "input_layer_partitioner"
    if not estimator.__name__.startswith("Baseline"):
        position = config + 1 if is_linear else config
        parameters.insert(position, parameters[config].replace(name=partitioner, annotation=Any))
    signature = inspect.Signature(parameters)

    def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        self._partitioner = bound.arguments.pop(partitioner, None)
        estimator.__init__(**bound.arguments)  # type: ignore[misc]

    initialize.__signature__ = signature  # type: ignore[attr-defined]
    members = {
        "__doc__": estimator.__doc__,
        "__init__": initialize,
        "__module__": __name__,
        "_is_v1": True,
        "_binary_head": BinaryClassHead,
        "_multi_class_head": MultiClassHead,
        "_regression_head": RegressionHead,
    }
    return type(estimator.__name__, (estimator,), members)


BaselineClassifier = _v1_form(estimators.BaselineClassifier)
BaselineEstimator = _v1_form(estimators.BaselineEstimator)
BaselineRegressor = _v1_form(estimators.BaselineRegressor)
DNNClassifier = _v1_form(estimators.DNNClassifier)
DNNEstimator = _v1_form(estimators.DNNEstimator)
DNNRegressor = _v1_form(estimators.DNNRegressor)
DNNLinearCombinedClassifier = _v1_form(estimators.DNNLinearCombinedClassifier)
DNNLinearCombinedEstimator = _v1_form(estimators.DNNLinearCombinedEstimator)
DNNLinearCombinedRegressor = _v1_form(estimators.DNNLinearCombinedRegressor)
LinearClassifier = _v1_form(estimators.LinearClassifier)
LinearEstimator = _v1_form(estimators.LinearEstimator)
LinearRegressor = _v1_form(estimators.LinearRegressor)
