"""Inputs that call Python ahead of the steps, and a run whose input stops for good."""

import signal
import threading

import tensorflow.compat.v1 as tf

from support import restarts
from tpu_trainer.engine import iterator_cleanup

Dataset = tf.data.Dataset


def generator(give):
    return Dataset.from_generator(lambda: map(give, range(100)), tf.int64, [])


def py_func(give, **options):
    return Dataset.range(100).map(lambda n: tf.py_func(give, [n], tf.int64), **options)


SOURCES = {
    "generator": lambda give: generator(give).prefetch(1),
    "no prefetch of its own": generator,
    "py_func": lambda give: py_func(give).prefetch(1),
    "parallel map": lambda give: py_func(give, num_parallel_calls=2),
    "far ahead": lambda give: py_func(give).prefetch(8).batch(1).map(tf.squeeze).prefetch(1),
}


def train_until_quiet(folder, source, ending):
    """The input has five elements to give, and then never returns."""
    is_quiet = threading.Event()

    def give(number):
        if number == restarts.SAVED_AT:
            is_quiet.set()
            threading.Event().wait()
        return number

    def before_save(session, step):
        assert step == 0 or is_quiet.wait(60)
        if step and ending == "signal":
            signal.raise_signal(signal.SIGTERM)

    iterator_cleanup.MOST_PYTHON_SECS = 0.5
    listener = tf.train.CheckpointSaverListener()
    listener.before_save = before_save
    restarts.estimator(folder, stall_timeout_secs=8 if ending == "stall" else None).train(
        lambda: SOURCES[source](give),
        max_steps=restarts.SAVED_AT if ending == "finish" else 100,
        saving_listeners=[listener],
    )
