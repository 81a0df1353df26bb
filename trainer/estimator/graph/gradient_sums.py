"""Adds cross-replica sums to a program written for `train_distribute`, which has none."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.estimator.optimizer import sum_across_replicas

_Optimizer = tf.compat.v1.train.Optimizer


@contextlib.contextmanager
def summing_optimizers(replicas: int) -> Iterator[None]:
    """While tracing, makes TF1 and Keras optimizers combine the gradients that they apply.

    As under a strategy, gradients are averaged, unless the loss was itself a sum.
    """
    graph, everyone = tf.compat.v1.get_default_graph(), [list(range(replicas))]
    compute, apply = _Optimizer.compute_gradients, _Optimizer.apply_gradients
    keras_apply = tf_internals.BaseOptimizer.apply
    applying = False

    def scale() -> float:
        return 1 if tf_internals.loss_is_a_sum(graph) else 1 / replicas

    def outermost(call: Callable[..., Any], gradients: Any, factor: float) -> Any:
        """One optimizer may wrap another, and their gradients must be summed only once."""
        nonlocal applying
        if applying:
            return call(gradients)
        applying = True
        try:
            return call([sum_across_replicas(each, factor, everyone) for each in gradients])
        finally:
            applying = False

    def compute_gradients(self: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = (lambda: loss() * scale()) if callable(loss) else loss * scale()
        return compute(self, scaled, *args, **kwargs)

    def apply_gradients(self: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
        gradients, variables = zip(*grads_and_vars, strict=True)
        return outermost(
            lambda summed: apply(self, zip(summed, variables, strict=True), *args, **kwargs),
            gradients,
            1,
        )

    def apply_in_keras(self: Any, grads: Any, *args: Any, **kwargs: Any) -> Any:
        return outermost(lambda summed: keras_apply(self, summed, *args, **kwargs), grads, scale())

    with (
        mock.patch.object(_Optimizer, "compute_gradients", compute_gradients),
        mock.patch.object(_Optimizer, "apply_gradients", apply_gradients),
        mock.patch.object(tf_internals.BaseOptimizer, "apply", apply_in_keras),
    ):
        yield
