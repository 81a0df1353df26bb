"""tf.contrib.layers and slim, which tf-slim stands in for, over modules that have since moved."""

import numpy as np
import tensorflow as tf
from parts import X, fixed, forever, variables
from tensorflow.contrib import layers, slim

IMAGES = np.random.RandomState(1).randn(2, 6, 6, 4).astype("float32")


def case_slim_network_with_batch_norm(folder):
    def model_fn(features, labels, mode, params):
        net = tf.reshape(features, [-1, 2, 2, 1])
        with slim.arg_scope(
            [slim.conv2d, slim.separable_conv2d, slim.fully_connected],
            weights_initializer=fixed(1),
            weights_regularizer=slim.l2_regularizer(0.1),
            normalizer_fn=slim.batch_norm,
            normalizer_params={"decay": 0.5, "scale": True},
        ):
            net = slim.separable_conv2d(slim.repeat(net, 2, slim.conv2d, 2, 2), None, 2)
            logits = slim.fully_connected(slim.flatten(net), 2, activation_fn=None)
        tf.losses.sparse_softmax_cross_entropy(labels, logits)
        loss = tf.losses.get_total_loss()
        step = layers.optimize_loss(
            loss, tf.train.get_global_step(), 0.1, "SGD", clip_gradients=1.0
        )
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)

    estimator = tf.estimator.Estimator(model_fn, folder, params={"batch_size": 8})
    return variables(estimator.train(forever, steps=3))


def case_embedding_projector(folder):
    from tensorflow.contrib.tensorboard.plugins import projector

    config = projector.ProjectorConfig()
    config.embeddings.add().tensor_name = "table"
    with tf.Graph().as_default(), tf.summary.FileWriter(folder) as writer:
        projector.visualize_embeddings(writer, config)
    with open(folder + "/projector_config.pbtxt") as file:
        return file.read()


def case_each_kind_of_layer(folder):
    weights = {"weights_initializer": fixed(2)}
    with tf.Graph().as_default(), tf.Session() as session:
        x, rows = tf.constant(IMAGES), tf.constant(X[:3])
        outputs = [
            layers.batch_norm(x, fused=False, zero_debias_moving_mean=True),
            layers.batch_norm(x, updates_collections=None),
            layers.batch_norm(x, renorm=True),
            layers.layer_norm(x),
            layers.instance_norm(x),
            layers.group_norm(x, groups=2),
            layers.conv2d_transpose(x, 2, 3, stride=2, **weights),
            layers.conv1d(x[0], 2, 3, **weights),
            layers.conv3d(x[None], 2, 2, **weights),
            layers.avg_pool2d(x, 2),
            layers.max_pool2d(x, 2),
            layers.dropout(x, is_training=False),
            layers.bias_add(x),
            layers.maxout(x, 2),
            layers.softmax(x),
            layers.spatial_softmax(x),
            layers.unit_norm(rows, 1),
            layers.one_hot_encoding(tf.constant([1, 0]), 3),
            slim.stack(rows, layers.fully_connected, [3, 2], **weights),
        ]
        session.run(tf.global_variables_initializer())
        return {
            "variables": sorted(each.op.name for each in tf.global_variables()),
            "outputs": [[each.shape, each.ravel()[:4]] for each in session.run(outputs)],
        }
