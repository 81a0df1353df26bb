"""A small network that fits y = f(x)."""

import keras
import tensorflow as tf

from tpu_trainer import CrossShardOptimizer, EstimatorSpec, ModeKeys


def model_fn(features, labels, mode, params):
    hidden = keras.layers.Dense(params["width"], activation="tanh")(features["x"])
    predictions = keras.layers.Dense(1)(hidden)
    if mode == ModeKeys.PREDICT:
        return EstimatorSpec(mode, predictions={"y": predictions})

    loss = tf.reduce_mean(tf.square(predictions - labels))
    if mode == ModeKeys.EVAL:
        return EstimatorSpec(mode, loss=loss)

    optimizer = CrossShardOptimizer(keras.optimizers.Adam(params["learning_rate"]))
    train_op = optimizer.minimize(loss, tf.compat.v1.train.get_global_step())
    return EstimatorSpec(mode, loss=loss, train_op=train_op)
