"""What a model_fn or an input_fn may put in its graph."""

import numpy as np
import tensorflow.compat.v1 as tf
from parts import (
    EVAL,
    TRAIN,
    X,
    Y,
    build,
    classifier,
    dense,
    fixed,
    forever,
    mlp,
    once,
    sgd,
    trained,
    variables,
)


def step():
    return tf.train.get_or_create_global_step()


def case_partitioned_variables(folder):
    def net(x, mode):
        with tf.variable_scope("split", partitioner=tf.fixed_size_partitioner(2)):
            table = tf.get_variable("table", [5, 4], initializer=fixed(1))
            x += tf.nn.embedding_lookup(table, tf.argmax(x, 1), partition_strategy="div")
            return mlp(x, mode)

    model_fn = classifier(net, lambda loss: tf.train.AdagradOptimizer(0.1).minimize(loss, step()))
    return trained(build(folder, model_fn).train(forever, steps=3), steps=6)


def case_recurrent_network(folder):
    def net(x, mode):
        cell = tf.nn.rnn_cell.LSTMCell(2, initializer=fixed(1))
        lengths = 2 + tf.cast(x[:, 0] > 0, tf.int32)
        outputs, _ = tf.nn.dynamic_rnn(cell, x[:, :, None], lengths, dtype=tf.float32)
        return tf.reduce_sum(outputs, 1)

    return trained(build(folder, classifier(net)), steps=4)


def case_map_scan_case_and_custom_gradient(folder):
    @tf.custom_gradient
    def flipped(x):
        return tf.identity(x), lambda gradient: -0.5 * gradient

    def net(x, mode):
        x = tf.scan(lambda a, b: a / 2 + b, tf.map_fn(tf.tanh, dense(x, 4, "first", 7)))
        branches = [(step() < 1, lambda: x * 2), (step() < 2, lambda: x + 1)]
        return mlp(flipped(tf.case(branches, lambda: x)), mode)

    return trained(build(folder, classifier(net)), steps=4)


def case_seeded_initializers_dropout_and_shuffling(folder):
    def net(x, mode):
        kernel = tf.get_variable(
            "kernel", [4, 2], initializer=tf.truncated_normal_initializer(seed=3)
        )
        return tf.matmul(tf.nn.dropout(x, rate=0.3, seed=5), kernel)

    def shuffled(params):
        return forever(params).shuffle(5, seed=2)

    estimator = build(folder, classifier(net), config={"tf_random_seed": 1})
    return trained(estimator.train(shuffled, steps=3), shuffled, steps=7)


def case_keras_layers_optimizer_and_metrics(folder):
    def model_fn(features, labels, mode):
        layers = tf.keras.layers
        model = tf.keras.Sequential(
            [
                # Before a norm a bias has no gradient, and Adam would magnify its rounding errors.
                layers.Dense(
                    3,
                    use_bias=False,
                    kernel_initializer=fixed(1),
                    kernel_regularizer="l2",
                    input_shape=[4],
                ),
                layers.BatchNormalization(momentum=0.5),
                layers.Dense(2, kernel_initializer=fixed(2)),
            ]
        )
        logits = model(features, training=mode == TRAIN)
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits) + tf.add_n(model.losses)
        if mode == EVAL:
            metric = tf.keras.metrics.SparseCategoricalAccuracy()
            metric.update_state(labels, logits)
            return tf.estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops={"accuracy": metric})
        optimizer = tf.keras.optimizers.legacy.Adam(0.01)
        optimizer.iterations = step()
        updates = optimizer.get_updates(loss, model.trainable_variables)
        return tf.estimator.EstimatorSpec(
            mode, loss=loss, train_op=tf.group(updates, model.get_updates_for(features))
        )

    def sized(input_fn):
        return lambda: input_fn({"batch_size": 8})

    estimator = tf.estimator.Estimator(model_fn, folder).train(sized(forever), steps=2)
    return trained(estimator, sized(forever), sized(once), steps=4)


def case_feature_columns(folder):
    colors = np.array(["red", "green", "blue"])[(X[:, :2] > 0).sum(1)]
    columns = tf.feature_column

    def input_fn(params):
        return tf.data.Dataset.from_tensor_slices(({"x": X, "color": colors}, Y)).batch(8)

    def net(features, mode):
        color = columns.categorical_column_with_vocabulary_list(
            "color", ["red", "green"], num_oov_buckets=1
        )
        wanted = [
            columns.numeric_column("x", [4]),
            columns.embedding_column(color, 2, initializer=fixed(6)),
        ]
        return mlp(columns.input_layer(features, wanted), mode)

    return trained(build(folder, classifier(net)), input_fn, input_fn)


def case_sparse_and_ragged_batches(folder):
    def input_fn(params):
        rows = tf.ragged.constant([[0, 1], [2], [], [1, 1, 3]] * 3)
        features = {"ragged": rows, "sparse": rows.to_sparse()}
        return tf.data.Dataset.from_tensor_slices((features, Y[:12])).batch(5)

    def net(features, mode):
        table = tf.get_variable("table", [4, 2], initializer=fixed(1))
        summed = tf.reduce_sum(tf.gather(table, features["ragged"]), 1)
        return summed + tf.nn.safe_embedding_lookup_sparse(
            table, tf.cast(features["sparse"], tf.int64)
        )

    return trained(build(folder, classifier(net)), input_fn, input_fn)


def case_generator_with_a_table_in_its_map(folder):
    with open(folder + "/words", "w") as file:
        file.write("no\nyes\n")

    def input_fn(params):
        words = tf.lookup.TextFileInitializer(folder + "/words", tf.string, -2, tf.int64, -1)
        table = tf.lookup.StaticHashTable(words, 0)
        pairs = tf.data.Dataset.from_generator(
            lambda: ((x, ["no", "yes"][y]) for x, y in zip(X, Y)),
            (tf.float32, tf.string),
            ([4], []),
        )
        return pairs.map(lambda x, word: (x, table.lookup(word))).batch(8)

    return trained(build(folder).train(input_fn, steps=2), input_fn, input_fn)


def case_constant_tensors_as_input(folder):
    estimator = build(folder).train(lambda params: (tf.constant(X), tf.constant(Y)), steps=3)
    return estimator.evaluate(lambda params: (tf.constant(X), tf.constant(Y)), steps=2)


def case_queue_runners(folder):
    def input_fn(params):
        pair = tf.train.slice_input_producer([X, Y], num_epochs=1, shuffle=False)
        return tuple(tf.train.batch(pair, params["batch_size"]))

    return trained(build(folder), input_fn, input_fn)


def case_iterator_initialised_through_a_collection(folder):
    def input_fn(params):
        iterator = tf.data.make_initializable_iterator(once(params))
        tf.add_to_collection(tf.GraphKeys.TABLE_INITIALIZERS, iterator.initializer)
        return iterator.get_next()

    return trained(build(folder), input_fn, input_fn)


def case_iterator_initialised_by_a_hook_with_a_feed(folder):
    class Start(tf.train.SessionRunHook):
        def after_create_session(self, session, coord):
            session.run(self.initializer, self.feeds)

    def input_fn(params):
        x = tf.placeholder(tf.float32, X.shape)
        iterator = tf.data.make_initializable_iterator(
            tf.data.Dataset.from_tensor_slices((x, Y)).batch(8)
        )
        Start.initializer, Start.feeds = iterator.initializer, {x: X}
        return iterator.get_next()

    return variables(build(folder).train(input_fn, [Start()]))


def case_numpy_input_fn(folder):
    def model_fn(features, labels, mode):
        return classifier()(features["x"], labels, mode, {}).as_estimator_spec()

    inputs = tf.estimator.inputs.numpy_input_fn
    estimator = tf.estimator.Estimator(model_fn, folder)
    train, evaluate = (inputs({"x": X}, Y, 16, epochs, shuffle=False) for epochs in (2, 1))
    return trained(estimator, train, evaluate), list(
        estimator.predict(inputs({"x": X[:3]}, shuffle=False))
    )


def case_bfloat16_scope(folder):
    def net(x, mode):
        with tf.tpu.bfloat16_scope():
            kernel = tf.get_variable("kernel", [4, 2], tf.bfloat16, tf.constant_initializer(0.25))
            return tf.cast(tf.matmul(tf.cast(x, tf.bfloat16), kernel), tf.float32)

    saved = variables(build(folder, classifier(net)).train(forever, steps=2))
    return {name: (str(value.dtype), np.round(value, 2)) for name, value in saved.items()}


def case_local_variables_mutable_tables_and_other_dtypes(folder):
    def optimize(loss):
        local = tf.Variable(0, collections=[tf.GraphKeys.LOCAL_VARIABLES], trainable=False)
        text = tf.Variable("", trainable=False, name="text")
        table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float64, 0.0, name="seen")
        key = tf.constant(1, tf.int64)
        inserted = table.insert(key, table.lookup(key) + 1)
        return tf.group(sgd(loss), inserted, text.assign(text + tf.as_string(local.assign_add(1))))

    estimator = build(folder, classifier(optimize=optimize))
    return variables(estimator.train(forever, steps=3).train(forever, steps=2))


def case_several_optimizers_and_a_failed_assertion(folder):
    def optimize(loss):
        body, head = tf.trainable_variables("body"), tf.trainable_variables("head")
        gradients = tf.gradients(loss, body + head)
        with tf.control_dependencies(
            [*gradients, tf.assert_less(step(), np.int64(4), message="far")]
        ):
            first = tf.train.RMSPropOptimizer(0.01).apply_gradients(zip(gradients, body), step())
            return tf.group(
                first, tf.train.FtrlOptimizer(0.1).apply_gradients(zip(gradients[2:], head))
            )

    estimator = build(folder, classifier(optimize=optimize))
    saved = variables(estimator.train(forever, steps=3))
    try:
        estimator.train(forever, steps=3)
    except tf.errors.InvalidArgumentError as error:
        return saved, "far" in error.message


def case_a_global_step_that_jumps(folder):
    def optimize(loss):
        with tf.control_dependencies([tf.train.GradientDescentOptimizer(0.1).minimize(loss)]):
            return step().assign_add(3)

    return variables(build(folder, classifier(optimize=optimize)).train(forever, max_steps=10))


def case_metrics_that_are_arrays(folder):
    def metric_fn(labels, logits):
        chance = tf.nn.softmax(logits)[:, 1]
        return {
            "curve": tf.metrics.precision_at_thresholds(labels, chance, [0.4, 0.5]),
            "iou": tf.metrics.mean_iou(labels, tf.argmax(logits, 1), 2),
            "constant": (tf.constant(3), tf.no_op()),
        }

    def extra(mode, labels, logits, **_):
        return {"eval_metrics": (metric_fn, [labels, logits])} if mode == EVAL else {}

    return trained(build(folder, classifier(extra=extra)), steps=2)["eval"]
