"""Detects a fork made after TensorFlow started its threads, which would make the child hang."""

import os

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError

_has_lost_its_threads = False


def check_tensorflow_can_run() -> None:
    if _has_lost_its_threads:
        raise UsageError(
            "A process must be forked before its parent runs any TensorFlow op; this one was "
            "forked after. Train, evaluate and predict only in the children, or start them with "
            'multiprocessing.get_context("spawn").'
        )


def _note_the_fork() -> None:
    global _has_lost_its_threads
    _has_lost_its_threads = tf_internals.has_started_its_threads()


os.register_at_fork(after_in_child=_note_the_fork)
