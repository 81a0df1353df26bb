"""A call does not wait for its iterators to go, unless the user could tell that they had not."""

import threading
import weakref

import pytest
import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer.engine.state import State


def through_python(x, y):
    return tf.ensure_shape(tf.numpy_function(lambda x: x, [x], x.dtype), x.shape), y


@pytest.mark.parametrize(
    ("change", "waits"),
    [
        (lambda rows, _: rows, False),
        (lambda rows, _: rows.cache().prefetch(tf.data.AUTOTUNE), False),
        (lambda rows, file: rows.cache(file), True),
        (lambda rows, file: rows.cache(tf.strings.join([file, "-0"])), True),
        (lambda rows, _: rows.map(through_python), True),
    ],
    ids=["plain", "memory cache", "file cache", "computed file name", "Python"],
)
def test_which_thread_destroys_the_iterator(tmp_path, monkeypatch, change, waits):
    threads, make = [], State._make_iterator

    def watched(state, op):
        handle = make(state, op)
        weakref.finalize(handle, lambda: threads.append(threading.current_thread()))
        return handle

    def input_fn(params):
        return change(toy.once(params), str(tmp_path / "cache"))

    monkeypatch.setattr(State, "_make_iterator", watched)
    # The second call would trip over the lock of a half-written cache.
    toy.estimator(tmp_path / "model").train(input_fn, steps=1).train(input_fn, steps=1)
    for each in threading.enumerate():
        if each.name == "release input":
            each.join()
    assert [each.name for each in threads] == ["release input" + " now" * waits] * 2
