"""A program as it was written for TensorFlow 1.15: it learns to tell two spirals apart.

Nothing in it knows of tpu-trainer. See ../README.md for how to run it.
"""

import numpy as np
import tensorflow as tf

flags = tf.flags
flags.DEFINE_string("model_dir", None, "Where checkpoints go.")
flags.DEFINE_integer("train_steps", 2000, "Where training ends.")
flags.DEFINE_integer("batch_size", 64, "Over all shards.")
FLAGS = flags.FLAGS


def spirals(count, seed):
    random = np.random.RandomState(seed)
    labels = random.randint(0, 2, count)
    radius = random.uniform(0.1, 1, count)
    angle = 3 * np.pi * radius + np.pi * labels + random.normal(0, 0.2, count)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1)
    return points.astype(np.float32), labels.astype(np.int32)


def train_input_fn(params):
    rows = tf.data.Dataset.from_tensor_slices(spirals(4096, seed=0))
    return rows.shuffle(4096).repeat().batch(params["batch_size"], drop_remainder=True)


def eval_input_fn(params):
    rows = tf.data.Dataset.from_tensor_slices(spirals(1024, seed=1))
    return rows.batch(params["batch_size"], drop_remainder=True)


def metric_fn(labels, logits):
    return {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, 1))}


def model_fn(features, labels, mode, params):
    hidden = features
    for _ in range(2):
        hidden = tf.layers.dense(hidden, 64, tf.nn.relu)
    logits = tf.layers.dense(hidden, 2)
    loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
    if mode == tf.estimator.ModeKeys.EVAL:
        return tf.contrib.tpu.TPUEstimatorSpec(
            mode, loss=loss, eval_metrics=(metric_fn, [labels, logits])
        )
    optimizer = tf.contrib.tpu.CrossShardOptimizer(tf.train.AdamOptimizer(0.01))
    train_op = optimizer.minimize(loss, tf.train.get_global_step())
    return tf.contrib.tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)


def main(_):
    tf.logging.set_verbosity(tf.logging.INFO)
    config = tf.contrib.tpu.RunConfig(
        model_dir=FLAGS.model_dir,
        save_checkpoints_steps=500,
        tf_random_seed=0,
        tpu_config=tf.contrib.tpu.TPUConfig(iterations_per_loop=100),
    )
    estimator = tf.contrib.tpu.TPUEstimator(
        model_fn,
        config=config,
        train_batch_size=FLAGS.batch_size,
        eval_batch_size=FLAGS.batch_size,
    )
    estimator.train(train_input_fn, max_steps=FLAGS.train_steps)
    scores = estimator.evaluate(eval_input_fn, steps=1024 // FLAGS.batch_size)
    print("step {global_step}: accuracy {accuracy:.3f}".format(**scores))


if __name__ == "__main__":
    tf.app.run()
