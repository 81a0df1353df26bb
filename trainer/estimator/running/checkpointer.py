"""Decides when training saves, has it written in the background, and tells the listeners."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import TypeAlias

import tensorflow as tf

from tpu_trainer.checkpoints import CheckpointDirectory, Lease, resume_state
from tpu_trainer.common.background import Background
from tpu_trainer.common.log import logger
from tpu_trainer.common.stopwatch import CHECKPOINTS
from tpu_trainer.estimator.run_config import BaseRunConfig
from tpu_trainer.estimator.running.runner import Runner

Listener: TypeAlias = tf.compat.v1.train.CheckpointSaverListener


def checked_listeners(listeners: Iterable[Listener] | None) -> tuple[Listener, ...]:
    listeners = tuple(listeners or ())
    if not all(isinstance(each, tf.compat.v1.train.CheckpointSaverListener) for each in listeners):
        raise TypeError(f"saving_listeners must be CheckpointSaverListeners; received {listeners}.")
    return listeners


class Checkpointer:
    """Saves when training starts, at the config's interval, and when it ends.

    `prepare` is called before each save. It returns the input's position, or raises to prevent the
    save.
    """

    def __init__(
        self,
        config: BaseRunConfig,
        runner: Runner,
        lease: Lease,
        listeners: Sequence[Listener],
        prepare: Callable[[int], resume_state.Position | None],
    ) -> None:
        assert config.model_dir is not None
        self._model_dir = config.model_dir
        self._every_steps = config.save_checkpoints_steps
        self._every_secs = config.save_checkpoints_secs
        self._runner = runner
        self._lease = lease
        self._listeners = listeners
        self._prepare = prepare
        policy = runner.saver.saver.saver_def
        self._directory = CheckpointDirectory(
            self._model_dir, policy.max_to_keep, policy.keep_checkpoint_every_n_hours
        )
        self._writer = Background("checkpoint writer")
        # Exporting the MetaGraph is slow, so it overlaps the first steps.
        if runner.saver.is_standard:
            self._meta_graph = self._writer.submit(runner.saver.meta_graph)
        self._writing: Future[None] | None = None
        self._last_saved: str | None = None
        self._last_step = 0
        self._last_time = time.monotonic()
        self.stop_requested = False

    @property
    def next_step(self) -> int | None:
        return self._last_step + self._every_steps if self._every_steps else None

    def needs_attention(self) -> bool:
        """Whether it is time to save, or a write has failed."""
        has_failed = (
            self._writing is not None and self._writing.done() and self._writing.exception()
        )
        return bool(has_failed or self._is_time())

    def start(self, step: int, *, restored: bool) -> None:
        self._save(step, write=not restored)
        self.stop_requested = False  # A listener cannot stop what has not begun.

    def after_round(self, step: int) -> None:
        if self._writing is not None and self._writing.done():
            self.wait()
        if self._is_time() or (self.next_step is not None and step >= self.next_step):
            self.save_if_new(step)

    def save_if_new(self, step: int) -> None:
        if step != self._last_step:
            self._save(step)

    def finish(self, step: int) -> None:
        self.save_if_new(step)
        self.wait()
        if self._last_saved:
            self._runner.saver.note_saved(self._last_saved)
        for listener in self._listeners:
            listener.end(self._runner.session, step)

    def wait(self) -> None:
        """Returns once the last checkpoint is on disk, or raises what kept it from there."""
        writing, self._writing = self._writing, None
        if writing is not None:
            with self._runner.watch.timing(CHECKPOINTS):
                self._runner.watchdog.wait(
                    writing, lambda: f"a checkpoint to be written to {self._model_dir}"
                )

    def close(self) -> None:
        try:
            self.wait()
            self._writing = self._writer.submit(self._directory.wait)
            self.wait()
        finally:
            if self._runner.saver.is_standard:  # The program may go on to change the graph.
                self._meta_graph.exception()
            self._writer.close()

    def _is_time(self) -> bool:
        return bool(self._every_secs and time.monotonic() - self._last_time >= self._every_secs)

    def _save(self, step: int, write: bool = True) -> None:
        session = self._runner.session
        self.wait()
        for listener in self._listeners:
            listener.before_save(session, step)
        if write:
            with self._runner.watch.timing(CHECKPOINTS):
                self._write(step, self._prepare(step))
        self._last_step, self._last_time = step, time.monotonic()
        if self._listeners or self._runner.hooks.may_read_checkpoints:
            self.wait()
        for listener in self._listeners:
            self.stop_requested |= bool(listener.after_save(session, step))

    def _write(self, step: int, position: resume_state.Position | None) -> None:
        saver = self._runner.saver
        if not saver.is_standard:
            self._lease.confirm()
            resume_state.write(self._model_dir, step, position)
            prefix = os.path.join(self._model_dir, "model.ckpt")
            logger.info("Saved %s", saver.saver.save(self._runner.session, prefix, step))
            return
        # Variables are copy-on-write, so later steps do not change the snapshot.
        snapshot = saver.snapshot()

        def write() -> None:
            self._lease.confirm()
            saved = self._directory.save(snapshot, self._meta_graph.result(), step, position)
            self._last_saved = saved
            logger.info("Saved %s", saved)

        self._writing = self._writer.submit(write)
