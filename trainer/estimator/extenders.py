"""Adds evaluations and metrics to an estimator that someone else wrote."""

import functools
import os
import tempfile
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UsageError, check_positive_integer
from tpu_trainer.estimator.estimator import Estimator, InputFn
from tpu_trainer.estimator.graph.model_fn import parameter_names
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.specs import EstimatorSpec, Hook

_METRIC_FN_ARGUMENTS = {"features", "labels", "predictions", "config"}


def add_metrics(estimator: Estimator, metric_fn: Callable[..., Any]) -> Estimator:
    """Returns a new `Estimator`, on the same `model_dir`, that also evaluates more metrics.

    Args:
        estimator: The estimator to extend. It is not changed.
        metric_fn: Takes any of `features`, `labels`, `predictions` and `config`, by those names,
            and returns what `EstimatorSpec` takes as `eval_metric_ops`. A metric replaces an
            existing one of the same name.

    Raises:
        UsageError: If `metric_fn` has any other argument.

    Example:
        def metric_fn(labels):
            return {"mean_label": tf.compat.v1.metrics.mean(labels)}

        print(add_metrics(estimator, metric_fn).evaluate(input_fn))
    """
    wanted = parameter_names(metric_fn)
    if not wanted <= _METRIC_FN_ARGUMENTS:
        raise UsageError(
            f"metric_fn may take only {sorted(_METRIC_FN_ARGUMENTS)}; it takes {sorted(wanted)}."
        )

    def model_fn(features: Any, labels: Any, mode: str, config: Any) -> Any:
        spec = estimator.model_fn(features, labels, mode, config)
        if mode != ModeKeys.EVAL:
            return spec
        offered = {
            "features": features,
            "labels": labels,
            "predictions": spec.predictions,
            "config": config,
        }
        metrics = spec.eval_metric_ops | (
            metric_fn(**{name: offered[name] for name in wanted}) or {}
        )
        return EstimatorSpec(**{**spec._asdict(), "eval_metric_ops": metrics})

    return Estimator(
        model_fn, estimator.model_dir, estimator.config, None, estimator.warm_start_settings
    )


class InMemoryEvaluatorHook(v1.train.SessionRunHook):
    """A training hook that evaluates the current weights, without saving to `model_dir`.

    It evaluates when training starts, at an interval, and at the end. The results go to the log and
    to TensorBoard.

    Args:
        estimator: The estimator to evaluate with, usually the one being trained.
        input_fn, steps, hooks, name: As for `Estimator.evaluate`.
        every_n_iter: The interval, in calls of the hook: steps, or loops with `use_tpu=True`.

    Example:
        estimator.train(input_fn, hooks=[InMemoryEvaluatorHook(estimator, input_fn)])
    """

    def __init__(
        self,
        estimator: Estimator,
        input_fn: InputFn,
        steps: int | None = None,
        hooks: Iterable[Hook] | None = None,
        name: str | None = None,
        every_n_iter: int = 100,
    ) -> None:
        check_positive_integer("every_n_iter", every_n_iter)
        self._evaluate = functools.partial(estimator.evaluate, input_fn, steps, hooks, name=name)
        self._every_n_iter = every_n_iter

    def begin(self) -> None:
        self._saver = v1.train.Saver(max_to_keep=None, name="in_memory_evaluator")
        self._runs = 0

    def after_create_session(self, session: Any, coord: Any) -> None:
        self.end(session)

    def after_run(self, run_context: Any, run_values: Any) -> None:
        self._runs += 1
        if self._runs % self._every_n_iter == 0:
            self.end(run_context.session)

    def end(self, session: Any) -> None:
        with tempfile.TemporaryDirectory() as folder:
            prefix = os.path.join(folder, "weights")
            self._evaluate(
                self._saver.save(session, prefix, write_meta_graph=False, write_state=False)
            )
