"""`model_to_estimator` against Keras's own `fit`, `evaluate` and `predict`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tpu_trainer import BaseRunConfig, UsageError, export
from tpu_trainer.canned import model_to_estimator

ROWS = np.random.RandomState(0).randn(8, 2).astype("float32")
TARGETS = ROWS[:, :1] * 2 + 1
WEIGHTS = np.linspace(0.5, 2, 8, dtype="float32")


def batches(features, labels, size=4):
    return lambda: tf.data.Dataset.from_tensor_slices((features, labels)).batch(size)


def predicted(estimator, features, key):
    return np.array([each[key] for each in estimator.predict(batches(features, TARGETS))])


def test_keras_3_trains_as_its_fit_does(tmp_path):
    a, b = keras.Input([2], name="a"), keras.Input([2], name="b")
    hidden = keras.layers.Dense(3, "tanh", kernel_regularizer="l2")(a + b)
    hidden = keras.layers.Lambda(lambda values: values * 2)(hidden)
    hidden = keras.layers.BatchNormalization(momentum=0.5)(hidden)
    model = keras.Model([a, b], keras.layers.Dense(1, name="out")(hidden))
    model.compile(keras.optimizers.AdamW(0.1), "mse", metrics=["mae"], weighted_metrics=["mse"])
    model.optimizer.learning_rate = 0.05
    inputs = [ROWS, ROWS[::-1] * 2]
    model(inputs, training=True)  # Moves the statistics, which must come along too.
    estimator = model_to_estimator(model, model_dir=tmp_path)

    features = {"features": dict(zip("ab", inputs, strict=True)), "sample_weights": WEIGHTS}
    for _ in range(2):
        estimator.train(batches(features, TARGETS))
    model.fit(inputs, TARGETS, 4, epochs=2, verbose=0, shuffle=False, sample_weight=WEIGHTS)

    expected = model.evaluate(inputs, TARGETS, 4, 0, WEIGHTS, return_dict=True)
    scores = estimator.evaluate(batches(features, TARGETS))
    assert scores == pytest.approx(expected | {"global_step": 4}, rel=1e-4)


def excluding(**which):
    optimizer = keras.optimizers.AdamW(0.1, weight_decay=2.0)
    optimizer.exclude_from_weight_decay(**which)
    return optimizer


def own_loss(targets, outputs):
    return keras.ops.abs(targets - outputs)


@pytest.mark.parametrize(
    "optimizer_for",
    [
        lambda _: keras.optimizers.SGD(0.1, gradient_accumulation_steps=2),
        lambda _: keras.optimizers.SGD(0.1, use_ema=True, ema_overwrite_frequency=2),
        lambda _: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)),
        lambda _: excluding(var_names=["bias"]),
        lambda model: excluding(var_list=model.weights[:1]),
    ],
)
def test_keras_3_keeps_what_its_config_lacks(tmp_path, optimizer_for):
    nonzero = keras.layers.Lambda(lambda x: tf.where(tf.round(x) != 0, x, 0.0), output_shape=(2,))
    dense = keras.layers.Dense(1, bias_initializer="ones", name="y")
    model = keras.Sequential([keras.Input([2]), nonzero, dense])
    model.compile(optimizer_for(model), own_loss)
    estimator = model_to_estimator(model, model_dir=tmp_path)
    for _ in range(2):
        estimator.train(lambda: tf.data.Dataset.from_tensor_slices((ROWS, TARGETS)).batch(4, True))
    model.fit(ROWS, TARGETS, 4, epochs=2, verbose=0, shuffle=False)
    np.testing.assert_allclose(predicted(estimator, ROWS, "y"), model(ROWS), atol=1e-5)


def test_a_keras_3_model_that_cannot_be_copied_names_what_is_missing(tmp_path):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=[own_loss])
    with pytest.raises(UsageError, match=r"function 'own_loss'.*custom_objects"):
        model_to_estimator(model, model_dir=tmp_path).train(batches(ROWS, TARGETS))


def test_keras_3_is_exported_before_any_training(tmp_path):
    layers = [
        keras.Input([2], name="rows"),
        keras.layers.Dropout(0.5),
        keras.layers.Dense(1, name="y"),
    ]
    model = keras.Sequential(layers)
    model.compile("sgd", "mse")
    receiver_fn = export.build_raw_serving_input_receiver_fn({"rows": tf.zeros([1, 2])})
    path = model_to_estimator(model, model_dir=tmp_path).export_saved_model(tmp_path, receiver_fn)
    loaded = tf.saved_model.load(path)
    served = loaded.signatures["serving_default"](rows=tf.constant(ROWS))
    np.testing.assert_allclose(served["y"], model(ROWS), rtol=1e-5)


def test_a_predictor_starts_from_the_keras_models_weights(tmp_path):
    model = keras.Sequential([keras.Input([2], name="rows"), keras.layers.Dense(1, name="y")])
    model.compile("sgd", "mse")
    estimator = model_to_estimator(model, model_dir=tmp_path)
    predictor = estimator.predictor(
        export.build_raw_serving_input_receiver_fn({"rows": tf.zeros([1, 2])})
    )
    assert (predictor.reload(), predictor.checkpoint_path) == (False, None)
    np.testing.assert_allclose(predictor(ROWS)["y"], model(ROWS), rtol=1e-5)

    estimator.train(batches(ROWS, TARGETS), steps=1)
    assert predictor.reload()
    trained = next(estimator.predict(batches(ROWS, TARGETS)))
    np.testing.assert_allclose(predictor(ROWS)["y"][0], trained["y"], rtol=1e-5)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_subclass_starts_from_its_weights_and_keeps_its_frozen_layers(library, tmp_path):
    class Model(library.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.first, self.second = library.layers.Dense(2), library.layers.Dense(1)

        def call(self, rows):
            return self.second(self.first(rows))

    model = Model()
    model.first.trainable = False
    model.compile(library.optimizers.SGD(0.1), "mse")
    model(ROWS)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    config = BaseRunConfig(tmp_path, train_distribute=strategy)
    estimator = model_to_estimator(model, config=config)
    model.train_on_batch(ROWS, TARGETS)
    expected = model(ROWS).numpy()
    estimator.train(batches(ROWS, TARGETS))  # One step, with half the rows on each replica.
    np.testing.assert_allclose(predicted(estimator, ROWS, "output_1"), expected, atol=1e-5)


def test_tf_keras_keeps_its_statistics_and_loads_the_estimators_checkpoint(tmp_path):
    def build():
        norm = tf_keras.layers.BatchNormalization(momentum=0.5, input_shape=[2])
        return tf_keras.Sequential([norm, tf_keras.layers.Dense(1, name="y")])

    model = build()
    model.compile(tf_keras.optimizers.legacy.SGD(0.1), "mse")
    model(ROWS * 3, training=True)
    estimator = model_to_estimator(model, model_dir=tmp_path).train(batches(ROWS, TARGETS, 8))
    model.train_on_batch(ROWS, TARGETS)  # The estimator has left it usable, and unchanged.
    trained = build()
    trained.load_weights(estimator.latest_checkpoint()).expect_partial()
    np.testing.assert_allclose(trained(ROWS), model(ROWS), atol=1e-5)


def test_an_unbuilt_tf_keras_model_weighs_its_examples(tmp_path):
    model = tf_keras.Sequential([tf_keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mse", weighted_metrics=["mae"])
    estimator = model_to_estimator(model, model_dir=tmp_path, metric_names_map={"mae": "error"})
    scores = estimator.evaluate(batches({"features": ROWS, "sample_weights": WEIGHTS}, TARGETS))
    errors = ROWS.sum(axis=1) - TARGETS[:, 0]
    assert scores["loss"] == pytest.approx(np.mean(errors**2 * WEIGHTS), rel=1e-5)
    assert scores["error"] == pytest.approx(np.average(abs(errors), weights=WEIGHTS), rel=1e-5)


def test_what_would_be_lost_in_a_copy_is_refused(tmp_path):
    class OwnStep(keras.Sequential):
        def train_step(self, data):
            return {}

    lookup = tf_keras.layers.StringLookup(output_mode="multi_hot")
    lookup.adapt(["red", "blue"])
    pretrained = tf_keras.layers.Dense(1)
    pretrained(ROWS)
    decaying = tf_keras.optimizers.Adam(weight_decay=0.1)
    for model, optimizer, message in (
        (OwnStep([keras.layers.Dense(1)]), "sgd", "OwnStep.train_step"),
        (tf_keras.Sequential([pretrained]), "sgd", "must be built"),
        (tf_keras.Sequential([lookup]), "sgd", "must be given its vocabulary"),
        (tf_keras.Sequential([tf_keras.layers.Dense(1)]), decaying, "Adam with weight_decay"),
    ):
        model.compile(optimizer, "mse")
        with pytest.raises(UsageError, match=message):
            model_to_estimator(model, model_dir=tmp_path)


def test_features_that_do_not_fit_the_model_are_named(tmp_path):
    model = tf_keras.Sequential([tf_keras.layers.Dense(1, input_shape=[2], name="y")])
    model.compile("sgd", "mse")
    estimator = model_to_estimator(model, model_dir=tmp_path)
    with pytest.raises(UsageError, match=r"\['y_input'\]; received \['x'\]"):
        estimator.evaluate(batches({"x": ROWS}, TARGETS))
    with pytest.raises(UsageError, match=r"on this input it has \[\(1, 1\), \(1,\)\]"):
        estimator.evaluate(batches(TARGETS, TARGETS))
