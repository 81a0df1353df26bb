"""Exports for training and evaluation, and object-based checkpoints."""

import glob
import os

import numpy as np
import tensorflow.compat.v1 as tf
from parts import EVAL, PREDICT, TRAIN, X, Y, build, classifier, fixed, forever, variables

try:
    import tf_keras as keras
except ImportError:
    keras = tf.keras

export, experimental = tf.estimator.export, tf.estimator.experimental


def serving():
    x = tf.placeholder(tf.float32, [None, 4], name="x")
    return export.TensorServingInputReceiver(x, {"input": x})


def supervised(features=None):
    with tf.Graph().as_default():
        x, y = tf.zeros([1, 4], name="x"), tf.zeros([1], tf.int32, name="y")
    return experimental.build_raw_supervised_input_receiver_fn({features: x} if features else x, y)


def use(path, tag, signature):
    """Runs any train op and metric updates twice, and then fetches the other outputs."""
    with tf.Session(graph=tf.Graph()) as session:
        signatures = tf.saved_model.loader.load(session, [tag], os.fsdecode(path)).signature_def
        chosen = signatures[signature]
        feeds = {v.name: Y[:8] if k == "label" else X[:8] for k, v in chosen.inputs.items()}
        outputs = {key: info.name for key, info in chosen.outputs.items()}
        updates = [outputs.pop(key) for key in sorted(outputs) if key.endswith("update_op")]
        for _ in range(2):
            session.run([tf.get_collection("saved_model_train_op"), updates], feeds)
        return {
            "signatures": sorted(signatures),
            "method": chosen.method_name,
            "inputs": {key: info.name for key, info in chosen.inputs.items()},
            "updates": len(updates),
            "outputs": session.run(outputs, feeds),
            "step": session.run(tf.train.get_global_step()),
        }


def raised(function, *arguments):
    try:
        function(*arguments)
    except (ValueError, TypeError) as error:
        return "ValueError" if isinstance(error, ValueError) else "TypeError"


def case_every_mode(folder):
    def momentum(loss):
        return tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())

    estimator = build(folder, classifier(optimize=momentum), export_to_tpu=False)
    estimator.train(forever, steps=3)
    receivers = {PREDICT: serving, EVAL: supervised(), TRAIN: supervised()}
    path = estimator.experimental_export_all_saved_models(folder + "/all", receivers)
    alone = estimator.export_saved_model(folder + "/eval", supervised(), experimental_mode=EVAL)
    return (
        use(path, "train", "train"),
        use(path, "eval", "eval"),
        use(path, "serve", "serving_default"),
        use(alone, "eval", "eval"),
        raised(estimator.experimental_export_all_saved_models, folder, {"other": serving}),
    )


def case_a_canned_estimator(folder):
    estimator = tf.estimator.LinearClassifier([tf.feature_column.numeric_column("x", 4)], folder)
    estimator.train(lambda: tf.data.Dataset.from_tensors(({"x": X}, Y)))
    receivers = {TRAIN: supervised("x"), EVAL: supervised("x")}
    path = estimator.experimental_export_all_saved_models(folder, input_receiver_fn_map=receivers)
    return use(path, "train", "train"), use(path, "eval", "eval")


def case_a_variable_that_the_checkpoint_lacks(folder):
    def model_fn(features, labels, mode):
        loss = tf.get_variable(mode, [])
        train_op = tf.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, features, loss + 0, train_op)

    estimator = tf.estimator.Estimator(model_fn, folder).train(lambda: tf.constant(X), steps=1)
    return raised(estimator.export_saved_model, folder + "/export", serving)


def case_an_object_based_saver(folder):
    def model_fn(features, labels, mode):
        layer = keras.layers.Dense(2, kernel_initializer=fixed(1))
        optimizer, step = keras.optimizers.legacy.Adam(0.1), tf.train.get_global_step()
        logits = layer(features)
        saver = tf.compat.v2.train.Checkpoint(step=step, layer=layer, optimizer=optimizer)
        loss = train_op = None
        if mode != PREDICT:
            loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
        if mode == TRAIN:
            with tf.control_dependencies(optimizer.get_updates(loss, layer.weights)):
                train_op = step.assign_add(1)
        scaffold = tf.train.Scaffold(saver=saver if mode == TRAIN else only(step, layer))
        return tf.estimator.EstimatorSpec(mode, logits, loss, train_op, scaffold=scaffold)

    def only(step, layer):
        return tf.compat.v2.train.Checkpoint(step=step, layer=layer)

    def batch():
        return tf.data.Dataset.from_tensors((X, Y))

    estimator = tf.estimator.Estimator(model_fn, folder).train(batch).train(batch)
    saved = {k: v for k, v in variables(estimator).items() if np.asarray(v).dtype.kind in "fi"}
    path = estimator.export_saved_model(folder + "/export", serving)
    scores = estimator.evaluate(batch)
    (events,) = glob.glob(estimator.eval_dir() + "/events*")
    logged = [value for each in tf.train.summary_iterator(events) for value in each.summary.value]
    texts = {v.tag: os.path.basename(v.tensor.string_val[0]) for v in logged if v.tensor.string_val}
    return saved, scores, texts, use(path, "serve", "serving_default")


def case_what_a_spec_refuses(folder):
    with tf.Graph().as_default():
        foreign = tf.constant(1.0)
    with tf.Graph().as_default():
        own = tf.constant(1.0)
        spec = tf.estimator.EstimatorSpec(EVAL, loss=own)
        changes = [
            {"loss": foreign},
            {"loss": None},
            {"mode": PREDICT, "predictions": own},
            {"predictions": {"a": foreign}},
            {"predictions": 1.0},
            {"predictions": tf.sparse.from_dense([1.0])},
            {"predictions": {"a": own}},
            {"eval_metric_ops": {"a": (own, foreign.op)}},
        ]
        return [raised(lambda each=each: spec._replace(**each)) for each in changes]


def case_hooks_see_a_nan_loss(folder):
    losses = []

    class Watch(tf.train.SessionRunHook):
        def before_run(self, context):
            return tf.train.SessionRunArgs("the_loss:0")

        def after_run(self, context, values):
            losses.append(str(values.results))

    def model_fn(features, mode):
        loss = tf.identity(tf.sqrt(features), "the_loss")
        train_op = tf.train.get_global_step().assign_add(1)
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    rows = lambda: tf.data.Dataset.from_tensor_slices([4.0, -1.0, 9.0])
    try:
        tf.estimator.Estimator(model_fn, folder).train(rows, [Watch()])
    except tf.train.NanLossDuringTrainingError:
        return losses
