"""Decides when training saves, and tells the listeners."""

import os
import time
from collections.abc import Sequence
from typing import TypeAlias

import tensorflow as tf

from tpu_trainer.checkpoints import CheckpointDirectory
from tpu_trainer.common.log import logger
from tpu_trainer.engine import Session
from tpu_trainer.estimator.run_config import BaseRunConfig
from tpu_trainer.estimator.running.savers import GraphSaver

Listener: TypeAlias = tf.compat.v1.train.CheckpointSaverListener


class Checkpointer:
    """Saves when training starts, at the config's interval, and when it ends."""

    def __init__(
        self,
        model_dir: str,
        config: BaseRunConfig,
        session: Session,
        saver: GraphSaver,
        listeners: Sequence[Listener],
    ) -> None:
        self._model_dir = model_dir
        self._every_steps = config.save_checkpoints_steps
        self._every_secs = config.save_checkpoints_secs
        self._session = session
        self._saver = saver
        self._listeners = listeners
        policy = saver.saver.saver_def
        self._directory = CheckpointDirectory(
            model_dir, policy.max_to_keep, policy.keep_checkpoint_every_n_hours
        )
        self._last_step = 0
        self._last_time = time.monotonic()
        self.stop_requested = False

    @property
    def next_step(self) -> int | None:
        return self._last_step + self._every_steps if self._every_steps else None

    def start(self, step: int, *, restored: bool) -> None:
        self._save(step, write=not restored)
        self.stop_requested = False  # A listener cannot stop what has not begun.

    def after_round(self, step: int) -> None:
        is_time = self._every_secs and time.monotonic() - self._last_time >= self._every_secs
        is_step = self.next_step is not None and step >= self.next_step
        if (is_time or is_step) and step != self._last_step:
            self._save(step)

    def finish(self, step: int) -> None:
        if step != self._last_step:
            self._save(step)
        for listener in self._listeners:
            listener.end(self._session, step)

    def _save(self, step: int, write: bool = True) -> None:
        self._last_step, self._last_time = step, time.monotonic()
        for listener in self._listeners:
            listener.before_save(self._session, step)
        if write:
            if self._saver.is_standard:
                path = self._directory.save(self._saver.snapshot(), step)
            else:
                path = self._saver.saver.save(
                    self._session, os.path.join(self._model_dir, "model.ckpt"), step
                )
            logger.info("Saved %s", path)
        for listener in self._listeners:
            self.stop_requested |= bool(listener.after_save(self._session, step))
