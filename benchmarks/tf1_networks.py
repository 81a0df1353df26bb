"""The workloads' networks and optimizers, as TensorFlow 1 programs write them."""

import tensorflow.compat.v1 as tf
import workloads
from tf1_layers import batch_norm, conv, dense, encoder_layer, layer_norm

# Networks


def flatten(x):
    return tf.reshape(x, [x.shape[0], -1])


def mlp(features):
    return dense(tf.nn.relu(dense(flatten(features["image"]), 128)), 10)


def cnn(features):
    x = features["image"]
    for filters in (32, 64):
        x = tf.nn.relu(conv(tf.nn.relu(conv(x, filters)), filters, padding="VALID"))
        x = tf.nn.dropout(tf.nn.max_pool2d(x, 2, 2, "VALID"), rate=0.25)
    return dense(tf.nn.dropout(tf.nn.relu(dense(flatten(x), 64)), rate=0.5), 10)


def resnet(features):
    x = conv(features["image"], 16)
    for filters, first_stride in ((16, 1), (32, 2), (64, 2)):
        for stride in (first_stride, 1, 1):
            y = conv(tf.nn.relu(batch_norm(x)), filters, stride)
            y = conv(tf.nn.relu(batch_norm(y)), filters)
            x = y + (x if stride == 1 else conv(x, filters, stride))
    return dense(tf.reduce_mean(x, [1, 2]), 10)


def transformer(features, length=64, width=128):
    h = dense(tf.reshape(features["image"], [-1, 48]), width)
    for _ in range(2):
        h = encoder_layer(h, length, heads=2)
    return dense(tf.reshape(h, [-1, length, width])[:, 0], 10)


def bert_base(features, length=workloads.BERT_LENGTH, width=768):
    words = tf.get_variable("words", [workloads.BERT_VOCABULARY, width])
    h = tf.gather(words, features["ids"]) + tf.get_variable("positions", [512, width])[:length]
    h = tf.reshape(tf.nn.dropout(layer_norm(h), rate=0.1), [-1, width])
    is_padding = 1 - tf.sequence_mask(features["length"], length, tf.float32)
    for _ in range(12):
        h = encoder_layer(h, length, heads=12, masking=-1e4 * is_padding[:, None, None])
    pooled = tf.tanh(dense(tf.reshape(h, [-1, length, width])[:, 0], width))
    return dense(tf.nn.dropout(pooled, rate=0.1), 2)


def resnet_50(features):
    def normalized(x, filters, size, stride=1):
        return batch_norm(conv(x, filters, stride, size=size, biased=False))

    x = tf.nn.max_pool2d(tf.nn.relu(normalized(features["image"], 64, 7, 2)), 3, 2, "SAME")
    for filters, blocks, first_stride in ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)):
        for block in range(blocks):
            stride = 1 if block else first_stride
            y = tf.nn.relu(normalized(tf.nn.relu(normalized(x, filters, 1)), filters, 3, stride))
            shortcut = x if block else normalized(x, 4 * filters, 1, stride)
            x = tf.nn.relu(normalized(y, 4 * filters, 1) + shortcut)
    return dense(tf.reduce_mean(x, [1, 2]), 1000)


def lstm_tagger(features, width=256):
    x = tf.nn.embedding_lookup(tf.get_variable("words", [workloads.WORDS, 128]), features["ids"])
    cell = tf.nn.rnn_cell.MultiRNNCell([tf.nn.rnn_cell.LSTMCell(width) for _ in range(2)])
    h, _ = tf.nn.dynamic_rnn(cell, x, features["length"], dtype=tf.float32)
    logits = dense(tf.reshape(tf.nn.dropout(h, rate=0.5), [-1, width]), workloads.TAGS)
    return tf.reshape(logits, [-1, workloads.SENTENCE_LENGTH, workloads.TAGS])


def wide_and_deep(features):
    columns = tf.feature_column
    hashed = [
        columns.categorical_column_with_hash_bucket(f"id{n}", workloads.BUCKETS, tf.int64)
        for n in range(workloads.CATEGORICAL_COLUMNS)
    ]
    numbers = columns.numeric_column("numbers", [workloads.NUMERIC_COLUMNS])
    embedded = [columns.embedding_column(each, 16) for each in hashed]
    x = columns.input_layer(features, [numbers, *embedded])
    for units in (256, 128, 64):
        x = tf.nn.relu(dense(x, units))
    return dense(x, 2) + columns.linear_model(features, hashed, 2)


# Optimizers


def minimizing(make_optimizer):
    def optimize(loss, across_shards):
        optimizer = make_optimizer()
        if across_shards:
            optimizer = tf.tpu.CrossShardOptimizer(optimizer)
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
            return optimizer.minimize(loss, tf.train.get_or_create_global_step())

    return optimize


def handwritten_adamw(loss, across_shards):
    """From elementwise ops and assignments, with clipping and a warm-up, as BERT's is."""
    step, variables = tf.train.get_or_create_global_step(), tf.trainable_variables()
    gradients = [tf.convert_to_tensor(each) for each in tf.gradients(loss, variables)]
    if across_shards:
        gradients = list(map(tf.tpu.cross_replica_sum, gradients))
    gradients, _ = tf.clip_by_global_norm(gradients, 1.0)
    rate = tf.minimum(
        2e-7 * tf.cast(step, tf.float32), tf.train.polynomial_decay(2e-5, step, 10**4)
    )
    writes = []
    for variable, gradient in zip(variables, gradients, strict=True):
        first, second = (
            tf.Variable(tf.zeros(variable.shape), False, name=f"{variable.op.name}/{name}")
            for name in ("first_moment", "second_moment")
        )
        mean, square = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * tf.square(gradient)
        change = mean / (tf.sqrt(square) + 1e-6)
        if variable.shape.rank > 1:
            change += 0.01 * variable
        writes += (
            first.assign(mean),
            second.assign(square),
            variable.assign(variable - rate * change),
        )
    return tf.group(*writes, step.assign(step + 1))


momentum = minimizing(lambda: tf.train.MomentumOptimizer(0.001, 0.9))
NETWORKS = {
    "mlp": (mlp, momentum),
    "cnn": (cnn, momentum),
    "resnet": (resnet, momentum),
    "transformer": (transformer, momentum),
    "bert-base": (bert_base, handwritten_adamw),
    "resnet-50": (resnet_50, momentum),
    "lstm-tagger": (lstm_tagger, minimizing(tf.train.AdamOptimizer)),
    "wide-and-deep": (wide_and_deep, minimizing(lambda: tf.train.AdagradOptimizer(0.01))),
}


def estimator_for(name, folder, shards=None, around_step=lambda train_op: train_op):
    """A `TPUEstimator`, and its `input_fn`. With no `shards` it has `use_tpu=False`."""
    (net, optimize), workload = NETWORKS[name], workloads.WORKLOADS[name]
    examples, tpu = workload.examples(), tf.estimator.tpu

    def input_fn(params):
        rows = tf.data.Dataset.from_tensor_slices(examples)
        return rows.batch(params["batch_size"], drop_remainder=True).repeat()

    def model_fn(features, labels, mode, params):
        logits = net(features)
        if mode == tf.estimator.ModeKeys.PREDICT:
            return tpu.TPUEstimatorSpec(mode, {"logits": logits})
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
        train_op = around_step(optimize(loss, bool(shards)))
        return tpu.TPUEstimatorSpec(mode, loss=loss, train_op=train_op)

    config = tpu.RunConfig(model_dir=folder, tpu_config=tpu.TPUConfig(100, shards))
    sizes = {"train_batch_size": workload.batch, "predict_batch_size": workload.batch}
    return tpu.TPUEstimator(model_fn, config=config, use_tpu=bool(shards), **sizes), input_fn
