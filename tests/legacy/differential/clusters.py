"""What `RunConfig` makes of `TF_CONFIG`, and the helper modules. Nothing connects."""

import json
import os
from unittest import mock

import tensorflow.compat.v1 as tf
from exports import raised
from tensorflow_estimator.python.estimator import gc, run_config, util
from tensorflow_estimator.python.estimator.canned import metric_keys, optimizers, prediction_keys
from tensorflow_estimator.python.estimator.tpu import tpu_estimator

Task = run_config.TaskType
JOBS = {Task.PS: ["localhost:1", "localhost:2"], Task.WORKER: ["localhost:3", "localhost:4"]}
CHIEF, MASTER = {Task.CHIEF: ["localhost:5"]}, {Task.MASTER: ["localhost:5"]}
NAMES = """task_type task_id is_chief global_id_in_cluster num_ps_replicas num_worker_replicas
master evaluation_master model_dir service""".split()  # noqa: SIM905


def task(jobs, kind, index=0, **more):
    return {"cluster": jobs, "task": {"type": kind, "index": index}, **more}


def made(given, kind=tf.estimator.RunConfig, **arguments):
    with mock.patch.dict(os.environ, TF_CONFIG=json.dumps(given)):
        return kind(**arguments)


def described(config):
    session = config.session_config
    return (
        [getattr(config, name) for name in NAMES],
        sorted(config.cluster_spec.jobs),
        session and (list(session.device_filters), session.allow_soft_placement),
    )


def case_each_task(folder):
    masters = {"session_master": "a", "eval_session_master": "b"}
    every = {**JOBS, **CHIEF, "reader": ["localhost:6"]}
    clusters = [
        *(task(every, kind, len(every[kind]) - 1) for kind in sorted(every)),
        task({**JOBS, **MASTER}, Task.MASTER, **masters),
        task(every, Task.EVALUATOR, 2, **masters),
        task(CHIEF, Task.CHIEF, "0", model_dir="there", service={"tpu_worker_job_name": "t"}),
        {"cluster": {}, "task": {}, "environment": "cloud"},
        masters,
    ]
    for_tpus = [made(each, tf.estimator.tpu.RunConfig) for each in clusters]
    return (
        [described(made(each).replace(tf_random_seed=1)) for each in clusters],
        [(described(each), each.tpu_config.tpu_job_name) for each in for_tpus],
    )


def case_what_is_refused(folder):
    clusters = [
        task({}, Task.CHIEF),
        task({}, Task.WORKER, 1),
        task(CHIEF, Task.WORKER),
        task(CHIEF, Task.CHIEF, 1),
        task(CHIEF, Task.EVALUATOR, -1),
        task(MASTER, Task.EVALUATOR),
        task({**CHIEF, **MASTER}, Task.CHIEF),
        {"cluster": CHIEF, "task": {"type": Task.CHIEF}},
        {"model_dir": ""},
        {"model_dir": "elsewhere"},
        {"model_dir": "here"},
        {"service": 1},
    ]
    changes = [
        {"master": "a"},
        {"session_config": {}},
        {"device_fn": lambda node: ""},
        {"device_fn": lambda op: ""},
        {"protocol": "tcp"},
        {"experimental_max_worker_delay_secs": 1.5},
        {"save_checkpoints_steps": 1, "save_checkpoints_secs": 1},
    ]
    return (
        [raised(lambda each=each: made(each, model_dir="here")) for each in clusters],
        [raised(lambda each=each: made({}).replace(**each)) for each in changes],
    )


def case_a_subclass_and_a_private_write(folder):
    class Mine(tf.estimator.RunConfig):
        @property
        def keep_checkpoint_max(self):
            return 2 * self._keep_checkpoint_max

    config = Mine(keep_checkpoint_max=2)
    config._save_summary_steps, config.note = 7, "kept"
    config = config.replace(keep_checkpoint_max=3)
    return config.keep_checkpoint_max, config.save_summary_steps, config.note


def case_helper_modules(folder):
    for name in ("0", "3", "4", "5", "9", "12", "temp"):
        os.mkdir(os.path.join(folder, name))

    def parse(path):
        name = os.path.basename(path.path)
        return path._replace(export_version=int(name)) if name.isdigit() else None

    paths, newest = gc._get_paths(folder, parse), gc._largest_export_versions(2)
    filters = [
        newest,
        gc._negation(newest),
        gc._one_of_every_n_export_versions(4),
        gc._union(newest, gc._mod_export_version(4)),
    ]
    with tf.Graph().as_default():
        *batch, hooks = util.parse_input_fn_result(tf.data.Dataset.from_tensors((1, 2)))
        with tf.train.MonitoredSession(hooks=hooks) as session:
            values = session.run(batch)
    return (
        [[each.export_version for each in keep(paths)] for keep in filters],
        values,
        raised(util.parse_iterator_result, (1, 2, 3)),
        util.fn_args(parse),
        type(optimizers.get_optimizer_instance("Ftrl", 0.1)).__name__,
        optimizers.get_optimizer_instance_v2("Adagrad").get_config()["learning_rate"],
        raised(optimizers.get_optimizer_instance, "Ftrl"),
        [(each.name, each.value) for each in tpu_estimator.ExportSavedModelApiVersion],
    )


def case_the_keys_of_metrics_and_predictions(folder):
    return [
        {name: getattr(keys, name) for name in dir(keys) if name.isupper()}
        for keys in (metric_keys.MetricKeys, prediction_keys.PredictionKeys, Task)
    ]
