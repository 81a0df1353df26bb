"""A recipe: a Keras 3 text classifier, for a train.csv and a test.csv of `text,label`."""

import os

import keras
import tensorflow as tf

from tpu_trainer import (
    CrossShardOptimizer,
    ModeKeys,
    ServingInputReceiver,
    TPUEstimatorSpec,
    log_scalar,
)

params = {"learning_rate": 0.01, "classes": 4, "width": 32, "buckets": 4096, "length": 48}


def tokens_of(texts, params):
    """Hashes each word to a number. 0 pads, since a replica needs a fixed shape."""
    words = tf.strings.split(tf.strings.regex_replace(tf.strings.lower(texts), r"\W+", " "))
    numbers = 1 + tf.strings.to_hash_bucket_fast(words, params["buckets"] - 1)
    return tf.cast(numbers.to_tensor(shape=[None, params["length"]]), tf.int32)


def rows_of(name, params):
    path = os.path.join(params["data_dir"], name)
    return tf.data.experimental.CsvDataset(path, [tf.string, tf.int32], header=True)


def batches_of(rows, params):
    batches = rows.batch(params["batch_size"])
    return batches.map(lambda texts, labels: ({"tokens": tokens_of(texts, params)}, labels))


def train_input_fn(params):
    return batches_of(rows_of("train.csv", params).shuffle(2000).repeat(), params)


def eval_input_fn(params):
    return batches_of(rows_of("test.csv", params), params)  # The last batch may be short.


def predict_input_fn(params, paths):
    """`paths` are text files, with an example on each line."""
    lines = tf.data.TextLineDataset(paths).batch(params["batch_size"])
    return lines.map(lambda texts: {"tokens": tokens_of(texts, params)})


def serving_input_receiver_fn(params):
    texts = tf.compat.v1.placeholder(tf.string, [None], name="text")
    return ServingInputReceiver({"tokens": tokens_of(texts, params)}, {"text": texts})


def network(params):
    return keras.Sequential(
        [
            keras.layers.Embedding(params["buckets"], params["width"]),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dropout(0.2),
            keras.layers.Dense(params["classes"], name="head"),
        ]
    )


def metrics(labels, classes):
    return {"accuracy": tf.compat.v1.metrics.accuracy(labels, classes)}


def model_fn(features, labels, mode, params):
    logits = network(params)(features["tokens"], training=mode == ModeKeys.TRAIN)
    classes = tf.argmax(logits, 1, tf.int32)
    if mode == ModeKeys.PREDICT:
        return TPUEstimatorSpec(mode, {"label": classes, "probability": tf.nn.softmax(logits)})

    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    if mode == ModeKeys.EVAL:
        return TPUEstimatorSpec(mode, loss=loss, eval_metrics=(metrics, [labels, classes]))

    log_scalar("accuracy", tf.equal(classes, labels))
    optimizer = CrossShardOptimizer(keras.optimizers.Adam(params["learning_rate"]))
    train_op = optimizer.minimize(loss, tf.compat.v1.train.get_global_step())
    return TPUEstimatorSpec(mode, loss=loss, train_op=train_op)
