"""Hooks that end training, most of them by what evaluations have written to their event files."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.estimator import Estimator
from tpu_trainer.estimator.running.events import read_scalars
from tpu_trainer.estimator.specs import Hook

# (step, score) in order of step, with the sign that makes a higher score the better one.
Curve = Sequence[tuple[int, float]]


class _StopWhen(v1.train.SessionRunHook):
    def __init__(self, should_stop: Callable[[], bool], timer: Any) -> None:
        self._should_stop = should_stop
        self._timer = timer

    def begin(self) -> None:
        # TensorFlow 2.15's hook expects this variable in any checkpoint that it continues from.
        with v1.variable_scope("signal_early_stopping", reuse=v1.AUTO_REUSE):
            stopped = v1.get_variable("STOP", [], tf.bool, v1.zeros_initializer(), trainable=False)
        self._note_stopped = stopped.assign(True, read_value=False)

    def before_run(self, run_context: Any) -> v1.train.SessionRunArgs:
        return v1.train.SessionRunArgs(v1.train.get_global_step())

    def after_run(self, run_context: Any, run_values: Any) -> None:
        step = run_values.results
        if self._timer.should_trigger_for_step(step):
            self._timer.update_last_triggered_step(step)
            if self._should_stop():
                logger.info("Stopping early, at step %d.", step)
                run_context.session.run(self._note_stopped)
                run_context.request_stop()


def make_early_stopping_hook(
    estimator: Estimator,
    should_stop_fn: Callable[[], bool],
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Hook:
    """Asks `should_stop_fn` at one of the two intervals, and stops when it says so."""
    if not isinstance(estimator, Estimator) or not callable(should_stop_fn):
        raise TypeError(
            f"Expected an Estimator and a function; received {estimator!r} and {should_stop_fn!r}."
        )
    if (run_every_secs is None) == (run_every_steps is None):
        raise UsageError(
            "Exactly one of run_every_secs and run_every_steps must be set; received "
            f"{run_every_secs} and {run_every_steps}. Pass None for the other."
        )
    return _StopWhen(should_stop_fn, v1.train.SecondOrStepTimer(run_every_secs, run_every_steps))


def read_eval_metrics(eval_dir: str) -> dict[int, dict[str, float]]:
    return read_scalars(f"{eval_dir}/events.out.tfevents.*")


def stop_if_higher_hook(
    estimator: Estimator, metric_name: str, threshold: float, *args: Any, **kwargs: Any
) -> Hook:
    """Stops once the metric has been above `threshold`. Further arguments are `_watch`'s."""
    return _watch(estimator, metric_name, +1, _has_beaten(threshold), *args, **kwargs)


def stop_if_lower_hook(
    estimator: Estimator, metric_name: str, threshold: float, *args: Any, **kwargs: Any
) -> Hook:
    return _watch(estimator, metric_name, -1, _has_beaten(-threshold), *args, **kwargs)


def stop_if_no_increase_hook(
    estimator: Estimator,
    metric_name: str,
    max_steps_without_increase: int,
    *args: Any,
    **kwargs: Any,
) -> Hook:
    return _watch(
        estimator, metric_name, +1, _has_stalled(max_steps_without_increase), *args, **kwargs
    )


def stop_if_no_decrease_hook(
    estimator: Estimator,
    metric_name: str,
    max_steps_without_decrease: int,
    *args: Any,
    **kwargs: Any,
) -> Hook:
    return _watch(
        estimator, metric_name, -1, _has_stalled(max_steps_without_decrease), *args, **kwargs
    )


def _has_beaten(score: float) -> Callable[[Curve], bool]:
    return lambda curve: any(each > score for _, each in curve)


def _has_stalled(steps: int) -> Callable[[Curve], bool]:
    def has_stalled(curve: Curve) -> bool:
        bests = (max(curve[: end + 1], key=lambda point: point[1]) for end in range(len(curve)))
        return any(now - then >= steps for (now, _), (then, _) in zip(curve, bests, strict=True))

    return has_stalled


def _watch(
    estimator: Estimator,
    metric_name: str,
    sign: int,
    rule: Callable[[Curve], bool],
    eval_dir: str | None = None,
    min_steps: int = 0,
    run_every_secs: float | None = 60,
    run_every_steps: int | None = None,
) -> Hook:
    def should_stop() -> bool:
        history = read_eval_metrics(eval_dir or estimator.eval_dir())
        counted = {step: metrics for step, metrics in history.items() if step >= min_steps}
        for metrics in counted.values():
            if metric_name not in metrics:
                raise UsageError(
                    f"metric_name must be one of {sorted(metrics)}; received {metric_name!r}."
                )
        return rule([(step, sign * metrics[metric_name]) for step, metrics in counted.items()])

    return make_early_stopping_hook(estimator, should_stop, run_every_secs, run_every_steps)
