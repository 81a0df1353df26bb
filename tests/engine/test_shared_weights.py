"""Replicas on one device share what the step keeps equal, and nothing else."""

import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.compiler.tf2xla.python import xla

from support import toy
from tpu_trainer import TPUEstimatorSpec, UsageError
from tpu_trainer.engine import memory

pytestmark = pytest.mark.runs_on("CPU")

REPLICAS, VARIABLES, STEPS = 3, 5, 3


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setattr("tpu_trainer.devices.placement._local_devices", lambda: ["/CPU:0"])


def separate_in(trained):
    (plan,) = toy.plans_of(trained)
    return plan.separate


def test_only_batch_statistics_are_kept_for_each_replica(tmp_path):
    def net(features, mode):
        mean = tf.get_variable("mean", initializer=tf.zeros([4]), trainable=False)
        with tf.control_dependencies([mean.assign_sub(0.1 * (mean - tf.reduce_mean(features, 0)))]):
            return toy.mlp(tf.nn.dropout(features, rate=0.5), mode)

    trained = toy.estimator(tmp_path, toy.classifier(net), shards=8).train(toy.forever, steps=2)
    assert separate_in(trained) == {"mean"}


def summed(values):
    return np.full(REPLICAS, values.sum())


def in_a_loop(function):
    return lambda x: tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, function(y)), (0, x))[1]


def own_number():
    return tf.cast(xla.replica_id(), tf.float32)


# What may be done to one variable's value on its way into another: in TensorFlow, and in NumPy.
TERMS = [
    (lambda x, batch: x, lambda x, batch: x),
    (lambda x, batch: x, lambda x, batch: x),
    (lambda x, batch: x + batch, lambda x, batch: x + batch),
    (lambda x, batch: x + own_number(), lambda x, batch: x + np.arange(REPLICAS)),
    (lambda x, batch: tf.tpu.cross_replica_sum(x * batch), lambda x, batch: summed(x * batch)),
    (lambda x, batch: tf.tpu.cross_replica_sum(x, [[0], [1], [2]]), lambda x, batch: x),
    (lambda x, batch: in_a_loop(tf.tpu.cross_replica_sum)(x), lambda x, batch: summed(summed(x))),
    (  # It is the same everywhere as it enters the loop, and not as it leaves.
        lambda x, batch: in_a_loop(lambda y: tf.tpu.cross_replica_sum(y) + batch)(x),
        lambda x, batch: summed(summed(x) + batch) + batch,
    ),
]


def add_always(variable, term, batch):
    return variable.assign_add(term, read_value=False)


def add_if_positive(variable, term, batch):
    return tf.cond(batch > 0, lambda: tf.group(variable.assign_add(term)), tf.no_op)


def add_in_a_function(variable, term, batch):
    return tf.function(lambda: variable.assign_add(term), autograph=False)()


@pytest.mark.parametrize("seed", range(12))
def test_random_updates_give_each_replica_what_numpy_does(tmp_path, seed):
    rng, seen = random.Random(seed), []
    writers = [add_always, add_always, add_in_a_function, add_if_positive]
    updates = [
        (rng.randrange(VARIABLES), rng.randrange(VARIABLES), rng.choice(TERMS), rng.choice(writers))
        for _ in range(4)
    ]
    batches = np.random.RandomState(seed).randn(STEPS, REPLICAS).astype("float32")

    def model_fn(features, mode, params):
        variables = [tf.get_variable(f"v{n}", initializer=float(n)) for n in range(VARIABLES)]
        last, batch = tf.no_op(), features[0]
        for target, source, (term, _), write in updates:
            with tf.control_dependencies([last]):
                value = tf.sin(term(variables[source].read_value(), batch))
                last = write(variables[target], value, batch)
        with tf.control_dependencies([last]):
            values = tf.stack([each.read_value() for each in variables])[None]
            train_op = tf.train.get_global_step().assign_add(1)
        host_call = toy.recorder(seen), [values]
        loss = tf.tpu.cross_replica_sum(batch)
        with tf.control_dependencies([loss]):
            return TPUEstimatorSpec(mode, None, loss, tf.group(train_op), host_call=host_call)

    estimator = toy.estimator(tmp_path, model_fn, shards=REPLICAS, batch=REPLICAS)
    estimator.train(lambda params: tf.data.Dataset.from_tensor_slices(batches), steps=STEPS)

    expected = np.tile(np.arange(VARIABLES, dtype=float)[:, None], REPLICAS)
    for batch, (actual,) in zip(batches, seen, strict=True):
        for target, source, (_, term), write in updates:
            is_written = batch > 0 if write is add_if_positive else 1
            expected[target] += np.sin(term(expected[source], batch)) * is_written
        np.testing.assert_allclose(actual.T, expected, atol=1e-3)
    assert separate_in(estimator) <= {f"v{target}" for target, *_ in updates}


def wide(features, mode):
    """It has 4 MB of weights, and for 64 rows its hidden layer takes 43 MB."""
    hidden = tf.tanh(features @ tf.get_variable("hidden", [4, 166_000]))
    return hidden @ tf.get_variable("out", [166_000, 2])


def test_variables_that_cannot_fit_are_refused_before_they_are_made(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "limit_bytes", lambda: 6e6)  # Momentum doubles them.
    with pytest.raises(UsageError, match=r"must fit in this machine's.*Use a smaller model"):
        toy.estimator(tmp_path, toy.classifier(wide), shards=2).train(toy.forever, steps=1)
    assert not list(tmp_path.glob("model.ckpt*"))


@pytest.mark.parametrize(("shards", "is_warned"), [(1, True), (8, False)])
def test_a_step_that_will_not_fit_is_warned_of(tmp_path, monkeypatch, logged, shards, is_warned):
    monkeypatch.setattr(memory, "limit_bytes", lambda: 60e6)
    estimator = toy.estimator(tmp_path, toy.classifier(wide), shards=shards, batch=64)
    estimator.train(toy.forever, steps=1)
    assert any("run out of memory" in each for each in logged) == is_warned


@pytest.mark.runs_on("CPU")
def test_gated_gradients_stay_in_one_stage(tmp_path, monkeypatch):
    def net(features, mode):
        x = tf.reshape(features, [-1, 2, 2, 1])
        for name in "abc":
            x = tf.nn.conv2d(x, toy.weight(name, [2, 2, 1, 1]), 1, "SAME")
            x = tf.nn.relu(tf.nn.bias_add(x, toy.weight(f"{name}_bias", [1])))
        return toy.mlp(tf.reshape(x, [-1, 4]), mode)

    monkeypatch.setattr("tpu_trainer.devices.placement._local_devices", lambda: ["/CPU:0"])
    trained = toy.estimator(tmp_path, toy.classifier(net), shards=2).train(toy.forever, steps=3)
    assert len(toy.plans_of(trained)[0].model.stages) == 2  # The gradients, and then the update.
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(net), 3))
