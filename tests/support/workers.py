"""Programs for each task of a `TF_CONFIG` cluster."""

import json
import os
import time
from unittest import mock

import tensorflow.compat.v1 as tf

import tpu_trainer
from simulators import devices
from support import collectives, processes, split_model, toy, trainers
from support.forking import Child
from tpu_trainer.devices.workers import joined
from tpu_trainer.estimator.running import multi_worker


def configs(roles=("worker", "worker")):
    jobs, tasks = {}, []
    for role, address in zip(roles, processes.free_addresses(len(roles)), strict=True):
        tasks.append({"type": role, "index": len(jobs.setdefault(role, []))})
        jobs[role].append(address)
    return [json.dumps({"cluster": jobs, "task": task}) for task in tasks]


def start(folder, function, *arguments, roles=("worker", "worker")):
    return [
        Child(folder / f"task{number}.log", as_task, config, function, *arguments)
        for number, config in enumerate(configs(roles))
    ]


def as_task(config, function, *arguments):
    os.environ["TF_CONFIG"] = config
    function(*arguments)


def leave_during_the_last_barrier():
    """The chief is gone by the time that the other wants its last message."""
    workers = joined()
    if workers.is_chief:
        workers._exchange([0])
        time.sleep(1)
    else:
        workers.last_barrier()


def uneven(params):
    """Three batches for the chief, and the rest for the other."""
    rows = toy.once(params)
    return rows.skip(3) if params["context"].current_host else rows.take(3)


def tour(folder):
    tf.constant(1) + 1  # Programs use TensorFlow before they make an estimator.
    is_chief, seen = tpu_trainer.RunConfig().is_chief, []
    with_host_call = toy.classifier(
        extra=lambda labels, **_: {"host_call": (toy.recorder(seen), [labels])}
    )
    watcher = tf.train.LoggingTensorHook(["global_step"], every_n_iter=1)
    shared = toy.estimator(folder / "shared", with_host_call, shards=4, loop=3 if is_chief else 5)
    shared.train(toy.forever, [watcher] * is_chief, max_steps=4).train(toy.forever, max_steps=12)
    assert [each[0].tolist() for each in seen[:1]] == [toy.Y[:16].tolist()] * is_chief
    print("scores", json.dumps({k: float(v) for k, v in shared.evaluate_together(uneven).items()}))

    ended = toy.estimator(folder / "ended", shards=2).train(uneven)
    assert ended.get_variable_value("global_step") == 3

    def unseeded(features, mode):
        weights = tf.get_variable("weights", [4, 2])
        return features @ weights

    class Keep(tf.train.SessionRunHook):
        def end(self, session):
            seen.append(session.run("weights:0").tolist())

    drawn = toy.estimator(folder / "drawn", toy.classifier(unseeded), shards=2)
    drawn.train(toy.forever, [Keep()], steps=2)
    assert drawn.workers.gather(seen[-1]) == [seen[-1]] * 2

    multi_worker.SHARING_SECS = 0.5
    for estimator in (
        toy.estimator(folder / f"own{is_chief}", shards=2),
        toy.estimator(
            folder / "other", toy.classifier(unseeded if is_chief else toy.mlp), shards=2
        ),
    ):
        try:
            estimator.train(toy.forever, steps=1)
        except tpu_trainer.UsageError as error:
            print(error, flush=True)


def talk_between_replicas(folder):
    for seed, replicas in enumerate((2, 4, 2, 4)):
        collectives.compare_with_numpy(folder / f"collectives{seed}", seed, replicas)
    split_model.check_contrastive(folder / "contrastive", replicas=2)


def split_a_model(folder):
    for replicas, batch_ways in ((2, 1), (4, 1), (4, 2)):
        estimator = split_model.estimator(folder / f"{replicas}{batch_ways}", replicas, batch_ways)
        estimator.train(toy.forever, max_steps=4).train(toy.forever, max_steps=10)
        split_model.check_results(estimator, steps=10)

    # Each worker draws other initial weights, and all the slices must be cut from the chief's.
    estimator = split_model.estimator(folder / "unseeded", 2, seeded=False)
    estimator.train(toy.forever, max_steps=4)
    first = tf.train.NewCheckpointReader(str(folder / "unseeded" / "model.ckpt-0"))

    def drawn(name, shape):
        return tf.get_variable(name, initializer=first.get_tensor(name))

    with mock.patch.object(toy, "weight", drawn):
        toy.assert_same_weights(estimator, toy.train_in_a_session(split_model.whole_model, 4))


def plain_train_and_evaluate(folder):
    def model_fn(features, labels, mode, params):
        momentum = tf.train.MomentumOptimizer(0.1, 0.9)
        whole = toy.classifier(optimize=lambda x: momentum.minimize(x, tf.train.get_global_step()))
        return whole(features, labels, mode, params).as_estimator_spec()

    config = tpu_trainer.BaseRunConfig(folder, save_checkpoints_steps=6)
    tpu_trainer.train_and_evaluate(
        tpu_trainer.Estimator(model_fn, None, config, {"batch_size": 8}),
        tpu_trainer.TrainSpec(toy.forever, max_steps=12),
        tpu_trainer.EvalSpec(toy.once, steps=None),
    )


def with_parameter_servers(folder):
    """A model in that style, which also counts its examples."""

    def model_fn(features, labels, mode, params, config):
        with tf.device(tf.train.replica_device_setter(cluster=config.cluster_spec)):
            seen = tf.get_variable("seen", initializer=0, trainable=False, **params["counter"])
            spec = toy.classifier(optimize=minimize)(features, labels, mode, params)
        if mode == tpu_trainer.ModeKeys.TRAIN:
            spec = spec._replace(train_op=tf.group(spec.train_op, seen.assign_add(labels[0])))
        return spec.as_estimator_spec()

    def minimize(loss):
        return tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())

    def run(**counter):
        params = {"batch_size": 8, "counter": counter}
        tpu_trainer.train_and_evaluate(
            tpu_trainer.Estimator(model_fn, folder, params=params),
            tpu_trainer.TrainSpec(toy.forever, max_steps=12),
            tpu_trainer.EvalSpec(toy.once, steps=None),
        )

    try:
        run()
    except tpu_trainer.UnsupportedError as error:
        print(error, flush=True)
    run(aggregation=tf.VariableAggregation.SUM)
    print("went on", flush=True)


def train_an_embedding(folder, batch):
    """Each worker looks up another number of rows. FTRL would zero those that none looks up."""

    def model_fn(features, labels, mode):
        ids = tf.cast(tf.boolean_mask(features[:, 1], features[:, 0] > 0) ** 2, tf.int32)
        rows = tf.gather(toy.weight("table", [20, 2]), ids)
        loss = tf.reduce_sum(tf.square(rows - 1)) / batch
        train_op = tf.train.FtrlOptimizer(0.1).minimize(loss, tf.train.get_global_step())
        return tpu_trainer.EstimatorSpec(mode, loss=loss, train_op=train_op)

    estimator = tpu_trainer.Estimator(model_fn, folder)
    return estimator.train(lambda: toy.forever({"batch_size": batch}), steps=3)


def fit_a_line(folder):
    experiment = tpu_trainer.Experiment("support.line_recipe", model_dir=folder, batch_size=8)
    experiment.train_and_eval(train_steps=10, steps_per_eval=4)
    print("scores", json.dumps(experiment.train_and_eval(train_steps=13)))


def train_with_dropout(folder, max_steps):
    trainers.train(folder, max_steps=max_steps, shards=2)


def on_gpus(visible, folder):
    """Its last line says which simulated GPUs took part in collective ops, and asked for what."""
    os.environ["CUDA_VISIBLE_DEVICES"] = visible
    with devices.tracing() as events:
        trainers.train(folder, max_steps=9, shards=4)
    print(json.dumps(sorted({f"{e.device} {e.detail}" for e in events if e.what == "collective"})))
