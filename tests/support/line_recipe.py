"""A recipe that fits y = 3x + 1, and notes in its weights which rows it has seen."""

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer import (
    CrossShardOptimizer,
    EstimatorSpec,
    ServingInputReceiver,
    TPUEstimatorSpec,
    log_scalar,
)

params = {"learning_rate": 0.1, "eval_rows": 23, "plain_spec": False, "head": 1, "cached": False}
train_examples = 64


def rows(count):
    x = np.linspace(-1, 2, count, dtype="float32")
    return {"x": x, "row": np.arange(count, dtype="int32")}, 3 * x + 1 + np.sin(9 * x)


def train_input_fn(params):
    dataset = tf.data.Dataset.from_tensor_slices(rows(train_examples))
    dataset = dataset.cache() if params["cached"] else dataset
    return dataset.repeat().batch(params["batch_size"])


def eval_input_fn(params):
    return tf.data.Dataset.from_tensor_slices(rows(params["eval_rows"])).batch(params["batch_size"])


def predict_input_fn(params, paths=None):
    if paths is None:
        return eval_input_fn(params)
    lines = tf.data.TextLineDataset(paths).batch(params["batch_size"])
    return lines.map(lambda line: {"x": tf.cast(tf.strings.length(line), tf.float32), "text": line})


def serving_input_receiver_fn():
    x = v1.placeholder(tf.float32, [None])
    return ServingInputReceiver({"x": x}, {"x": x})


def metrics(labels, guesses, row):
    def total(values):
        kept = v1.Variable(0, trainable=False, collections=[v1.GraphKeys.LOCAL_VARIABLES])
        return kept.read_value(), kept.assign_add(tf.reduce_sum(values))

    return {
        "mae": v1.metrics.mean_absolute_error(labels, guesses),
        "rows": total(tf.ones_like(row)),
        "row_total": total(row),
        "closeness": v1.metrics.mean(-tf.abs(guesses - 2)),
    }


def model_fn(features, labels, mode, params):
    slope = v1.get_variable("slope", initializer=0.0)
    bias = v1.get_variable("bias", initializer=tf.zeros([params["head"]]))
    guesses = slope * features["x"] + tf.reduce_sum(bias)
    if mode == "infer":
        more = {"text": features["text"]} if "text" in features else {}
        return TPUEstimatorSpec(mode, {"y": guesses, "pair": tf.stack([guesses] * 2, 1), **more})
    loss = tf.reduce_mean(tf.square(guesses - labels))
    if mode == "eval":
        tensors = [labels, guesses, features["row"]]
        if params["plain_spec"]:
            return EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics(*tensors))
        return TPUEstimatorSpec(mode, loss=loss, eval_metrics=(metrics, tensors))
    log_scalar("row", features["row"])
    step = v1.train.get_global_step()
    rate = v1.train.inverse_time_decay(params["learning_rate"], step, 1, 0.01)
    optimizer = CrossShardOptimizer(v1.train.MomentumOptimizer(rate, 0.5))
    return TPUEstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss, step))
