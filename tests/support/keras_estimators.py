"""Tiny estimators around any function of the features, for the tests of conversions."""

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer import Estimator, EstimatorSpec, ModeKeys, ServingInputReceiver

X = np.random.default_rng(1).normal(size=(6, 4)).astype("float32")


def receiver_fn():
    inputs = {"x": v1.placeholder(tf.float32, [None, 4])}
    return ServingInputReceiver(inputs, inputs)


def trained(folder, logits_fn, steps=2):
    """`logits_fn` takes the feature and whether it is training."""

    def model_fn(features, mode):
        logits = logits_fn(features["x"], mode == ModeKeys.TRAIN)
        if mode == ModeKeys.PREDICT:
            outputs = {"classes": tf.argmax(logits, 1), "probabilities": tf.nn.softmax(logits)}
            return EstimatorSpec(mode, outputs)
        loss = tf.reduce_mean((tf.cast(logits, tf.float32) - 1) ** 2)
        optimizer = v1.train.GradientDescentOptimizer(0.1)
        train_op = optimizer.minimize(loss, v1.train.get_global_step())
        return EstimatorSpec(mode, loss=loss, train_op=train_op)

    return Estimator(model_fn, str(folder)).train(lambda: _input_fn().repeat(), steps=steps)


def probabilities(estimator, checkpoint=None):
    rows = estimator.predict(_input_fn, checkpoint_path=checkpoint)
    return np.array([row["probabilities"] for row in rows], "float32")


def _input_fn():
    return tf.data.Dataset.from_tensors({"x": X})
