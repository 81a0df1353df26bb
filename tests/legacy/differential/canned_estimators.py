"""Canned and Keras estimators, from fixed weights.

As a program, `canned_estimators.py FOLDER` begins the runs that `case_continued` goes on with.
TensorFlow 2.15.1 began those in `begun/`. To try the way back, begin them under `tpu-trainer run`,
and run that case on 2.15.1 with the variable BEGUN set to the folder.
"""

import glob
import os
import shutil
import sys

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1

fc, keras = tf.feature_column, tf.keras
BEGUN = os.environ.get("BEGUN", os.path.join(os.path.dirname(os.path.abspath(__file__)), "begun"))

ROWS = np.random.RandomState(0).randn(12, 2).astype("float32")
TABLE = {
    "x": ROWS,
    "hair": np.array(["red", "grey", "other"] * 4),
    "city": np.arange(24).reshape(12, 2) % 3,
    "home": np.arange(12)[:, None] // 4,
    "w": np.linspace(0.5, 2, 12, dtype="float32"),
}
BITS, IDS = np.int32(ROWS[:, 0] > 0.5), np.arange(12) % 3
X, CITY = fc.numeric_column("x", [2]), fc.categorical_column_with_identity("city", 3)
HOME = fc.categorical_column_with_identity("home", 3)
HAIR = fc.categorical_column_with_vocabulary_list("hair", ["red", "grey"])
WIDE = [X, CITY, fc.crossed_column([HOME, fc.bucketized_column(X, [0.0])], 3)]
DEEP = [X, fc.embedding_column(CITY, 2), fc.indicator_column(HOME)]


def batches(features, labels):
    return lambda: tf.data.Dataset.from_tensor_slices((features, labels)).batch(4)


def fixed(shape):
    return np.random.RandomState(sum(shape)).uniform(-1, 1, shape).astype("float32")


class FixedStart(v1.train.SessionRunHook):
    """Seeded initializers depend on the count of ops before them, which is not the original's."""

    def begin(self):
        self.step, self.weights = v1.train.get_global_step(), v1.trainable_variables()

    def after_create_session(self, session, coord):
        if session.run(self.step) == 0:
            feeds = {w.initializer.inputs[1]: fixed(w.shape.as_list()) for w in self.weights}
            session.run([each.initializer for each in self.weights], feeds)


def saved(estimator):
    """Every name in the checkpoint, with a sum that tells the order of its numbers."""

    def total(name):
        try:
            values = np.ravel(estimator.get_variable_value(name))
        except ValueError:
            return "a slice"  # v1 saves each slice of a slot under a name of its own.
        return float(values @ np.linspace(1, 2, values.size))

    names = estimator.get_variable_names()
    return {name: total(name) for name in names if name[0] != "_" and "/replica_" not in name}


def trained(estimator, labels, features=TABLE):
    # At the end of its input the original still runs the updates that need no batch, as Adam has.
    return saved(estimator.train(batches(features, labels), [FixedStart()], steps=3))


def scored(estimator, labels, features=TABLE):
    return {
        "variables": trained(estimator, labels, features),
        "eval": estimator.evaluate(batches(features, labels)),
    }


def summary_tags(folder):
    v1.summary.FileWriterCache.clear()
    events = (e for path in glob.glob(folder + "/events*") for e in v1.train.summary_iterator(path))
    return sorted({value.tag for e in events for value in e.summary.value} - {"global_step/sec"})


def served(estimator, receiver_fn, fed):
    """Each signature's method, and what it gives."""
    path = estimator.export_saved_model(estimator.model_dir + "/export", receiver_fn)
    with v1.Session(graph=tf.Graph()) as session:
        return {
            name: [
                each.method_name,
                session.run(
                    {key: info.name for key, info in each.outputs.items()},
                    {info.name: fed for info in each.inputs.values()},
                ),
            ]
            for name, each in v1.saved_model.load(session, ["serve"], path).signature_def.items()
        }


def served_examples(estimator, columns):
    example = tf.train.Example()
    example.features.feature["x"].float_list.value.extend([0.5, -1])
    example.features.feature["city"].int64_list.value.extend([0, 2, 2])
    example.features.feature["hair"].bytes_list.value.append(b"grey")
    spec = fc.make_parse_example_spec(columns)
    receiver_fn = tf.estimator.export.build_parsing_serving_input_receiver_fn(spec)
    return served(estimator, receiver_fn, [example.SerializeToString()])


def case_linear(folder):
    columns = [*WIDE, HAIR]
    estimator = tf.estimator.LinearClassifier(
        columns, folder, 2, "w", ["no", "yes"], sparse_combiner="sqrtn"
    )
    results = trained(estimator, np.array(["no", "yes"])[BITS])
    return [results, summary_tags(folder), served_examples(estimator, columns)]


def case_dnn(folder):
    with tf.Graph().as_default():
        columns = DEEP + fc.shared_embeddings([CITY, HOME], 2)
    estimator = tf.estimator.DNNClassifier([3, 2], columns, folder, 3, batch_norm=True)
    return [scored(estimator, IDS), summary_tags(folder)]


def case_v1_dnn(folder):
    with tf.Graph().as_default():
        columns = DEEP + v1.feature_column.shared_embedding_columns([CITY, HOME], 2)
    estimator = v1.estimator.DNNClassifier(
        [3], columns, folder, 2, None, None, "Adam", tf.tanh, None, v1.fixed_size_partitioner(2)
    )
    return [trained(estimator, BITS), summary_tags(folder)]


def case_v1_linear(folder):
    return trained(v1.estimator.LinearRegressor([X, CITY], folder, 2, "w"), ROWS[::-1])


def case_baselines(folder):
    classifier = tf.estimator.BaselineClassifier(folder + "/2", 3, "w")
    regressor = v1.estimator.BaselineRegressor(folder + "/1", 2, optimizer="Adam")
    return [
        saved(classifier.train(batches({"x": ROWS, "w": TABLE["w"]}, IDS))),
        saved(regressor.train(batches({"x": ROWS}, ROWS))),
    ]


def case_multi_head(folder):
    parts = [tf.estimator.BinaryClassHead(name="bit"), tf.estimator.RegressionHead(2, name="row")]
    optimizer = keras.optimizers.legacy.SGD(0.1, momentum=0.5)
    estimator = tf.estimator.DNNEstimator(
        tf.estimator.MultiHead(parts), [2], [X], folder, optimizer
    )
    variables = trained(estimator, {"bit": BITS, "row": ROWS})
    return [variables, next(estimator.predict(batches(TABLE, BITS)))]


def case_parsing_specs(folder):
    specs = [
        tf.estimator.classifier_parse_example_spec(WIDE, "y", tf.string, "no", "w"),
        v1.estimator.regressor_parse_example_spec([HAIR], "y", label_dimension=3, weight_column=X),
    ]
    return [{key: repr(feature) for key, feature in spec.items()} for spec in specs]


def compiled(model, *args, **kwargs):
    model.compile(*args, **kwargs)
    for each in model.trainable_weights:
        keras.backend.set_value(each, fixed(each.shape.as_list()))
    return model


def case_keras_with_two_outputs(folder):
    a, b = keras.Input([2], name="a"), keras.Input([2], name="b")
    shared = keras.layers.Dense(2, "tanh", kernel_regularizer="l2", name="shared")
    both = keras.layers.add([shared(a), shared(b)])
    outputs = [keras.layers.Dense(n, name=name)(both) for name, n in (("size", 1), ("kind", 3))]
    losses = ["mse", keras.losses.SparseCategoricalCrossentropy(from_logits=True)]
    metrics = {"size": "mae", "kind": "acc"}
    model = compiled(keras.Model([a, b], outputs), "rmsprop", losses, metrics, [0.5, 1])
    estimator = keras.estimator.model_to_estimator(model, None, None, folder, None, "saver")
    weights = {"size": TABLE["w"], "kind": TABLE["w"][::-1]}
    features = {"features": {"a": ROWS, "b": -ROWS[::-1]}, "sample_weights": weights}
    results = scored(estimator, {"size": ROWS[:, :1], "kind": IDS}, features)
    return [results, next(estimator.predict(batches(features["features"], IDS)))]


def sequential(optimizer, **options):
    layers = [
        keras.layers.Dense(3, use_bias=False, input_shape=[2], name="hidden"),
        keras.layers.BatchNormalization(momentum=0.5, name="norm"),
        keras.layers.Dense(1, "sigmoid", name="out"),
    ]
    model = compiled(
        keras.Sequential(layers),
        optimizer,
        "binary_crossentropy",
        ["accuracy", keras.metrics.MeanAbsoluteError("gap")],
    )
    return keras.estimator.model_to_estimator(model, **options)


def case_keras_exported_untrained(folder):
    estimator = sequential(v1.train.AdamOptimizer(), model_dir=folder)

    def receiver_fn():
        rows = v1.placeholder(tf.float32, [None, 2])
        return tf.estimator.export.ServingInputReceiver({"hidden_input": rows}, rows)

    return [served(estimator, receiver_fn, ROWS[:2]), trained(estimator, BITS, ROWS)]


def runs(folder):
    """Each estimator of `begun/`, with its input."""
    wide_and_deep = {"linear_feature_columns": [X, HOME], "dnn_feature_columns": DEEP}
    for name, api in (("v1", v1.estimator), ("v2", tf.estimator)):
        estimator = api.DNNLinearCombinedClassifier(
            os.path.join(folder, name), dnn_hidden_units=[2], dnn_optimizer="Adam", **wide_and_deep
        )
        yield estimator, TABLE
    yield sequential("adam", model_dir=os.path.join(folder, "keras")), ROWS


def case_continued(folder):
    shutil.copytree(BEGUN, folder + "/runs")
    results = []
    for estimator, rows in runs(folder + "/runs"):
        results.append(saved(estimator.train(batches(rows, BITS), max_steps=5)))
    return [*results, estimator.evaluate(batches(rows, BITS))]


def begin(folder):
    for estimator, rows in runs(folder):
        trained(estimator, BITS, rows)
        with open(os.path.join(estimator.model_dir, "checkpoint"), "w") as file:
            file.write('model_checkpoint_path: "model.ckpt-3"\n')


if __name__ == "__main__":
    begin(sys.argv[1])
