"""Evaluation, prediction and export."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from support import toy
from tpu_trainer import (
    CrossShardOptimizer,
    InputPipelineConfig,
    TensorServingInputReceiver,
    UnsupportedError,
    export,
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return toy.estimator(tmp_path_factory.mktemp("trained")).train(toy.forever, steps=20)


@pytest.fixture(scope="module")
def logits(trained):
    weights = toy.saved(trained)
    return np.tanh(toy.X @ weights["hidden"]) @ weights["out"]


@pytest.mark.parametrize(
    ("shards", "batch", "kind"),
    [(None, 16, True), (8, 16, True), (3, 12, InputPipelineConfig.PER_HOST_V2)],
)
def test_evaluation_scores_every_batch_once(trained, logits, shards, batch, kind):
    tpu = {"per_host_input_for_training": kind}
    results = toy.estimator(trained.model_dir, shards=shards, batch=batch, tpu=tpu).evaluate(
        toy.once
    )
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(toy.Y, logits)).numpy()
    accuracy = np.mean(logits.argmax(1) == toy.Y)
    assert results == pytest.approx({"accuracy": accuracy, "loss": loss, "global_step": 20}, 1e-5)


def test_evaluation_stops_after_its_steps(trained, logits):
    results = toy.estimator(trained.model_dir, shards=2, loop=2).evaluate(toy.forever, steps=3)
    assert results["accuracy"] == pytest.approx(np.mean(logits[:48].argmax(1) == toy.Y[:48]))


@pytest.mark.parametrize(("shards", "steps", "rows"), [(3, 2, 24), (3, 9, 60), (1, None, 60)])
def test_metrics_of_consecutive_batches_may_use_their_static_size(
    trained, caplog, shards, steps, rows
):
    def row_by_row(labels):
        return {"mean": tf.compat.v1.metrics.mean(tf.unstack(labels))}

    model_fn = toy.classifier(extra=lambda labels, **_: {"eval_metrics": (row_by_row, [labels])})
    tpu = {"per_host_input_for_training": InputPipelineConfig.PER_HOST_V2}
    estimator = toy.estimator(trained.model_dir, model_fn, shards=shards, batch=12, tpu=tpu)
    assert estimator.evaluate(toy.once, steps)["mean"] == pytest.approx(toy.Y[:rows].mean())
    assert ("ended after 5 of 9 steps" in caplog.text) == (steps == 9)


@pytest.mark.parametrize("shards", [None, 8])
def test_predictions_come_in_order_with_a_short_last_batch(trained, logits, shards):
    def input_fn(params):
        return tf.data.Dataset.from_tensor_slices(toy.X[:37]).batch(params["batch_size"])

    predictions = toy.estimator(trained.model_dir, shards=shards).predict(input_fn)
    np.testing.assert_allclose([each["logits"] for each in predictions], logits[:37], atol=1e-5)


def test_an_export_loads_and_agrees(trained, logits, tmp_path):
    def receiver_fn():
        x = tf.compat.v1.placeholder(tf.float32, [None, 4])
        return TensorServingInputReceiver(x, {"x": x})

    path = toy.estimator(trained.model_dir, shards=4).export_saved_model(tmp_path, receiver_fn)
    loaded = tf.saved_model.load(path.decode())
    served = loaded.signatures["serving_default"](x=tf.constant(toy.X))
    np.testing.assert_allclose(served["logits"], logits, atol=1e-5)


def test_an_export_for_training_refuses_updates_that_a_session_would_skip(tmp_path):
    def optimize(loss):
        return CrossShardOptimizer(keras.optimizers.SGD(0.1)).minimize(loss)

    estimator = toy.estimator(tmp_path, toy.classifier(optimize=optimize))
    examples = export.build_raw_supervised_input_receiver_fn(tf.constant(toy.X), tf.constant(toy.Y))
    estimator.train(toy.forever, steps=1)
    with pytest.raises(UnsupportedError, match="may not update Keras 3's variables"):
        estimator.export_saved_model(tmp_path / "exports", examples, experimental_mode="train")
    assert not (tmp_path / "exports").exists()
