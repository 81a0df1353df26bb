import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v1 as v1
from keras import layers

from support.keras_estimators import X, probabilities, receiver_fn, trained
from tpu_trainer.common.errors import TrainerError, UnsupportedError, UsageError
from tpu_trainer.formats import export_keras_model
from tpu_trainer.models.revnet.network import Architecture, RevNet


def network(name="network"):
    inner = keras.Sequential([layers.Dense(4), layers.BatchNormalization(momentum=0.5)])
    inputs = keras.Input([4])
    return keras.Model(inputs, layers.Dense(4)(layers.Dropout(0.5)(inner(inputs))), name=name)


class Unregistered(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = layers.Dense(4, "relu"), layers.Dense(4)

    def call(self, x, scale=1.0):
        return self.second(self.first(x)) * scale


@keras.saving.register_keras_serializable("tests")
class Registered(Unregistered):
    pass


@keras.saving.register_keras_serializable("tests")
class Forgetful(Unregistered):
    """Its configuration leaves out what changes its outputs."""

    shift = 0.0

    def call(self, x):
        return super().call(x) + self.shift


def forgetful(x, training):
    model = Forgetful()
    model.shift = 0.5
    return model(x)


def loaded_probabilities(path, *args, **kwargs):
    logits = keras.saving.load_model(path)(*args, **kwargs)
    return tf.nn.softmax(tf.cast(logits, tf.float32)).numpy()


def test_the_file_predicts_as_the_estimator_does_at_any_checkpoint(tmp_path):
    def logits_fn(x, training):
        network("unused")(x)
        return network()(x, training=training)

    first = trained(tmp_path, logits_fn).latest_checkpoint()
    estimator = trained(tmp_path, logits_fn)
    assert np.abs(probabilities(estimator, first) - probabilities(estimator)).max() > 1e-3
    for name, checkpoint in {"first.keras": first, "latest.keras": None}.items():
        written = export_keras_model(estimator, receiver_fn, tmp_path / name, checkpoint)
        expected = probabilities(estimator, checkpoint)
        np.testing.assert_allclose(loaded_probabilities(written.path, X), expected, atol=1e-6)
    assert written.inputs == ["features['x']"]
    assert written.outputs == ["predictions['probabilities'] = softmax(outputs)"]
    assert written.custom_objects == []
    assert "__call__" not in vars(keras.Model)

    content = (tmp_path / "first.keras").read_bytes()
    with pytest.raises(UsageError, match=r"already has first\.keras"):
        export_keras_model(estimator, receiver_fn, tmp_path / "first.keras")
    assert (tmp_path / "first.keras").read_bytes() == content


def test_it_says_what_the_file_leaves_to_its_user(tmp_path, logged):
    estimator = trained(tmp_path, lambda x, training: Registered()(x / 2, scale=0.5) + 1)
    written = export_keras_model(estimator, receiver_fn, tmp_path / "a.keras")
    found = loaded_probabilities(written.path, X / 2, scale=0.5)
    np.testing.assert_allclose(found, probabilities(estimator), atol=1e-6)
    assert (written.inputs, written.outputs) == (None, [])
    assert "prepared in the same way" in logged[-3]
    assert "works on the model's outputs" in logged[-2]
    assert logged[-1].endswith("registers tests>Registered.")


def on_text(x, training, vocabulary=("false", "true")):
    words = layers.TextVectorization(vocabulary=vocabulary, output_sequence_length=1, name="words")
    if vocabulary is None:
        words.set_vocabulary(["false", "true"])
    stack = [keras.Input([], dtype="string"), words, layers.Embedding(4, 3), layers.Flatten()]
    return keras.Sequential(stack)(tf.strings.as_string(x[:, 0] > 0))


def test_a_sequential_model_with_a_vocabulary(tmp_path):
    estimator = trained(tmp_path, on_text)
    written = export_keras_model(estimator, receiver_fn, tmp_path / "a.keras")
    found = loaded_probabilities(written.path, tf.strings.as_string(X[:, 0] > 0))
    np.testing.assert_allclose(found, probabilities(estimator), atol=1e-6)
    assert len(np.unique(found, axis=0)) == 2


def test_mixed_precision(tmp_path):
    def logits_fn(x, training):
        keras.config.set_dtype_policy("mixed_bfloat16")
        return tf.cast(network()(x, training=training), tf.float32)

    estimator = trained(tmp_path, logits_fn)
    written = export_keras_model(estimator, receiver_fn, tmp_path / "a.keras")
    found = loaded_probabilities(written.path, X)
    np.testing.assert_allclose(found, probabilities(estimator), atol=2e-2)


def with_a_lambda(x, training):
    return keras.Sequential([layers.Dense(4), layers.Lambda(lambda y: y * 2)])(x)


@pytest.mark.parametrize(
    ("logits_fn", "message"),
    [
        (lambda x, _: x * v1.get_variable("w", [4]), "calls none"),
        (lambda x, _: network("a")(network("b")(x)), "come from 2: a, b"),
        (lambda x, _: layers.Dense(4, name="head")(network()(x)), "lacks head/bias, head/kernel"),
        (lambda x, _: Unregistered()(x), "Could not locate class 'Unregistered'.*register_keras"),
        (with_a_lambda, r"cannot \(.*Lambda.*\)\. Give"),
        (lambda x, _: on_text(x, _, vocabulary=None), "'words' gets its own later"),
    ],
)
def test_what_is_not_one_saveable_model_is_refused(tmp_path, logits_fn, message):
    estimator = trained(tmp_path / "run", logits_fn, steps=1)
    with pytest.raises(UnsupportedError, match=message) as raised:
        export_keras_model(estimator, receiver_fn, tmp_path / "a.keras")
    assert len(str(raised.value)) < 600
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_model_that_loads_as_another_is_not_written(tmp_path):
    estimator = trained(tmp_path / "run", forgetful, steps=1)
    with pytest.raises(TrainerError, match=r"differs by 0\.5"):
        export_keras_model(estimator, receiver_fn, tmp_path / "a.keras")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_revnet_restates_itself_in_kerass_own_layers():
    generator = np.random.default_rng(0)
    images = generator.integers(256, size=(2, 7, 7, 3), dtype="uint8")
    images[1] = 9  # It has no deviation to divide by.
    model = RevNet(Architecture((32, 40, 40), 1, bottleneck=True), 3, standardize=True)
    model(images)
    model.set_weights([w + generator.uniform(0, 0.05, w.shape) for w in model.get_weights()])
    copy = model.as_functional()
    np.testing.assert_allclose(copy(images), model(images), rtol=1e-4)
    assert "tpu_trainer" not in copy.to_json()


def twice(x, training):
    model = network()
    return model(x, training=training) - model(2 * x, training=training)


@pytest.mark.parametrize(
    "logits_fn", [lambda x, _: network()(tf.cast(tf.cast(x, tf.int32), tf.float32)), twice]
)
def test_inputs_that_are_more_than_the_features_are_not_named_as_those(tmp_path, logits_fn):
    estimator = trained(tmp_path / "run", logits_fn, steps=1)
    assert export_keras_model(estimator, receiver_fn, tmp_path / "m.keras").inputs is None


def test_one_layer_in_bfloat16_widens_the_tolerance(tmp_path):
    def logits_fn(x, training):
        return keras.Sequential([layers.Dense(16, dtype="mixed_bfloat16"), layers.Dense(4)])(x)

    written = export_keras_model(trained(tmp_path, logits_fn), receiver_fn, tmp_path / "m.keras")
    assert written.largest_difference < 0.05
