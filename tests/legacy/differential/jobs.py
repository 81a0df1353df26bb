"""train_and_evaluate, exporters, early stopping, warm starts and exports."""

import functools
import glob
import os

import numpy as np
import tensorflow.compat.v1 as tf
from parts import PREDICT, X, Y, build, classifier, fixed, forever, mlp, once, trained, variables

train_input, eval_input = (lambda: forever({"batch_size": 8})), (lambda: once({"batch_size": 25}))
raw_receiver = lambda: tf.estimator.export.build_raw_serving_input_receiver_fn(
    {"x": tf.zeros([1, 4], name="x")}
)()


def plain(folder, net=mlp, every=3, **options):
    def model_fn(features, labels, mode):
        x = features["x"] if isinstance(features, dict) else features
        return classifier(net)(x, labels, mode, {}).as_estimator_spec()

    config = tf.estimator.RunConfig(folder, save_checkpoints_steps=every)
    return tf.estimator.Estimator(model_fn, config=config, **options)


def serve(path, signature, **inputs):
    with tf.Session(graph=tf.Graph()) as session:
        signatures = tf.saved_model.loader.load(session, ["serve"], os.fsdecode(path)).signature_def
        chosen = signatures[signature]
        fetches = {key: info.name for key, info in chosen.outputs.items()}
        outputs = session.run(fetches, {chosen.inputs[key].name: inputs[key] for key in inputs})
        return sorted(signatures), chosen.method_name, outputs


def case_exporters(folder):
    def is_better(best_eval_result, current_eval_result):
        return current_eval_result["global_step"] == 6

    exporters = [
        tf.estimator.LatestExporter("latest", raw_receiver, exports_to_keep=2),
        tf.estimator.FinalExporter("final", raw_receiver),
        tf.estimator.BestExporter(
            "best", raw_receiver, compare_fn=is_better, event_file_pattern=None
        ),
    ]
    specs = (
        tf.estimator.TrainSpec(train_input, 8),
        tf.estimator.EvalSpec(eval_input, exporters=exporters, throttle_secs=0),
    )
    scores, paths = tf.estimator.train_and_evaluate(plain(folder), *specs)
    exported = {
        name: [
            tf.train.load_variable(path, "global_step")
            for path in sorted(
                path[:-6]
                for path in glob.glob(f"{folder}/export/{name}/*/variables/variables.index")
            )
        ]
        for name in ("latest", "final", "best")
    }
    again = tf.estimator.train_and_evaluate(plain(folder), *specs)
    return (
        scores,
        [path is None for path in paths],
        exported,
        again,
        serve(paths[1], "serving_default", x=X[:1]),
    )


def case_throttled_evaluation(folder):
    steps = []

    class Note(tf.train.SessionRunHook):
        def end(self, session):
            steps.append(session.run(tf.train.get_global_step()))

    specs = (
        tf.estimator.TrainSpec(train_input, 10),
        tf.estimator.EvalSpec(eval_input, 1, "dev", [Note()]),
    )
    return tf.estimator.train_and_evaluate(plain(folder), *specs), steps


def stopped_by(folder, make_hook, *arguments, **options):
    estimator = plain(folder)
    hook = make_hook(estimator, *arguments, run_every_secs=None, run_every_steps=1, **options)
    specs = (
        tf.estimator.TrainSpec(train_input, 30, [hook]),
        tf.estimator.EvalSpec(eval_input, throttle_secs=0),
    )
    return tf.estimator.train_and_evaluate(estimator, *specs)[0], estimator.get_variable_names()


def case_stop_if_lower(folder):
    return stopped_by(
        folder, tf.estimator.experimental.stop_if_lower_hook, "loss", 10.0, min_steps=5
    )


def case_stop_if_no_increase(folder):
    return stopped_by(folder, tf.estimator.experimental.stop_if_no_increase_hook, "loss", 4)


def case_add_metrics(folder):
    def metric_fn(labels, features):
        return {"mean": tf.metrics.mean(features[:, 0] * tf.cast(labels, tf.float32))}

    return tf.estimator.add_metrics(plain(folder).train(train_input, steps=2), metric_fn).evaluate(
        eval_input
    )


def case_warm_start_with_new_names_and_vocabulary(folder):
    for name, words in (("old", "a b c d"), ("new", "d c x a")):
        with open(f"{folder}/{name}", "w") as file:
            file.write("\n".join(words.split()))
    source = plain(folder + "/source").train(train_input, steps=3)

    def net(x, mode):
        with tf.variable_scope("new"):
            return mlp(x, mode)

    vocabulary = tf.estimator.VocabInfo(
        folder + "/new", 4, 0, folder + "/old", backup_initializer=tf.ones_initializer()
    )
    settings = tf.estimator.WarmStartSettings(
        source.latest_checkpoint(),
        ["new/body/kernel", "new/head/bias"],
        {"new/body/kernel": vocabulary},
        {"new/body/kernel": "body/kernel", "new/head/bias": "head/bias"},
    )
    return trained(
        plain(folder + "/target", net, warm_start_from=settings), train_input, eval_input, 1
    )


def case_warm_start_from_an_export(folder):
    export = (
        plain(folder + "/source")
        .train(train_input, steps=3)
        .export_saved_model(folder + "/export", raw_receiver)
    )
    estimator = plain(folder + "/target", warm_start_from=export.decode())
    return estimator.evaluate(eval_input), variables(estimator.train(train_input, steps=1))


def case_export_with_examples_assets_and_several_signatures(folder):
    with open(folder + "/classes.txt", "w") as file:
        file.write("no\nyes\n")

    def net(features, mode):
        return mlp(features["x"] if mode == PREDICT else features, mode)

    def extra(mode, logits, **_):
        if mode != PREDICT:
            return {}
        names = tf.lookup.TextFileInitializer(folder + "/classes.txt", tf.int64, -1, tf.string, -2)
        classes = tf.lookup.StaticHashTable(names, "?").lookup(tf.argmax(logits, 1)[:, None])
        outputs = {
            "serving_default": tf.estimator.export.ClassificationOutput(
                tf.nn.softmax(logits), classes
            ),
            "score": tf.estimator.export.RegressionOutput(logits[:, :1]),
        }
        return {"export_outputs": outputs}

    estimator = build(folder + "/run", classifier(net, extra=extra), export_to_tpu=False).train(
        forever, steps=2
    )
    receiver = tf.estimator.export.build_parsing_serving_input_receiver_fn(
        {"x": tf.FixedLenFeature([4], tf.float32)}
    )
    path = estimator.export_savedmodel(
        folder + "/export", receiver, {"notes/a.txt": folder + "/classes.txt"}
    ).decode()
    os.remove(folder + "/classes.txt")
    example = tf.train.Example()
    example.features.feature["x"].float_list.value.extend(X[0])
    served = [
        serve(path, name, inputs=[example.SerializeToString()])
        for name in ("serving_default", "score")
    ]
    return served, sorted(
        os.path.relpath(each, path)
        for each in glob.glob(path + "/assets*/**/*.txt", recursive=True)
    )


def case_subclass_and_partial_model_fn(folder):
    def model_fn(features, labels, mode, params, scale):
        logits = scale * tf.matmul(
            features, tf.get_variable("w", [4, params["width"]], initializer=fixed(1))
        )
        return classifier(lambda *_: logits)(features, labels, mode, params).as_estimator_spec()

    class Mine(tf.estimator.Estimator):
        def __init__(self):
            super().__init__(functools.partial(model_fn, scale=2), folder, params={"width": 2})

    estimator = Mine()
    private = (
        estimator._model_dir == folder,
        estimator._params,
        estimator._config.save_summary_steps,
    )
    return trained(estimator, train_input, eval_input, 3), estimator.params, private


def case_predictions_of_every_kind(folder):
    def model_fn(features, mode):
        predictions = {
            "text": tf.as_string(features["y"]),
            "row": features["x"] * tf.get_variable("k", initializer=2.0),
        }
        return tf.estimator.EstimatorSpec(
            mode, predictions if "all" in features else predictions["row"]
        )

    estimator, some = tf.estimator.Estimator(model_fn, folder), {"x": X[:3], "y": Y[:3]}
    return [
        list(estimator.predict(lambda f=features: tf.data.Dataset.from_tensor_slices(f).batch(2)))
        for features in (some, {**some, "all": np.ones(3)})
    ]


def case_run_config(folder):
    config = tf.estimator.tpu.RunConfig(model_dir=folder, keep_checkpoint_max=0).replace(
        save_checkpoints_steps=7
    )
    names = [
        "cluster",
        "cluster_spec",
        "evaluation_master",
        "is_chief",
        "keep_checkpoint_max",
        "log_step_count_steps",
        "master",
        "num_ps_replicas",
        "num_worker_replicas",
        "save_checkpoints_secs",
        "save_checkpoints_steps",
        "task_id",
        "task_type",
        "tf_random_seed",
        "train_distribute",
    ]
    values = {name: getattr(config, name) for name in names}
    return {**values, "cluster_spec": config.cluster_spec.as_dict()}, tuple(config.tpu_config)
