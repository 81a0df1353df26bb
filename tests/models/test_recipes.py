"""Recipes with our own input: exact evaluation, and training that a pause does not change."""

import numpy as np
import pytest
import tensorflow as tf

from support import toy
from tpu_trainer import RunConfig, TPUConfig, TPUEstimator
from tpu_trainer.input import batches
from tpu_trainer.input.tables import InMemory
from tpu_trainer.models.catalog import RECIPES

_random = np.random.default_rng(0)
SPLIT = InMemory(
    _random.integers(0, 256, (23, 10, 10, 3), "uint8"), _random.integers(0, 3, 23, "int32")
)


def estimator(folder, name="cifar-cnn", shards=1, batch=8, **params):
    params = {"config": name, "classes": 3, "learning_rate": 1e-3, "train_steps": 7, **params}
    return TPUEstimator(
        RECIPES[name].load().model_fn,
        config=RunConfig(TPUConfig(3, shards), model_dir=folder, tf_random_seed=0),
        params=params,
        train_batch_size=batch,
        eval_batch_size=batch,
        predict_batch_size=batch,
    )


def training_input():
    return batches.training_input_fn(SPLIT, RECIPES["cifar-cnn"].load().augmentation({}), seed=0)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return estimator(tmp_path_factory.mktemp("trained")).train(training_input(), max_steps=7)


def test_input_dropout_and_augmentation_continue_across_calls(trained, tmp_path):
    estimator(tmp_path).train(training_input(), max_steps=2)
    toy.assert_same_weights(estimator(tmp_path).train(training_input(), max_steps=7), trained, 0)


def test_each_example_counts_once_for_any_batch_and_shards(trained):
    predictions = trained.predict(
        lambda params: tf.data.Dataset.from_tensor_slices({"image": SPLIT.values}).batch(8)
    )
    chances = np.array([each["probabilities"] for each in predictions])
    expected = {
        "examples": 23,
        "accuracy": np.mean(chances.argmax(1) == SPLIT.labels),
        "loss": -np.log(chances[np.arange(23), SPLIT.labels]).mean(),
        "global_step": 7,
    }
    for shards, batch in [(1, 7), (8, 16), (2, 100)]:
        scorer = estimator(trained.model_dir, shards=shards, batch=batch)
        assert scorer.evaluate(batches.evaluation_input_fn(SPLIT)) == pytest.approx(expected, 1e-5)


def test_bfloat16_computes_in_it_and_keeps_float32_weights(tmp_path):
    run = estimator(tmp_path, "small-cnn", precision="bfloat16").train(training_input(), steps=1)
    assert "DT_BFLOAT16" in (tmp_path / "graph.pbtxt").read_text()
    assert run.get_variable_value("small_cnn/dense/kernel").dtype == np.float32
