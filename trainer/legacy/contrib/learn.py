"""The parts of `tf.contrib.learn` that programs went on using with `tf.estimator`."""

import math
import time
from collections.abc import Iterable
from typing import Any

import tensorflow.compat.v1 as v1

from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.estimator.run_config import BaseRunConfig

_DEFAULT: Any = object()


class ModeKeys:
    """The values of `tf.estimator.ModeKeys`, where `INFER` is `PREDICT`."""

    TRAIN = "train"
    EVAL = "eval"
    INFER = "infer"

    @classmethod
    def validate(cls, key: str) -> None:
        if key not in (cls.TRAIN, cls.EVAL, cls.INFER):
            raise UsageError(f"The mode must be 'train', 'eval' or 'infer'; received {key!r}.")


class RunConfig(BaseRunConfig):
    """`tf.estimator.RunConfig`, with the older class's arguments.

    `num_cores`, `log_device_placement` and `gpu_memory_fraction` go into `tf_config`, which is for
    the program's own sessions: an `Estimator` reads `session_config` alone.
    """

    def __init__(
        self,
        master: str | None = None,
        num_cores: int = 0,
        log_device_placement: bool = False,
        gpu_memory_fraction: float = 1,
        tf_random_seed: int | None = None,
        save_summary_steps: int | None = 100,
        save_checkpoints_secs: float | None = _DEFAULT,
        save_checkpoints_steps: int | None = None,
        keep_checkpoint_max: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10000,
        log_step_count_steps: int | None = 100,
        protocol: str | None = None,
        evaluation_master: str | None = "",
        model_dir: str | None = None,
        session_config: v1.ConfigProto | None = None,
        session_creation_timeout_secs: float = 7200,
    ) -> None:
        if remote := {master, evaluation_master} - {None, "", "local"}:
            raise UnsupportedError(
                f"An Estimator runs in this process; received the master {remote.pop()!r}. Leave "
                "it empty, and describe a cluster in TF_CONFIG."
            )
        if save_checkpoints_secs is _DEFAULT:
            save_checkpoints_secs = 600 if save_checkpoints_steps is None else None
        super().__init__(
            model_dir=model_dir,
            tf_random_seed=tf_random_seed,
            save_summary_steps=save_summary_steps,
            save_checkpoints_steps=save_checkpoints_steps,
            save_checkpoints_secs=save_checkpoints_secs,
            session_config=session_config,
            keep_checkpoint_max=keep_checkpoint_max,
            keep_checkpoint_every_n_hours=keep_checkpoint_every_n_hours,
            log_step_count_steps=log_step_count_steps,
            protocol=protocol,
            session_creation_timeout_secs=session_creation_timeout_secs,
        )
        self.tf_config = v1.ConfigProto(
            log_device_placement=log_device_placement,
            inter_op_parallelism_threads=num_cores,
            intra_op_parallelism_threads=num_cores,
            gpu_options=v1.GPUOptions(per_process_gpu_memory_fraction=gpu_memory_fraction),
        )


class ValidationMonitor(v1.train.SessionRunHook):
    """Every `every_n_steps`, evaluates the latest checkpoint if it is new.

    It stops training once `early_stopping_metric` has not improved for `early_stopping_rounds`
    steps. `replace_monitors_with_hooks` gives it its estimator.
    """

    reads_checkpoints = True

    def __init__(
        self,
        x: Any = None,
        y: Any = None,
        input_fn: Any = None,
        batch_size: int | None = None,
        eval_steps: int | None = None,
        every_n_steps: int = 100,
        metrics: Any = None,
        hooks: Any = None,
        early_stopping_rounds: int | None = None,
        early_stopping_metric: str = "loss",
        early_stopping_metric_minimize: bool = True,
        name: str | None = None,
        check_interval_secs: float = 5,
    ) -> None:
        if input_fn is None or any(each is not None for each in (x, y, batch_size, metrics)):
            raise UnsupportedError(
                "ValidationMonitor needs input_fn. x, y, batch_size and metrics were for "
                "tf.contrib.learn's own estimators: use numpy_input_fn and add_metrics."
            )
        self.input_fn, self.eval_steps, self.hooks, self.name = input_fn, eval_steps, hooks, name
        self.early_stopping_rounds = early_stopping_rounds
        self.early_stopping_metric = early_stopping_metric
        self.early_stopping_metric_minimize = early_stopping_metric_minimize
        self.early_stopped = False
        self.best_step: int | None = None
        self.best_value: Any = None
        self.best_metrics: dict[str, Any] | None = None
        self._every_n_steps = every_n_steps
        self._check_interval_secs = check_interval_secs
        self._estimator: Any = None
        self._evaluated: str | None = None
        self._checked_at_secs = -math.inf
        self._due_step = every_n_steps
        self._unchecked_step: int | None = None

    def set_estimator(self, estimator: Any) -> None:
        self._estimator = estimator

    def begin(self) -> None:
        if self._estimator is None:
            raise UsageError(
                "A ValidationMonitor needs its estimator. Pass the hooks through "
                "replace_monitors_with_hooks(hooks, estimator)."
            )
        self._global_step = v1.train.get_global_step()

    def after_run(self, run_context: Any, run_values: Any) -> None:
        step = int(run_context.session.run(self._global_step))
        self._unchecked_step = step if step < self._due_step else None
        if self._unchecked_step is None:
            self._due_step = step + self._every_n_steps
            self._validate(step)
        if self.early_stopped:
            run_context.request_stop()

    def end(self, session: Any) -> None:
        if self._unchecked_step is not None:
            self._validate(self._unchecked_step)

    def _validate(self, step: int) -> None:
        if time.monotonic() - self._checked_at_secs <= self._check_interval_secs:
            return
        self._checked_at_secs = time.monotonic()
        checkpoint = self._estimator.latest_checkpoint()
        if checkpoint in (None, self._evaluated):
            return
        self._evaluated = checkpoint
        metrics = self._estimator.evaluate(
            input_fn=self.input_fn, steps=self.eval_steps, hooks=self.hooks, name=self.name
        )
        if self.early_stopping_rounds is None:
            return
        if self.early_stopping_metric not in metrics:
            raise UsageError(
                f"early_stopping_metric must be one of {sorted(metrics)}; received "
                f"{self.early_stopping_metric!r}."
            )
        value = metrics[self.early_stopping_metric]
        sign = 1 if self.early_stopping_metric_minimize else -1
        if self.best_step is None or sign * value < sign * self.best_value:
            self.best_step, self.best_value, self.best_metrics = step, value, metrics
        self.early_stopped = step - self.best_step >= self.early_stopping_rounds
        if self.early_stopped:
            logger.info(
                "Stopping: %s was best at step %d.", self.early_stopping_metric, self.best_step
            )


def replace_monitors_with_hooks(
    monitors_or_hooks: Iterable[Any] | None, estimator: Any
) -> list[Any]:
    """Returns the hooks for `estimator.train`, with each monitor made ready to be one."""
    hooks = list(monitors_or_hooks or ())
    for each in hooks:
        if isinstance(each, ValidationMonitor):
            each.set_estimator(estimator)
        elif not isinstance(each, v1.train.SessionRunHook):
            raise UnsupportedError(
                f"The only supported monitor is ValidationMonitor; received {each!r}. Make it a "
                "tf.train.SessionRunHook."
            )
    return hooks
