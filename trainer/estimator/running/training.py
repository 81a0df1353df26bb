"""The body of `Estimator.train`."""

import contextlib
import dataclasses
import functools
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer import checkpoints
from tpu_trainer.bootstrap import options
from tpu_trainer.checkpoints import finished_marker, resume_state
from tpu_trainer.common import batch_writer, signals, stopwatch, tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger, step_logger
from tpu_trainer.engine import LoopResult, Positions, Trace, Workspace
from tpu_trainer.estimator.graph.model_fn import Model
from tpu_trainer.estimator.graph.model_graph import ModelGraph
from tpu_trainer.estimator.graph.replication import Replication
from tpu_trainer.estimator.graph.scalars import TrainingScalars
from tpu_trainer.estimator.graph.training_step import complete_training_step
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.running import multi_worker, parameter_servers
from tpu_trainer.estimator.running.checkpointer import Checkpointer, Listener
from tpu_trainer.estimator.running.events import EventWriter
from tpu_trainer.estimator.running.hooks import Progress
from tpu_trainer.estimator.running.init_checkpoint import InitCheckpoint
from tpu_trainer.estimator.running.nan_check import NanCheck
from tpu_trainer.estimator.running.profiler import Profiler
from tpu_trainer.estimator.running.runner import Round, Runner
from tpu_trainer.estimator.running.step_log import StepLog
from tpu_trainer.estimator.running.summary_relay import SummaryRelay
from tpu_trainer.estimator.running.watchdog import StallError
from tpu_trainer.estimator.specs import Hook

# Gradient accumulation holds the step still for a while, but never for this long.
_MOST_RUNS_AT_ONE_STEP = 10_000
_INTERRUPTIONS = (signals.Stopped, multi_worker.WorkerStoppedError)
_HOOKS_THAT_WRITE = (v1.train.CheckpointSaverHook, v1.train.SummarySaverHook)


@dataclasses.dataclass(frozen=True)
class Stages:
    """Pauses one call of `train` at each multiple of `steps`, with that step's checkpoint written.

    The input stays open meanwhile, and the step compiled. `between` is called on every worker, and
    returns whether to stop.
    """

    steps: int
    between: Callable[[], bool]

    def end_after(self, step: int) -> int:
        return step - step % self.steps + self.steps


class Training:
    """One call of `train`, under its folder's lease. Making it traces the model.

    Of several workers, only the chief writes.
    """

    def __init__(
        self,
        model: Model,
        lease: checkpoints.Lease,
        checkpoint: str | None,
        input_fn: Callable[..., Any],
        replication: Replication,
        hooks: Sequence[Hook],
        listeners: Sequence[Listener],
        stages: Stages | None = None,
    ) -> None:
        self._stages = stages
        self._config = config = model.config
        assert config.model_dir is not None
        self._model_dir = config.model_dir
        self._lease = lease
        self._listeners = listeners
        self._checkpoint = checkpoint
        self._checkpointer: Checkpointer | None = None
        self._has_ended = False
        self._nan_error: Exception | None = None
        self._workers = replication.placement.workers
        self._profiler = Profiler(self._model_dir, is_wanted=self._workers.is_chief)
        trace, watch = Trace(config.tf_random_seed), stopwatch.Stopwatch()
        with watch.timing(stopwatch.COMPILING), trace.building():
            self._graph = graph = ModelGraph(trace, model, input_fn, replication, ModeKeys.TRAIN)
            parameter_servers.refuse_sync_replicas_optimizer()
            self._advances_step = complete_training_step(graph)
            self._scalars = TrainingScalars(graph)
            self._init_checkpoint = None
            if model.init_checkpoint and checkpoint is None:
                self._init_checkpoint = InitCheckpoint(graph, model.init_checkpoint)
            multi_worker.check_same_step(graph)
            parameter_servers.check_workers_can_do_without(graph)
            hooks = [*hooks, *graph.spec.training_hooks]
            if self._workers.is_chief:
                hooks = [*graph.spec.training_chief_hooks, *hooks]
                if make_hook := options.current().progress_hook:
                    hooks.append(make_hook())
            else:
                hooks = [hook for hook in hooks if not isinstance(hook, _HOOKS_THAT_WRITE)]
            self._saver_hooks = [h for h in hooks if isinstance(h, v1.train.CheckpointSaverHook)]
            self._saves = self._workers.is_chief and self._settle_who_saves()
            self._relay = SummaryRelay(graph)
            self._runner = Runner(graph, hooks, checkpoint, watch)

    def run(
        self, workspace: Workspace, events: EventWriter, steps: int | None, max_steps: int | None
    ) -> None:
        runner, graph = self._runner, self._graph
        lockstep = multi_worker.Lockstep(self._workers, runner)
        if self._workers.is_chief:
            finished_marker.note_started(self._model_dir)
        with (
            batch_writer.flushing(),
            self._relay.running(),
            runner.running(workspace, before_hooks=self._settle_first_weights),
            graph.trace.graph.as_default(),
        ):
            step = self._step()
            self._target = max_steps if steps is None else step + steps
            self._nan_check = NanCheck(runner.session)
            self._positions = Positions(runner.session, runner.loop)
            position = resume_state.read(self._model_dir, step) if self._checkpoint else None
            if position is not None:
                self._positions.restore(position.notes, position.tensors)
            with signals.deferring(), lockstep.until_saved(), self._checkpointing(step, events):
                new_reader = functools.partial(self._scalars.reader, runner.session)
                self._scalars_for_progress = new_reader()
                batch_size = graph.replication.global_batch_size
                step_log = StepLog(self._config, events, step, batch_size, new_reader)
                with contextlib.closing(self._profiler), lockstep.stepping():
                    loss = self._train(step, step_log, lockstep)
                step, self._has_ended = self._step(), True
                self._report_ending(step, loss)
                if self._checkpointer:
                    self._checkpointer.finish(step)
                else:
                    self._nan_check.check_weights(step)
        split = runner.watch.split()
        step_logger.info("%s", stopwatch.describe(split))
        for hook in runner.hooks.progress:
            hook.after_training(split)
        if not self._workers.is_chief:
            return
        if not self._keeps_its_position():
            resume_state.write(self._model_dir, step, None)
        resume_state.prune(self._model_dir)
        finished_marker.note_finished(
            self._model_dir, step, early=not self._has_reached_target(step)
        )

    def _settle_first_weights(self) -> None:
        if self._init_checkpoint:
            self._init_checkpoint.load(self._runner.session)
        if self._checkpoint is None:
            multi_worker.copy_chiefs_weights(self._graph, self._runner.session)

    def _settle_who_saves(self) -> bool:
        """Whether we save. A program's own `CheckpointSaverHook` takes over, listeners and all."""
        if self._saver_hooks:
            guard = v1.train.CheckpointSaverListener()
            guard.before_save = self._before_the_program_saves
            tf_internals.add_listeners(self._saver_hooks[0], [*self._listeners, guard])
            return False
        saves = bool(self._config.save_checkpoints_steps or self._config.save_checkpoints_secs)
        if self._listeners and not saves:
            raise UsageError(
                "saving_listeners need checkpoints, which the config turns off. "
                "Set save_checkpoints_steps or save_checkpoints_secs."
            )
        if not saves:
            logger.warning(
                "This training will be lost: the config saves no checkpoint, not even at the end. "
                "Set save_checkpoints_steps or save_checkpoints_secs."
            )
        for listener in self._listeners:
            listener.begin()
        return saves

    @contextlib.contextmanager
    def _checkpointing(self, step: int, events: EventWriter) -> Iterator[None]:
        """Saves at the start, and when training is interrupted between two steps."""
        with contextlib.ExitStack() as cleanup:
            if self._saves:
                if self._config.checkpoint_save_graph_def:
                    with self._runner.watch.timing(stopwatch.CHECKPOINTS):
                        events.write_graph(self._graph.trace.graph)
                self._checkpointer = Checkpointer(
                    self._config, self._runner, self._lease, self._listeners, self._prepare_to_save
                )
                cleanup.callback(self._checkpointer.close)
                self._checkpointer.start(step, restored=self._checkpoint is not None)
            try:
                yield
            except (*_INTERRUPTIONS, StallError, tf.errors.OpError) as error:
                if self._runner.loop.is_stuck_on_input() or (
                    isinstance(error, _INTERRUPTIONS) and self._runner.loop.is_idle
                ):
                    self._save_last_work()
                raise

    def _save_last_work(self) -> None:
        step = self._step()
        logger.warning("Stopping at step %d.", step)
        if self._checkpointer:
            self._checkpointer.save_if_new(step)
        batch_writer.hurry_all()
        for hook in self._saver_hooks:
            hook.end(self._runner.session)

    def _prepare_to_save(self, step: int) -> resume_state.Position | None:
        self._nan_check.check_weights(step)
        if (self._has_ended or self._has_reached_target(step)) and not self._keeps_its_position():
            return None
        is_usable = not self._runner.loop.is_stuck_on_input()
        return resume_state.Position(*self._positions.capture(input_is_usable=is_usable))

    def _keeps_its_position(self) -> bool:
        """Whether it does so even when it ends by itself."""
        return self._graph.replication.continues_input and not self._runner.input_ended

    def _before_the_program_saves(self, session: Any, step: int) -> None:
        # The hook may outlive this call, and first saves before training has begun.
        if hasattr(self, "_positions") and session is self._runner.session:
            if self._nan_error:
                raise self._nan_error
            self._lease.confirm()
            resume_state.write(self._model_dir, step, self._prepare_to_save(step))

    def _train(self, step: int, step_log: StepLog, lockstep: multi_worker.Lockstep) -> float | None:
        """Returns the last step's loss, if there was a step."""
        runner, checkpointer = self._runner, self._checkpointer
        runs_at_this_step, loss = 0, None
        most_runs = _MOST_RUNS_AT_ONE_STEP if self._advances_step else 1
        while not runner.should_stop and not self._has_reached_target(step):
            done = self._run_round(step, step_log, most_runs + 1)
            runs_at_this_step += done.iterations
            if done.global_step != step:
                runs_at_this_step = 0
            stage_has_ended = self._stages and done.global_step >= self._stages.end_after(step)
            step = done.global_step
            if done.reports:
                loss = float(done.reports[0])
                step_log.after_round(step, loss, done.fetched)
            # With no target, the end of the input may still stop it, as it always could.
            if runs_at_this_step > (_MOST_RUNS_AT_ONE_STEP if self._target is None else most_runs):
                raise UsageError(
                    f"train_op must advance the global step, which stays at {step}. Pass "
                    "global_step=tf.compat.v1.train.get_global_step() to the optimizer."
                )
            if checkpointer and checkpointer.stop_requested:
                break
            is_to_pause = stage_has_ended and not self._has_reached_target(step)
            if is_to_pause and not runner.should_stop and self._pause(step, step_log, lockstep):
                break
        return loss

    def _pause(self, step: int, step_log: StepLog, lockstep: multi_worker.Lockstep) -> bool:
        """Returns whether to stop."""
        assert self._stages is not None
        if self._checkpointer:
            self._checkpointer.save_if_new(step)
            self._checkpointer.wait()
        started = time.perf_counter()
        with self._runner.watch.paused():
            should_stop = lockstep.pause_for(self._stages.between)
        step_log.discount(time.perf_counter() - started)
        return should_stop

    def _report_ending(self, step: int, loss: float | None) -> None:
        if loss is not None:
            logger.info("Loss for final step: %s.", loss)
        if not self._runner.input_ended:
            return
        if loss is None and not any(self._runner.loop.batches_taken.values()):
            raise UsageError(
                "The training input must give at least one batch for each replica; it gave none. "
                "Check its files, and that drop_remainder does not drop the only batch."
            )
        if self._target is not None:
            logger.warning(
                "The training input ended at step %d, short of step %d.", step, self._target
            )

    def _run_round(self, step: int, step_log: StepLog, most: int) -> Round:
        """Runs steps until the next checkpoint, summary, log line or hook is due."""
        graph, checkpointer = self._graph, self._checkpointer
        summary_op = graph.spec.scaffold.summary_op
        most = sys.maxsize if self._advances_step and graph.replication.use_tpu else most
        stops = [self._target, checkpointer.next_step if checkpointer else None]
        stops.append(self._profiler.before_round(step))
        stops.append(self._stages.end_after(step) if self._stages else None)
        if length := graph.replication.loop_length:  # Reports wait for the end of the loop.
            wants_summary = step_log.summary_is_due(step + length.most_iterations)
        elif summary_op is None or step_log.next_summary_step is None:
            wants_summary = False
            stops += [step_log.next_log_step, step_log.next_summary_step]
        elif wants_summary := step_log.summary_is_due(step + 1):
            most = 1  # The summaries are computed with the step, so that step runs alone.
        else:
            stops += [step_log.next_log_step, step_log.next_summary_step - 1]
        next_stop = min((stop for stop in stops if stop is not None), default=None)
        done = self._runner.run_round(
            [graph.spec.train_op, graph.spec.loss],
            most=most,
            # A hook may have moved the step past what was due.
            until_step=None if next_stop is None else max(next_stop, step + 1),
            fetch=summary_op if wants_summary else None,
            after_call=self._after_call,
            before_hooks=self._save_if_due,
        )
        if self._nan_error:  # Only now, since a hook may be there to show what went wrong.
            raise self._nan_error
        return done

    def _save_if_due(self, step: int) -> None:
        """Hooks expect to find the step's checkpoint, and what its listeners did."""
        if self._checkpointer and not self._nan_error:
            self._checkpointer.after_round(step)

    def _after_call(self, result: LoopResult, secs: float) -> bool:
        """Returns whether the round should end now."""
        assert result.reports is not None
        loss = float(result.reports[0])
        if math.isnan(loss):
            self._nan_error = self._nan_check.loss_error(result.global_step)
            return True
        if hooks := self._runner.hooks.progress:
            progress = Progress(
                *(result.global_step, loss, result.iterations, secs, result.compiled),
                scalars=self._scalars_for_progress.read(),
                target_step=self._target,
                batch_size=self._graph.replication.global_batch_size,
            )
            for hook in hooks:
                hook.after_steps(progress)
        is_stuck = self._runner.loop.repeats > _MOST_RUNS_AT_ONE_STEP
        return is_stuck or bool(self._checkpointer and self._checkpointer.needs_attention())

    def _step(self) -> int:
        return int(self._runner.session.run(self._graph.global_step))

    def _has_reached_target(self, step: int) -> bool:
        return self._target is not None and step >= self._target
