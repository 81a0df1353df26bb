import keras
import numpy as np
import pytest
import tensorflow as tf

from support.keras_estimators import X, probabilities, receiver_fn, trained
from tpu_trainer.common.errors import TrainerError, UnsupportedError, UsageError
from tpu_trainer.estimator.export import build_parsing_serving_input_receiver_fn
from tpu_trainer.formats import comparison, convert_to_tflite

pytestmark = pytest.mark.filterwarnings("ignore:.*tf.lite.Interpreter")


def dense(x, training):
    return keras.layers.Dense(4)(x)


def exported(folder, logits_fn, receiver_fn=receiver_fn):
    estimator = trained(folder / "run", logits_fn)
    return estimator, estimator.export_saved_model(folder / "run" / "export", receiver_fn)


def test_the_file_predicts_as_the_estimator_does(tmp_path):
    estimator, export = exported(tmp_path, dense)
    written = convert_to_tflite(export, tmp_path / "a.tflite")
    found = tf.lite.Interpreter(written.path).get_signature_runner("serving_default")(x=X)
    np.testing.assert_allclose(found["probabilities"], probabilities(estimator), atol=1e-6)
    with pytest.raises(UsageError, match=r"already has a\.tflite"):
        convert_to_tflite(export, tmp_path / "a.tflite")
    with pytest.raises(UsageError, match=r"one of \['serving_default'\]; received 'other'"):
        convert_to_tflite(export, tmp_path / "b.tflite", "other")


def in_bfloat16(x, training):
    return tf.cast(keras.layers.Dense(4, "tanh", dtype="mixed_bfloat16")(x), tf.float32)


PARSING = build_parsing_serving_input_receiver_fn({"x": tf.io.FixedLenFeature([4], tf.float32)})


@pytest.mark.parametrize(
    ("logits_fn", "receiver_fn", "error", "message"),
    [
        (dense, PARSING, UnsupportedError, "needs ParseExampleV2. Give it numeric tensors"),
        (in_bfloat16, receiver_fn, UnsupportedError, "--precision=float32"),
        (lambda x, _: dense(tf.nn.dropout(x, 0.5) * 2, _), receiver_fn, TrainerError, "differs by"),
    ],
)
def test_what_tflite_cannot_reproduce_is_refused(tmp_path, logits_fn, receiver_fn, error, message):
    _, export = exported(tmp_path, logits_fn, receiver_fn)
    with pytest.raises(error, match=message):
        convert_to_tflite(export, tmp_path / "a.tflite")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_class_may_differ_only_where_rounding_decides_it():
    scores = np.array([[0.5, 0.500001], [0.1, 0.9]])
    expected = {"scores": scores, "classes": np.array([1, 1])}
    rounded = {"scores": np.array([[0.500001, 0.5], [0.1, 0.9]]), "classes": np.array([0, 1])}
    assert comparison.check_outputs(rounded, expected, "It") == pytest.approx(1e-6)
    for change, message in [
        ({"classes": np.array([0, 0])}, "'classes' has other values"),
        ({"scores": scores * np.nan}, "differs by nan"),
        ({"scores": scores[:1]}, "has shape"),
    ]:
        with pytest.raises(TrainerError, match=message):
            comparison.check_outputs(rounded | change, expected, "It")


def test_outputs_that_are_all_nan_prove_nothing():
    outputs = {"scores": np.full((2, 2), np.nan)}
    with pytest.raises(TrainerError, match="all NaN or Inf"):
        comparison.check_outputs(outputs, outputs, "It")
