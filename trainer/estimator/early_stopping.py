"""Training hooks that stop early, most of them based on evaluation metrics.

The metrics are read from the event files that `evaluate` writes. So something must be evaluating
meanwhile: `train_and_evaluate`, an `InMemoryEvaluatorHook` or a sidecar.

Use a hook from the start of a run. Like the original's, it adds a variable to the checkpoints, and
cannot restore one that lacks it.

Example:
    hook = early_stopping.stop_if_no_decrease_hook(estimator, "loss", 1000)
    train_and_evaluate(estimator, TrainSpec(input_fn, hooks=[hook]), EvalSpec(input_fn))
"""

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
    """Returns a training hook that stops when a function says so.

    Args:
        estimator: The estimator that will train with the hook.
        should_stop_fn: Takes no arguments, and returns True to stop.
        run_every_secs: The seconds between two checks.
        run_every_steps: The steps between two checks. To use it, pass `run_every_secs=None`.

    Raises:
        UsageError: Unless exactly one of the two intervals is set.
    """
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
    """Returns the scalar metrics of past evaluations, as `{step: {name: value}}` in step order.

    Args:
        eval_dir: The folder of event files, such as `estimator.eval_dir()`.
    """
    return read_scalars(f"{eval_dir}/events.out.tfevents.*")


def stop_if_higher_hook(
    estimator: Estimator,
    metric_name: str,
    threshold: float,
    *args: Any,
    **kwargs: Any,
) -> Hook:
    """Returns a training hook that stops once a metric has been above a threshold.

    Args:
        estimator: The estimator that will train with the hook.
        metric_name: A key of `evaluate`'s result, such as "accuracy".
        threshold: The value to exceed.
        *args, **kwargs: In order: `eval_dir`, where the evaluations' events are, by default
            `estimator.eval_dir()`; `min_steps`, before which evaluations are ignored; and
            `run_every_secs` and `run_every_steps`, as for `make_early_stopping_hook`.
    """
    rule = _has_beaten(threshold)
    return _watch(estimator, metric_name, +1, rule, *args, **kwargs)


def stop_if_lower_hook(
    estimator: Estimator,
    metric_name: str,
    threshold: float,
    *args: Any,
    **kwargs: Any,
) -> Hook:
    """Returns a training hook that stops once a metric has been below a threshold.

    Args:
        threshold: The value to fall below.
        estimator, metric_name, *args, **kwargs: As for `stop_if_higher_hook`.
    """
    rule = _has_beaten(-threshold)
    return _watch(estimator, metric_name, -1, rule, *args, **kwargs)


def stop_if_no_increase_hook(
    estimator: Estimator,
    metric_name: str,
    max_steps_without_increase: int,
    *args: Any,
    **kwargs: Any,
) -> Hook:
    """Returns a training hook that stops once a metric has stopped rising.

    Args:
        max_steps_without_increase: It stops when an evaluation is at least this many steps after
            the highest one before it, and is no higher.
        estimator, metric_name, *args, **kwargs: As for `stop_if_higher_hook`.
    """
    rule = _has_stalled(max_steps_without_increase)
    return _watch(estimator, metric_name, +1, rule, *args, **kwargs)


def stop_if_no_decrease_hook(
    estimator: Estimator,
    metric_name: str,
    max_steps_without_decrease: int,
    *args: Any,
    **kwargs: Any,
) -> Hook:
    """Returns a training hook that stops once a metric has stopped falling.

    Args:
        max_steps_without_decrease: It stops when an evaluation is at least this many steps after
            the lowest one before it, and is no lower.
        estimator, metric_name, *args, **kwargs: As for `stop_if_higher_hook`.
    """
    rule = _has_stalled(max_steps_without_decrease)
    return _watch(estimator, metric_name, -1, rule, *args, **kwargs)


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
    """A hook that reads the metric's history, and asks `rule` whether to stop."""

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
