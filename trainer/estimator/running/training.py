"""`train`."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer import checkpoints
from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import TrainerError, UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.engine import LoopResult, Trace, Workspace
from tpu_trainer.estimator.graph.building import ModelGraph
from tpu_trainer.estimator.graph.calling import Model
from tpu_trainer.estimator.graph.layout import Layout
from tpu_trainer.estimator.graph.training_step import complete_training_step
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.running.checkpointing import Checkpointer, Listener
from tpu_trainer.estimator.running.events import EventWriter
from tpu_trainer.estimator.running.hooks import Progress
from tpu_trainer.estimator.running.reporting import Reporter
from tpu_trainer.estimator.running.runner import Round, Runner
from tpu_trainer.estimator.specs import Hook

# Gradient accumulation holds the step still for a while, but never for this long.
_MOST_RUNS_AT_ONE_STEP = 10_000


class NanLossError(TrainerError, tf_internals.NanLossDuringTrainingError):
    def __str__(self) -> str:
        return str(self.args[0])


class Training:
    """One call of `train`. Making it traces the model; `run` trains it."""

    def __init__(
        self,
        model: Model,
        model_dir: str,
        input_fn: Callable[..., Any],
        layout: Layout,
        hooks: Sequence[Hook],
        listeners: Sequence[Listener],
    ) -> None:
        self._model_dir = model_dir
        self._config = config = model.config
        self._listeners = listeners
        self._checkpoint = checkpoints.latest_checkpoint(model_dir)
        self._checkpointer: Checkpointer | None = None
        trace = Trace(config.tf_random_seed)
        with trace.building():
            self._graph = graph = ModelGraph(trace, model, input_fn, layout, ModeKeys.TRAIN)
            self._advances_step = complete_training_step(graph)
            hooks = [*graph.spec.training_chief_hooks, *hooks, *graph.spec.training_hooks]
            self._saves = self._settle_who_saves(hooks)
            self._runner = Runner(graph, hooks, self._checkpoint)

    def run(
        self, workspace: Workspace, events: EventWriter, steps: int | None, max_steps: int | None
    ) -> None:
        runner, graph = self._runner, self._graph
        tf.io.gfile.makedirs(self._model_dir)
        with runner.running(workspace), graph.trace.graph.as_default():
            step = int(runner.session.run(graph.global_step))
            target = max_steps if steps is None else step + steps
            if self._saves:
                if self._config.checkpoint_save_graph_def:
                    events.write_graph(graph.trace.graph)
                self._checkpointer = Checkpointer(
                    self._model_dir, self._config, runner.session, runner.saver, self._listeners
                )
                self._checkpointer.start(step, restored=self._checkpoint is not None)
            self._train(
                step, target, Reporter(self._config, events, step, graph.layout.global_batch_size)
            )
            if self._checkpointer:
                self._checkpointer.finish(int(runner.session.run(graph.global_step)))

    def _settle_who_saves(self, hooks: Sequence[Hook]) -> bool:
        """Whether we save. A program's own `CheckpointSaverHook` takes over, listeners and all."""
        own = [hook for hook in hooks if isinstance(hook, v1.train.CheckpointSaverHook)]
        if own:
            tf_internals.add_listeners(own[0], self._listeners)
            return False
        saves = bool(self._config.save_checkpoints_steps or self._config.save_checkpoints_secs)
        if self._listeners and not saves:
            raise UsageError(
                "saving_listeners need checkpoints, which the config turns off. "
                "Set save_checkpoints_steps or save_checkpoints_secs."
            )
        for listener in self._listeners:
            listener.begin()
        return saves

    def _train(self, step: int, target: int | None, reporter: Reporter) -> None:
        runner, checkpointer = self._runner, self._checkpointer
        runs_at_this_step, loss = 0, None
        while not runner.should_stop and (target is None or step < target):
            done = self._run_round(step, target, reporter)
            runs_at_this_step = (
                runs_at_this_step + done.iterations if done.global_step == step else 0
            )
            step = done.global_step
            if done.reports:
                loss = float(done.reports[0])
                reporter.after_round(step, loss, done.fetched)
            if target is not None and runs_at_this_step > (
                _MOST_RUNS_AT_ONE_STEP if self._advances_step else 1
            ):
                raise UsageError(
                    f"train_op must advance the global step, which stays at {step}. Pass "
                    "global_step=tf.compat.v1.train.get_global_step() to the optimizer."
                )
            if checkpointer and checkpointer.stop_requested:
                break
        if runner.input_ended and (target is not None or loss is None):
            short_of = "before any training" if target is None else f"short of step {target}"
            logger.warning("The training input ended at step %d, %s.", step, short_of)
        logger.info("Loss for final step: %s.", loss)

    def _run_round(self, step: int, target: int | None, reporter: Reporter) -> Round:
        """Runs up to the next thing that is due."""
        graph = self._graph
        summary_op, most = graph.spec.scaffold.summary_op, sys.maxsize
        stops = [target, self._checkpointer.next_step if self._checkpointer else None]
        if graph.layout.use_tpu:  # Reports wait for the end of the loop.
            wants_summary = reporter.summary_is_due(step + self._runner.round_length())
        elif summary_op is None or reporter.next_summary_step is None:
            wants_summary = False
            stops += [reporter.next_log_step, reporter.next_summary_step]
        elif wants_summary := reporter.summary_is_due(step + 1):
            most = 1  # The summaries are computed with the step, so that step runs alone.
        else:
            stops += [reporter.next_log_step, reporter.next_summary_step - 1]
        return self._runner.run_round(
            [graph.spec.train_op, graph.spec.loss],
            most=most,
            until_step=min((stop for stop in stops if stop is not None), default=None),
            fetch=summary_op if wants_summary else None,
            after_call=self._after_call,
            # Hooks expect to find the step's checkpoint, and what its listeners did.
            before_hooks=self._checkpointer.after_round if self._checkpointer else None,
        )

    def _after_call(self, result: LoopResult, secs: float) -> None:
        assert result.reports is not None
        loss = float(result.reports[0])
        if math.isnan(loss):
            raise NanLossError(
                f"The loss is NaN at step {result.global_step}. Lower the learning rate, or look "
                "for NaN in the input. The last checkpoint is from before this step."
            )
        self._runner.hooks.report_progress(
            Progress(result.global_step, loss, result.iterations, secs, result.compiled)
        )
