"""What the canned estimators do and the original did not. `legacy/differential/` has the rest."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tpu_trainer import UsageError, canned

ROWS = np.float32([[1], [2]])
COLUMNS = [tf.feature_column.numeric_column("x")]


def input_fn():
    return tf.data.Dataset.from_tensors(({"x": ROWS}, ROWS * 3))


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf_keras.optimizers.legacy.SGD(0.1, momentum=0.5),
        lambda: lambda: tf_keras.optimizers.SGD(0.1, momentum=0.5),
    ],
    ids=["legacy instance", "newer function"],
)
def test_a_keras_optimizer_serves_every_call_of_train(make, tmp_path):
    estimator = canned.LinearRegressor(COLUMNS, tmp_path, optimizer=make())
    estimator.train(input_fn).train(input_fn)
    # The gradient is -15 at the start. It is -4.8 after a step to the weight 1.5 and the bias 0.9.
    weight = 1.5 + (0.5 * 1.5 + 0.48)
    assert estimator.get_variable_value("linear/linear_model/x/weights") == pytest.approx(weight)
    assert estimator.get_variable_value("global_step") == 2


def test_an_optimizers_function_may_decay_its_rate_by_the_global_step(tmp_path):
    def make():
        train = tf.compat.v1.train
        return tf_keras.optimizers.SGD(
            train.exponential_decay(0.1, train.get_global_step(), 1, 0.5)
        )

    estimator = canned.LinearRegressor(COLUMNS, tmp_path, optimizer=make)
    estimator.train(lambda: input_fn().repeat(2))
    weight = estimator.get_variable_value("linear/linear_model/x/weights")
    assert weight == pytest.approx(0.1 * 15 + 0.05 * 4.8)


def test_a_label_outside_the_vocabulary_stops_training(tmp_path):
    estimator = canned.BaselineClassifier(tmp_path, label_vocabulary=["no", "yes"])
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in label_vocabulary"):
        estimator.train(lambda: tf.data.Dataset.from_tensors(({"x": ROWS}, ["yes", "maybe"])))


def test_dropout_acts_in_training_alone():
    ones = {"x": tf.ones([64, 1]).numpy()}
    logit_fn = canned.logit_fns.dnn_logit_fn_builder(1, [8], COLUMNS, tf.tanh, 0.5, None, False)
    for mode, is_varied in (("train", True), ("eval", False), ("infer", False)):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            logits = canned.call_logit_fn(logit_fn, ones, mode, {}, None)
            session.run(tf.compat.v1.global_variables_initializer())
            assert (np.ptp(session.run(logits)) > 1e-4) == is_varied


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: canned.DNNClassifier([2], COLUMNS, n_classes=1), "received 1"),
        (lambda: canned.LinearRegressor(COLUMNS * 2), r"received \['x', 'x'\]"),
        (lambda: canned.LinearRegressor(["x"]), "made by tf.feature_column"),
        (lambda: canned.DNNLinearCombinedRegressor(), "both are empty"),
        (lambda: canned.MultiHead([canned.RegressionHead()]), r"received \[None\]"),
        (lambda: canned.classifier_parse_example_spec(COLUMNS, "x"), "'x' is used twice"),
    ],
)
def test_bad_arguments_are_refused_at_once(make, message):
    with pytest.raises(UsageError, match=message):
        make()
