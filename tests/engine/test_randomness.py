import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from support import toy

DRAWS = {
    "uniform": lambda: tf.random.uniform([1, 8], seed=3),
    "normal in a cond": lambda: tf.cond(
        tf.train.get_global_step() >= 0,
        lambda: tf.random.normal([1, 8], seed=3),
        lambda: tf.zeros([1, 8]),
    ),
    "shuffle": lambda: tf.random.shuffle(tf.range(20.0), seed=3)[None],
    "categorical": lambda: tf.random.categorical(tf.zeros([1, 99]), 8, seed=3),
    "keras dropout": lambda: keras.layers.Dropout(0.5)(tf.ones([1, 64]), training=True),
}


def drawn(folder, names, shards, calls):
    """For each name, an array of [step, replica, ...]."""
    seen = []
    extra = lambda **_: {"host_call": (toy.recorder(seen), [DRAWS[name]() for name in names])}  # noqa: E731
    estimator = toy.estimator(
        folder, toy.classifier(extra=extra), shards=shards, config={"tf_random_seed": 7}
    )
    for steps in calls:
        estimator.train(toy.forever, steps=steps)
    return {
        name: np.array(values) for name, values in zip(names, zip(*seen, strict=True), strict=True)
    }


def test_replicas_and_steps_draw_their_own_numbers_and_a_resumed_run_repeats_them(tmp_path):
    whole = drawn(tmp_path / "whole", DRAWS, shards=8, calls=[4])
    resumed = drawn(tmp_path / "resumed", DRAWS, shards=8, calls=[1, 3])
    for name, values in whole.items():
        assert len(np.unique(values.reshape(32, -1), axis=0)) == 32, name
        np.testing.assert_array_equal(resumed[name], values, name)


@pytest.mark.parametrize("shards", [None, 1])
def test_one_replica_gets_a_sessions_stream_afresh_on_each_call(tmp_path, shards):
    names = ["uniform", "normal in a cond", "shuffle"]
    actual = drawn(tmp_path, names, shards, calls=[3, 3])
    with tf.Graph().as_default(), tf.Session() as session:
        tf.set_random_seed(7)
        session.run(tf.train.create_global_step().initializer)
        for name in names:
            tensor = DRAWS[name]()
            np.testing.assert_array_equal(
                actual[name], [session.run(tensor) for _ in range(3)] * 2, name
            )


def test_keras_dropout_resumes_exactly_on_one_replica(tmp_path):
    whole, resumed = (
        drawn(tmp_path / str(calls[0]), ["keras dropout"], None, calls)["keras dropout"]
        for calls in ([4], [1, 3])
    )
    assert len(np.unique(whole, axis=0)) == 4
    np.testing.assert_array_equal(resumed, whole)
