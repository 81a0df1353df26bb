import numpy as np
import pytest
import tensorflow as tf

from support import toy
from tpu_trainer import RunConfig, TPUConfig, TPUEstimator
from tpu_trainer.models.revnet import recipe
from tpu_trainer.models.revnet.network import ARCHITECTURES, Architecture, RevNet

IMAGES = np.random.RandomState(0).randn(6, 8, 8, 3).astype("float32")
LABELS = np.arange(6, dtype="int32") % 3


@pytest.mark.parametrize(
    ("name", "millions"), [("revnet-38", 0.46), ("revnet-110", 1.73), ("revnet-164", 1.66)]
)
def test_sizes_and_layers(name, millions):
    model = RevNet(ARCHITECTURES[name], classes=10)
    model.build((None, 32, 32, 3))
    count = sum(np.prod(weight.shape) for weight in model.trainable_weights)
    assert count / 1e6 == pytest.approx(millions, abs=0.01)
    kernel_sizes = [kernel.shape[0] for kernel in model.stages[1][1].f.weights if kernel.ndim == 4]
    assert kernel_sizes == ([1, 3, 1] if name == "revnet-164" else [3, 3])
    leading = [type(unit.f.steps[0]).__name__ for unit in model.stages[0][:2]]
    assert leading == ["Conv2D", "FusedBatchNorm"]


def gradients_and_statistics(model):
    with tf.GradientTape() as tape:
        logits = model(IMAGES, training=True)
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(LABELS, logits)
    return [*tape.gradient(loss, model.trainable_weights), *model.non_trainable_weights]


@pytest.mark.parametrize(
    "architecture", [Architecture((32, 40, 48), 3), Architecture((40, 48, 56), 2, True)]
)
def test_reversible_gradients_and_statistics_match_ordinary_ones(architecture):
    reversible, ordinary = (RevNet(architecture, 3, reversible=each) for each in (True, False))
    for model in (reversible, ordinary):
        model.build(IMAGES.shape)
    for index, weight in enumerate(ordinary.weights):
        noise = np.random.RandomState(index).normal(0, 0.2, weight.shape)
        weight.assign(noise + (weight.name in ("gamma", "moving_variance")))
    reversible.set_weights(ordinary.get_weights())
    pairs = zip(*map(gradients_and_statistics, (reversible, ordinary)), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max() + 1e-6)


def test_the_recipe_trains_as_the_ordinary_network_does(tmp_path, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "tiny", Architecture((32, 32, 32), 1))
    params = {"config": "tiny", "classes": 3, "learning_rate": 0.01, "train_steps": 2}

    def train(folder, **more):
        config = RunConfig(TPUConfig(num_shards=2), model_dir=folder, tf_random_seed=0)
        estimator = TPUEstimator(
            recipe.model_fn, config=config, params=params | more, train_batch_size=6
        )
        batch = {"image": IMAGES}, LABELS
        return toy.saved(
            estimator.train(lambda params: tf.data.Dataset.from_tensors(batch).repeat(2))
        )

    reversible = train(tmp_path / "reversible")
    toy.assert_same_weights(
        reversible, train(tmp_path / "ordinary", reversible=False), tolerance=1e-4
    )
    means = [value for name, value in reversible.items() if name.endswith("moving_mean")]
    assert len(means) == 12
    assert all(mean.any() for mean in means)


def test_the_rate_is_cut_at_half_and_three_quarters():
    rates = [
        recipe.learning_rate(tf.constant(s), 0.1, 80_000) for s in (39_999, 40_000, 59_999, 60_000)
    ]
    np.testing.assert_allclose(rates, [0.1, 0.01, 0.01, 0.001], rtol=1e-6)


def test_weight_decay_touches_only_kernels():
    model = RevNet(Architecture((32, 32, 32), 1), 3)
    model.build(IMAGES.shape)
    with tf.GradientTape() as tape:
        penalty = recipe.weight_penalty(model)
    for weight, gradient in zip(model.weights, tape.gradient(penalty, model.weights), strict=True):
        if weight.ndim > 1:
            np.testing.assert_allclose(gradient, 2e-4 * weight.numpy(), rtol=1e-5)
        else:
            assert gradient is None
