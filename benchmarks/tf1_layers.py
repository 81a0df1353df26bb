"""Layers as TensorFlow 1 programs write them, from plain ops and `get_variable`."""

import tensorflow.compat.v1 as tf


def bias_add(x):
    return tf.nn.bias_add(
        x, tf.get_variable("bias", x.shape[-1:], initializer=tf.zeros_initializer())
    )


def dense(x, units):
    with tf.variable_scope(None, "dense"):
        return bias_add(tf.matmul(x, tf.get_variable("kernel", [x.shape[-1], units])))


def conv(x, filters, stride=1, padding="SAME", size=3, biased=True):
    with tf.variable_scope(None, "conv"):
        kernel = tf.get_variable("kernel", [size, size, x.shape[-1], filters])
        y = tf.nn.conv2d(x, kernel, stride, padding)
        return bias_add(y) if biased else y


def scale_and_shift(x):
    return (
        tf.get_variable("gamma", x.shape[-1:], initializer=tf.ones_initializer()),
        tf.get_variable("beta", x.shape[-1:], initializer=tf.zeros_initializer()),
    )


def batch_norm(x):
    with tf.variable_scope(None, "batch_norm"):
        y, *statistics = tf.nn.fused_batch_norm(x, *scale_and_shift(x))
        for name, value in zip(("moving_mean", "moving_variance"), statistics, strict=True):
            moving = tf.get_variable(
                name, x.shape[-1:], initializer=tf.zeros_initializer(), trainable=False
            )
            tf.add_to_collection(
                tf.GraphKeys.UPDATE_OPS, moving.assign_sub(0.01 * (moving - value))
            )
        return y


def layer_norm(x):
    with tf.variable_scope(None, "layer_norm"):
        gamma, beta = scale_and_shift(x)
        return tf.nn.batch_normalization(
            x, *tf.nn.moments(x, [-1], keep_dims=True), beta, gamma, 1e-6
        )


def encoder_layer(h, length, heads, masking=None):
    """A transformer's layer, on a row for each token. `masking` is added to attention's scores."""
    width = int(h.shape[-1])
    q, k, v = (
        tf.transpose(tf.reshape(dense(h, width), [-1, length, heads, width // heads]), [0, 2, 1, 3])
        for _ in "qkv"
    )
    scores = tf.matmul(q, k, transpose_b=True) / (width // heads) ** 0.5
    attention = tf.nn.softmax(scores if masking is None else scores + masking)
    mixed = tf.matmul(tf.nn.dropout(attention, rate=0.1), v)
    mixed = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), [-1, width])
    h = layer_norm(h + tf.nn.dropout(dense(mixed, width), rate=0.1))
    f = dense(h, 4 * width)
    f = f * 0.5 * (1 + tf.tanh(0.79788 * (f + 0.044715 * tf.pow(f, 3))))
    return layer_norm(h + tf.nn.dropout(dense(f, width), rate=0.1))
