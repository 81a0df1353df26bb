"""Captures a trace of some training steps, for TensorBoard's profile page."""

import tensorflow as tf

from tpu_trainer.bootstrap import options
from tpu_trainer.common import tf_internals
from tpu_trainer.common.log import logger


class Profiler:
    def __init__(self, model_dir: str, is_wanted: bool) -> None:
        text = options.current().profile_steps
        self._steps = options.parse_step_range(text) if text and is_wanted else range(0)
        self._model_dir = model_dir
        self._is_on = False

    def before_round(self, step: int) -> int | None:
        """Starts or stops if it is time to. Returns the step at which the round must end."""
        if step not in self._steps:
            self.close()
            return self._steps.start if step < self._steps.start else None
        if not self._is_on:
            with tf_internals.eager():
                tf.profiler.experimental.start(self._model_dir)
            self._is_on = True
        return self._steps.stop

    def close(self) -> None:
        if self._is_on:
            self._is_on = False
            with tf_internals.eager():
                tf.profiler.experimental.stop()
            logger.info("Saved a profile. See it with: tensorboard --logdir %s", self._model_dir)
