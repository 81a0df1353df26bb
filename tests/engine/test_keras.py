"""Keras keeps state in ops that `train_op` does not reach, and numbers its names per process."""

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
import tf_keras

from support import toy
from tpu_trainer import CrossShardOptimizer, TPUEstimatorSpec


def network():
    def dense(units, **options):
        initializer = keras.initializers.GlorotUniform(seed=units)
        return keras.layers.Dense(units, kernel_initializer=initializer, **options)

    limited = keras.constraints.MaxNorm(0.7)
    return keras.Sequential([dense(6, activation="tanh", kernel_constraint=limited), dense(2)])


def cross_entropy(labels, logits):
    return tf.reduce_mean(
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    )


def adam():
    return keras.optimizers.AdamW(keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5))


@pytest.fixture(scope="module")
def eager_weights():
    model, optimizer = network(), adam()
    for features, labels in toy.forever({"batch_size": 16}).take(6):
        with tf.GradientTape() as tape:
            loss = cross_entropy(labels, model(features))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return model.get_weights()


@pytest.mark.parametrize(("shards", "wrap"), [(None, False), (1, True), (8, True)])
def test_a_keras_optimizer_matches_eager_keras_across_calls(tmp_path, eager_weights, shards, wrap):
    def model_fn(features, labels, mode, params):
        model, optimizer = network(), CrossShardOptimizer(adam()) if wrap else adam()
        with tf.GradientTape() as tape:
            loss = cross_entropy(labels, model(features))
        weights = model.trainable_weights
        train_op = optimizer.apply_gradients(
            zip(tape.gradient(loss, weights), weights, strict=True)
        )
        return TPUEstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = toy.estimator(tmp_path, model_fn, shards=shards)
    saved = toy.saved(estimator.train(toy.forever, steps=4).train(toy.forever, max_steps=6))
    assert saved["global_step"] == 6
    names = [
        f"sequential/{layer}/{role}"
        for layer in ("dense", "dense_1")
        for role in ("kernel", "bias")
    ]
    for name, expected in zip(names, eager_weights, strict=True):
        np.testing.assert_allclose(saved[name], expected, atol=1e-5, err_msg=name)


def normalized_by(make_layer):
    return toy.classifier(lambda x, mode: toy.mlp(make_layer()(x, training=mode == "train"), mode))


def test_keras_3_statistics_are_updated_once_a_step(tmp_path):
    model_fn = normalized_by(lambda: keras.layers.BatchNormalization(momentum=0.5))
    estimator = toy.estimator(tmp_path, model_fn).train(toy.forever, steps=2)
    expected = toy.X[:16].mean(0) / 4 + toy.X[16:32].mean(0) / 2
    actual = estimator.get_variable_value("batch_normalization/moving_mean")
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert estimator.evaluate(toy.once)["global_step"] == 2


def test_tf_keras_statistics_stay_forgotten_with_a_warning(tmp_path, logged):
    model_fn = normalized_by(lambda: tf_keras.layers.BatchNormalization(name="norm"))
    estimator = toy.estimator(tmp_path, model_fn).train(toy.forever, steps=2)
    assert not estimator.get_variable_value("norm/moving_mean").any()
    assert any("never updates norm/moving_mean, norm/moving_variance" in line for line in logged)


def test_set_weights_runs_once_and_not_at_every_step(tmp_path):
    def net(features, mode):
        layer = keras.layers.Dense(2, use_bias=False)
        layer.build([None, 4])
        layer.set_weights([np.full([4, 2], 5.0)])
        return layer(features)

    def reference(features, mode):
        return features @ tf.get_variable("dense/kernel", initializer=tf.fill([4, 2], 5.0))

    trained = toy.estimator(tmp_path, toy.classifier(net)).train(toy.forever, steps=4)
    expected = toy.train_in_a_session(toy.classifier(reference), steps=8)
    toy.assert_same_weights(trained.train(toy.forever, steps=4), expected)


@pytest.mark.parametrize("shards", [None, 2])
def test_keras_metrics_start_afresh_in_each_evaluation(tmp_path, shards):
    def total(labels):
        metric = keras.metrics.Sum()
        metric.update_state(labels)
        return {"total": metric}

    model_fn = toy.classifier(extra=lambda labels, **_: {"eval_metrics": (total, [labels])})
    estimator = toy.estimator(tmp_path, model_fn, shards=shards)
    assert [estimator.evaluate(toy.once)["total"] for _ in range(2)] == [toy.Y.sum()] * 2


def test_synchronized_batch_norm_on_replicas_is_batch_norm_on_the_whole_batch(tmp_path):
    def net(features, mode):
        hidden = features @ toy.weight("first", [4, 4])
        return toy.mlp(
            keras.layers.BatchNormalization(synchronized=True)(hidden, training=True), mode
        )

    one, four = (
        toy.estimator(tmp_path / str(n), toy.classifier(net), shards=n).train(toy.forever, steps=4)
        for n in (1, 4)
    )
    toy.assert_same_weights(four, one, 1e-4)


def test_equality_is_of_elements_in_a_keras_layer_and_of_objects_outside(tmp_path):
    class Padding(keras.layers.Layer):
        def call(self, ids):
            return tf.cast(ids == 0, tf.int32) + 2 * tf.cast(ids != 1, tf.int32)

    def model_fn(features, mode, params):
        assert (features == 0) is False
        return TPUEstimatorSpec(mode, Padding()(features))

    rows = toy.estimator(tmp_path, model_fn).predict(
        lambda params: tf.data.Dataset.range(3).batch(3)
    )
    assert list(rows) == [3, 0, 2]
