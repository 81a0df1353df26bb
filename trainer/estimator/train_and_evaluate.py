"""`train_and_evaluate`: one call of `train`, with evaluations and exports at its checkpoints."""

import collections
import os
import time
from collections.abc import Iterable
from typing import Any, Self

import tensorflow.compat.v1 as v1

from tpu_trainer.bootstrap import options
from tpu_trainer.bootstrap.cluster import TaskType
from tpu_trainer.common.errors import UsageError
from tpu_trainer.estimator.estimator import Estimator, InputFn
from tpu_trainer.estimator.exporters import Exporter
from tpu_trainer.estimator.running import parameter_servers
from tpu_trainer.estimator.running.checkpointer import Listener, checked_listeners
from tpu_trainer.estimator.sidecar.evaluator import evaluate_checkpoints
from tpu_trainer.estimator.specs import Hook, checked_hooks


class TrainSpec(collections.namedtuple("TrainSpec", "input_fn max_steps hooks saving_listeners")):
    """The training half of `train_and_evaluate`.

    Args:
        input_fn: The training input, as for `Estimator.train`.
        max_steps: The global step at which to stop. None trains until the input ends or a hook
            stops it.
        hooks: `SessionRunHook`s for training, such as one from `early_stopping`.
        saving_listeners: `CheckpointSaverListener`s to call around each save.
    """

    __slots__ = ()

    def __new__(
        cls,
        input_fn: InputFn,
        max_steps: int | None = None,
        hooks: Iterable[Hook] | None = None,
        saving_listeners: Iterable[Listener] | None = None,
    ) -> Self:
        _check_input(input_fn, "max_steps", max_steps)
        listeners = checked_listeners(saving_listeners)
        return super().__new__(cls, input_fn, max_steps, checked_hooks(hooks), listeners)


class EvalSpec(
    collections.namedtuple(
        "EvalSpec", "input_fn steps name hooks exporters start_delay_secs throttle_secs"
    )
):
    """The evaluation half of `train_and_evaluate`.

    Args:
        input_fn: The evaluation input, as for `Estimator.evaluate`.
        steps: How many batches to evaluate. None means until the input ends.
        name, hooks: As for `Estimator.evaluate`.
        exporters: An `Exporter`, or several with different names, to call after each evaluation.
        start_delay_secs: Has no effect.
        throttle_secs: The least time from the start of one evaluation to that of the next.
            Checkpoints in between are skipped, but the last is always evaluated. An evaluator in
            its own process ignores this, and scores every checkpoint.

    Raises:
        UsageError: If `steps` is not positive, a time is negative, or two exporters have the same
            name.
    """

    __slots__ = ()

    def __new__(
        cls,
        input_fn: InputFn,
        steps: int | None = 100,
        name: str | None = None,
        hooks: Iterable[Hook] | None = None,
        exporters: Exporter | Iterable[Exporter] | None = None,
        start_delay_secs: float = 120,
        throttle_secs: float = 600,
    ) -> Self:
        _check_input(input_fn, "steps", steps)
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a string, or None; received {name!r}.")
        if min(start_delay_secs, throttle_secs) < 0:
            raise UsageError(
                f"start_delay_secs and throttle_secs may not be negative; received "
                f"{start_delay_secs} and {throttle_secs}."
            )
        listed = (exporters,) if isinstance(exporters, Exporter) else tuple(exporters or ())
        if not all(isinstance(each, Exporter) for each in listed):
            raise TypeError(f"exporters must be Exporters; received {exporters!r}.")
        names = [each.name for each in listed]
        if not all(each and isinstance(each, str) for each in names) or len(set(names)) < len(
            names
        ):
            raise UsageError(f"Each exporter must have a name of its own; received {names}.")
        return super().__new__(
            cls,
            input_fn,
            steps,
            name,
            checked_hooks(hooks),
            listed,
            start_delay_secs,
            throttle_secs,
        )


def train_and_evaluate(
    estimator: Estimator, train_spec: TrainSpec, eval_spec: EvalSpec
) -> tuple[Any, Any]:
    """Trains, and evaluates and exports at checkpoints along the way.

    Evaluation follows a checkpoint, so the config's checkpoint interval and `throttle_secs`
    together decide how often it runs. Training pauses meanwhile, unless `TF_CONFIG` has an
    `evaluator` task: then that process evaluates, and the others only train. A `ps` task waits
    until training has ended, and exits.

    Args:
        estimator: An `Estimator` or a `TPUEstimator`.
        train_spec: A `TrainSpec`.
        eval_spec: An `EvalSpec`.

    Returns:
        The last evaluation's results, and a list of what each exporter returned for it. Both are
        None if this process evaluated nothing.

    Example:
        scores, exports = train_and_evaluate(
            estimator,
            TrainSpec(input_fn, max_steps=1000),
            EvalSpec(input_fn, steps=None, exporters=BestExporter("best", receiver_fn)),
        )
    """
    for given, kind in ((estimator, Estimator), (train_spec, TrainSpec), (eval_spec, EvalSpec)):
        if not isinstance(given, kind):
            raise TypeError(f"Expected a {kind.__name__}; received {given!r}.")
    evaluations = _Evaluations(estimator, eval_spec, train_spec.max_steps)
    config = estimator.config
    if config.task_type == TaskType.PS:
        parameter_servers.idle(estimator.model_dir, train_spec.max_steps)
    if (sidecar := options.current().sidecar) and not sidecar.has_started:
        scores = sidecar.follow(
            *(estimator, eval_spec.input_fn, eval_spec.steps, eval_spec.hooks, eval_spec.name),
            after_scoring=evaluations.export,
        )
        return scores, evaluations.latest[1] or []
    if config.task_type == TaskType.EVALUATOR:
        if config.task_id:
            raise UsageError(f"There may be one evaluator, of index 0; this is {config.task_id}.")
        evaluate_checkpoints(
            estimator,
            eval_spec.input_fn,
            steps=eval_spec.steps,
            name=eval_spec.name,
            last_step=train_spec.max_steps,
            hooks=eval_spec.hooks,
            after_scoring=evaluations.export,
        )
        return evaluations.latest
    listeners = list(train_spec.saving_listeners)
    if TaskType.EVALUATOR not in config.cluster_spec.jobs:
        listeners.append(evaluations)
    estimator.train(
        input_fn=train_spec.input_fn,
        hooks=list(train_spec.hooks),
        max_steps=train_spec.max_steps,
        saving_listeners=listeners,
    )
    return evaluations.latest


class _Evaluations(v1.train.CheckpointSaverListener):
    def __init__(self, estimator: Estimator, spec: EvalSpec, max_steps: int | None) -> None:
        self._estimator = estimator
        self._spec = spec
        self._max_steps = max_steps or float("inf")
        self._starting_step: int | None = None
        self._evaluated_step: int | None = None
        self._not_before = -float("inf")
        self.latest: tuple[Any, Any] = None, None

    def after_save(self, session: Any, global_step_value: int) -> None:
        if self._starting_step is None:
            self._starting_step = global_step_value
        elif time.monotonic() >= self._not_before:
            self.end(session, global_step_value)

    def end(self, session: Any, global_step_value: int) -> None:
        if global_step_value == self._evaluated_step:
            return
        estimator, spec = self._estimator, self._spec
        self._evaluated_step = global_step_value
        self._not_before = time.monotonic() + spec.throttle_secs
        checkpoint = estimator.latest_checkpoint()
        scores = estimator.evaluate(
            input_fn=spec.input_fn,
            steps=spec.steps,
            hooks=spec.hooks,
            checkpoint_path=checkpoint,
            name=spec.name,
        )
        self.export(checkpoint, scores)

    def export(self, checkpoint: str | None, scores: dict[str, Any]) -> None:
        estimator = self._estimator
        exports = [
            exporter.export(
                estimator=estimator,
                export_path=os.path.join(estimator.model_dir, "export", exporter.name),
                checkpoint_path=checkpoint,
                eval_result=scores,
                is_the_final_export=bool(scores["global_step"] >= self._max_steps),
            )
            for exporter in self._spec.exporters
        ]
        self.latest = scores, exports


def _check_input(input_fn: Any, limit_name: str, limit: int | None) -> None:
    if not callable(input_fn):
        raise TypeError(f"input_fn must be a function; received {input_fn!r}.")
    if limit is not None and limit <= 0:
        raise UsageError(f"{limit_name} must be positive, or None; received {limit}.")
