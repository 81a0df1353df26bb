"""Calls `SessionRunHook`s as a `MonitoredSession` would."""

import dataclasses
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.engine import Session
from tpu_trainer.estimator.specs import Hook


@dataclasses.dataclass(frozen=True)
class Progress:
    """What `ProgressHook.after_steps` is told about the steps since its last call.

    Args:
        global_step: The global step after them.
        loss: The loss of the last one.
        steps: How many steps there were.
        secs: How long they took.
        compiled: Whether `secs` includes compiling the step, and so says little about its speed.
        scalars: The means of `log_scalar`'s values over these steps. A recipe also has its
            `learning_rate`.
        target_step: The step at which this call of `train` is to end, if it has a limit.
        batch_size: The global batch size, if the estimator knows it.
    """

    global_step: int
    loss: float
    steps: int
    secs: float
    compiled: bool
    scalars: Mapping[str, float] = dataclasses.field(default_factory=dict)
    target_step: int | None = None
    batch_size: int | None = None


class ProgressHook(Hook):
    """A training hook that is told of progress at least every few seconds.

    Unlike a hook with `before_run` or `after_run`, it does not shorten the training loop. Subclass
    it, and override either method.

    Example:
        class PrintSpeed(ProgressHook):
            def after_steps(self, progress):
                print(progress.global_step, progress.steps / progress.secs)

        estimator.train(input_fn, hooks=[PrintSpeed()])
    """

    def after_steps(self, progress: Progress) -> None:
        """Called after each call of the compiled loop.

        Args:
            progress: A `Progress` for the steps that it ran.
        """

    def after_training(self, secs: Mapping[str, float]) -> None:
        """Called once, when `train` ends without an error.

        Args:
            secs: The seconds spent on `compute`, `input`, `compiling`, `checkpoints` and `other`.
        """


@dataclasses.dataclass
class Request:
    """The fetches, feeds and options that the hooks asked for in `before_run`."""

    context: v1.train.SessionRunContext
    fetches: dict[int, Any] = dataclasses.field(default_factory=dict)  # By hook number.
    feeds: dict[Any, Any] = dataclasses.field(default_factory=dict)
    options: v1.RunOptions = dataclasses.field(default_factory=v1.RunOptions)


class Hooks:
    """The hooks of one call. Use it with the traced graph as the default."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self._hooks = list(hooks)
        self.progress = [hook for hook in hooks if isinstance(hook, ProgressHook)]
        # Only hooks with `before_run` or `after_run` need the loop to stop for them.
        self._watchers = [hook for hook in hooks if _watches_runs(hook)]

    @property
    def may_read_checkpoints(self) -> bool:
        """A program's own hook may expect a step's checkpoint to be there when it is called."""
        if any(getattr(hook, "reads_checkpoints", False) for hook in self._watchers):
            return True
        modules = (type(hook).__module__ for hook in self._watchers)
        return not all(module.startswith(("tensorflow.", "tpu_trainer.")) for module in modules)

    def begin(self) -> None:
        for hook in self._hooks:
            hook.begin()

    def after_create_session(self, session: Session, coordinator: tf.train.Coordinator) -> None:
        for hook in self._hooks:
            hook.after_create_session(session, coordinator)

    def before_run(self, session: Session, original_fetches: Any) -> Request:
        context = v1.train.SessionRunContext(v1.train.SessionRunArgs(original_fetches), session)
        request = Request(context)
        for number, hook in enumerate(self._watchers):
            asked = hook.before_run(context)
            if asked is None:
                continue
            if asked.fetches is not None:
                request.fetches[number] = asked.fetches
            fed_twice = request.feeds.keys() & (asked.feed_dict or {}).keys()
            if fed_twice:
                raise UsageError(f"Only one hook may feed a tensor; two feed {list(fed_twice)}.")
            request.feeds.update(asked.feed_dict or {})
            if asked.options:
                request.options.MergeFrom(asked.options)
        return request

    def steps_until_due(self, request: Request) -> tuple[int, float]:
        """The steps and seconds until a hook must next be called.

        That is known only for TensorFlow's own `LoggingTensorHook`. Any other hook is due at every
        step.
        """
        if request.fetches or not all(map(_only_logs, self._watchers)):
            return 1, math.inf
        waits = [(sys.maxsize, math.inf), *map(tf_internals.steps_until_due, self._watchers)]
        return min(runs for runs, _ in waits), min(secs for _, secs in waits)

    def count_unseen(self, runs: int) -> None:
        """Tells the logging hooks of steps for which they were not called."""
        for hook in self._watchers if runs else ():
            tf_internals.count_runs(hook, runs)

    def after_run(self, request: Request, results: dict[int, Any]) -> None:
        for number, hook in enumerate(self._watchers):
            values = v1.train.SessionRunValues(
                results.get(number), request.options, v1.RunMetadata()
            )
            hook.after_run(request.context, values)

    def end(self, session: Session) -> None:
        for hook in self._hooks:
            hook.end(session)


def _only_logs(hook: Hook) -> bool:
    is_altered = not vars(hook).keys().isdisjoint(("before_run", "after_run"))
    return type(hook) is v1.train.LoggingTensorHook and not is_altered


def _watches_runs(hook: Hook) -> bool:
    return any(
        getattr(getattr(hook, name), "__func__", None) is not getattr(Hook, name)
        for name in ("before_run", "after_run")
    )
