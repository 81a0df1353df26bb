"""TensorFlow 1's names and behaviour, and tf.contrib."""

import glob

import numpy as np
import tensorflow as tf
from parts import EVAL, X, build, classifier, fixed, forever, once, sgd, trained, variables
from tensorflow.contrib import slim
from tensorflow.contrib.layers.python.layers import utils
from tensorflow.contrib.tpu.python.tpu import tpu_function
from tensorflow.python.estimator import estimator as estimator_lib


def evaluated(make):
    with tf.Graph().as_default(), tf.Session() as session:
        tensors = make()
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        return session.run(tensors)


def case_names_shapes_and_the_default_graph(folder):
    x = tf.placeholder(tf.float32, [None, 4])
    counter = tf.Variable(1)
    with tf.Session() as session:
        session.run(counter.initializer)
        total = session.run(tf.reduce_sum(x, 1, keep_dims=True) + tf.to_float(counter), {x: X[:2]})
    sizes = [x.shape[0].value, x.get_shape()[-1].value, [size.value for size in x.shape]]
    return total, sizes, tf.__version__, tf.VERSION, tf.executing_eagerly(), x == x, counter.op.type


def case_reference_variables(folder):
    def optimize(loss):
        counts = tf.Variable([0.0] * 3, trainable=False, name="counts")
        doubled = tf.Variable(counts.initialized_value() + 2, trainable=False, name="doubled")
        added = tf.scatter_add(counts, [1], [loss])
        with tf.control_dependencies([added]):
            return tf.group(
                sgd(loss), tf.assign(doubled, tf.identity(counts) * 2), counts[2].assign(7.0)
            )

    return variables(build(folder, classifier(optimize=optimize)).train(forever, steps=4))


def case_a_fetched_reference_variable_has_the_steps_result(folder):
    seen = []

    class Look(tf.train.SessionRunHook):
        def before_run(self, context):
            return tf.train.SessionRunArgs(
                [tf.train.get_global_step(), tf.trainable_variables()[-1], "body/bias:0"]
            )

        def after_run(self, context, values):
            seen.append(values.results)

    def model_fn(features, labels, mode):
        return classifier()(features, labels, mode, {}).as_estimator_spec()

    tf.estimator.Estimator(model_fn, folder).train(lambda: forever({"batch_size": 8}), [Look()], 3)
    return seen


def case_slim_and_layers(folder):
    def net(x, mode):
        layers = tf.contrib.layers
        decay = layers.l2_regularizer(0.1)
        with slim.arg_scope(
            [slim.conv2d, slim.fully_connected],
            weights_initializer=fixed(1),
            weights_regularizer=decay,
        ):
            x = slim.conv2d(tf.reshape(x, [-1, 2, 2, 1]), 2, utils.two_element_tuple(2))
            x = slim.batch_norm(x, 0.5, is_training=mode != EVAL, updates_collections=None)
            x = layers.layer_norm(layers.flatten(x), begin_norm_axis=-1)
            return slim.fully_connected(x, 2, None)

    def optimize(loss):
        total = loss + tf.losses.get_regularization_loss()
        return tf.contrib.layers.optimize_loss(
            total, tf.train.get_global_step(), 0.1, "SGD", clip_gradients=1.0
        )

    return trained(
        build(folder, classifier(net, optimize)), steps=3
    ), estimator_lib._load_global_step_from_checkpoint_dir(folder)


def case_keras_and_rnn_cells(folder):
    def net(x, mode):
        cell = tf.contrib.rnn.GRUCell(3, kernel_initializer=fixed(1))
        _, state = tf.nn.dynamic_rnn(cell, x[:, :, None], dtype=tf.float32)
        return tf.keras.layers.Dense(2, kernel_initializer=fixed(2))(state)

    return trained(build(folder, classifier(net)), steps=2)


def case_streaming_metrics(folder):
    def metric_fn(labels, logits):
        metrics = tf.contrib.metrics
        return {
            "pearson": metrics.streaming_pearson_correlation(logits[:, 1], tf.to_float(labels)),
            "all": metrics.streaming_concat(logits),
        }

    def extra(mode, labels, logits, **_):
        return {"eval_metrics": (metric_fn, [labels, logits])} if mode == EVAL else {}

    return trained(build(folder, classifier(extra=extra)), steps=1)["eval"]


def case_contrib_summaries_in_a_host_call(folder):
    summary = tf.contrib.summary

    def on_host(step, loss):
        with summary.create_file_writer(folder + "/host", max_queue=0).as_default():
            with summary.always_record_summaries():
                summary.scalar("always", loss[0], step=step[0])
            with summary.record_summaries_every_n_global_steps(2, step[0]):
                summary.scalar("even", loss[0], step=step[0])
            return summary.all_summary_ops()

    def extra(loss, **_):
        with tf.control_dependencies(tf.get_collection(tf.GraphKeys.TRAIN_OP)):
            step = tf.train.get_global_step().read_value()
        return {"host_call": (on_host, [step[None], loss[None]])}

    build(folder, classifier(extra=extra)).train(forever, steps=4)
    events = (e for path in glob.glob(folder + "/host/*") for e in tf.train.summary_iterator(path))
    return sorted((e.step, v.tag, v.simple_value) for e in events for v in e.summary.value)


def case_optimizers(folder):
    opt = tf.contrib.opt
    makers = {
        "lars": lambda: opt.LARSOptimizer(2.0, weight_decay=0.1, eeta=0.1, skip_list=["head/bias"]),
        "nesterov": lambda: opt.LARSOptimizer(0.5, eeta=0.1, use_nesterov=True),
        "adamw": lambda: opt.AdamWOptimizer(0.1, 0.01),
        "momentumw": lambda: opt.MomentumWOptimizer(0.1, 0.1, 0.9),
    }

    def train(name):
        def optimize(loss):
            gradients = tf.gradients(loss, tf.trainable_variables())
            with tf.control_dependencies(gradients):
                return makers[name]().apply_gradients(
                    list(zip(gradients, tf.trainable_variables())), tf.train.get_global_step()
                )

        return variables(
            build(f"{folder}/{name}", classifier(optimize=optimize)).train(forever, steps=3)
        )

    return {name: train(name) for name in makers}


def case_image_transforms(folder):
    image, pictures = tf.contrib.image, np.arange(60, dtype="float32").reshape(2, 5, 3, 2)

    def make():
        turn, shift = (
            image.angles_to_projective_transforms(0.3, 5.0, 3.0),
            image.translations_to_projective_transforms([1.0, 2.0]),
        )
        results = [
            image.rotate(pictures, [0.4, -2.0], "BILINEAR"),
            image.rotate(pictures[0].astype("uint8"), 0.7),
            image.translate(pictures[0, :, :, 0], [1.0, -2.0]),
            image.transform(pictures[0], [1, 0.2, 0, 0, 1, 0, 0.01, 0], "BILINEAR", [2, 4]),
            image.compose_transforms(turn, shift),
        ]
        return results, tf.constant([str(each.shape.as_list()) for each in results])

    return evaluated(make)


def case_data_lookup_and_framework(folder):
    def make():
        data, framework = tf.contrib.data, tf.contrib.framework
        numbers = tf.data.Dataset.range(2).apply(
            data.parallel_interleave(lambda n: tf.data.Dataset.range(n, 4), 2)
        )
        numbers = numbers.apply(data.map_and_batch(lambda n: n * 2, 2)).apply(
            data.batch_and_drop_remainder(2)
        )
        table = tf.contrib.lookup.index_table_from_tensor(mapping=["a", "b"], num_oov_buckets=1)
        framework.model_variable("inner/w", [1], initializer=tf.ones_initializer())
        return [
            numbers.prefetch(data.AUTOTUNE).make_one_shot_iterator().get_next(),
            table.lookup(tf.constant(["b", "z"])),
            framework.get_variables_by_name("w")
            + framework.nest.flatten({"a": framework.get_variables()}),
            tf.contrib.stateless.stateless_random_uniform([2], [1, 2]),
        ]

    return evaluated(make), tpu_function.get_tpu_context().number_of_shards


def case_hparams(folder):
    def fresh():
        return tf.contrib.training.HParams(
            i=1, f=0.5, b=True, s="x", numbers=[1, 2], words=["a"], none=None
        )

    def attempt(action, *arguments):
        hparams = fresh()
        try:
            getattr(hparams, action)(*arguments)
        except ValueError:
            return "refused"
        return hparams.to_json(sort_keys=True)

    texts = [
        "i=2.0",
        "i=1e3",
        "f=2",
        "b=1",
        "b=false",
        "b=FALSE",
        "s=",
        "s=a b",
        "s = a ,i=2",
        "numbers=[3]",
        "numbers=3",
        "i=[1]",
        "words=[a, b c]",
        "words=[]",
        "numbers=[1 2]",
        "i=1,i=2",
        "z=1",
        "i=2,",
        "s=a=b",
        "numbers=[1,2],i=3",
        "numbers=[1,2]i=3",
        "",
        " i=2",
        "i=",
        "numbers[0]=4",
    ]
    values = [
        ("i", 2.0),
        ("i", True),
        ("f", 2),
        ("f", "3"),
        ("numbers", 3),
        ("none", 4),
        ("s", 4),
        ("i", None),
        ("b", 1),
    ]
    return (
        {text: attempt("parse", text) for text in texts},
        [attempt("set_hparam", *pair) for pair in values],
        [
            attempt("add_hparam", "i", 2),
            attempt("del_hparam", "i"),
            attempt("parse_json", '{"f": 3}'),
        ],
        [repr(fresh()), "i" in fresh(), fresh().get("z", 3)],
    )


def case_hparams_as_params_and_a_predictor(folder):
    def model_fn(features, labels, mode, params):
        return classifier()(features * params.scale, labels, mode, params)

    def input_fn(params):
        return once({"batch_size": params.batch_size})

    def receiver_fn():
        x = tf.placeholder(tf.float32, [None, 4])
        return tf.estimator.export.TensorServingInputReceiver(x, {"x": x})

    estimator = build(
        folder, model_fn, params=tf.contrib.training.HParams(scale=2.0), export_to_tpu=False
    )
    path = estimator.train(input_fn).export_savedmodel(folder + "/export", receiver_fn)
    return tf.contrib.predictor.from_saved_model(path)({"x": X[:2]})
