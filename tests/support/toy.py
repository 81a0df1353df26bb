"""A small classifier in TF1 style, its data, and estimators for it."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.eager import context

from simulators import devices
from tpu_trainer import (
    CrossShardOptimizer,
    ModeKeys,
    RunConfig,
    TensorServingInputReceiver,
    TPUConfig,
    TPUEstimator,
    TPUEstimatorSpec,
)
from tpu_trainer.devices import placement
from tpu_trainer.devices import tpu as tpus
from tpu_trainer.engine.cpu import tuning
from tpu_trainer.engine.cpu.fusion import clusters
from tpu_trainer.engine.plan import Plan

_random = np.random.RandomState(0)
X = _random.randn(64, 4).astype("float32")
Y = (X[:, 0] * X[:, 1] > 0).astype("int32")


def once(params):
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(params["batch_size"], True)


def forever(params):
    return once(params).repeat()


def weight(name, shape):
    values = np.random.RandomState(sum(shape)).randn(*shape) / 2
    return tf.get_variable(name, initializer=values.astype("float32"))


def mlp(features, mode):
    return tf.matmul(tf.tanh(tf.matmul(features, weight("hidden", [4, 6]))), weight("out", [6, 2]))


def momentum(loss):
    optimizer = CrossShardOptimizer(tf.train.MomentumOptimizer(0.1, 0.9))
    return optimizer.minimize(loss, tf.train.get_global_step())


def accuracy(labels, logits):
    return {"accuracy": tf.metrics.accuracy(labels, tf.argmax(logits, 1))}


def classifier(net=mlp, optimize=momentum, extra=lambda **_: {}):
    """`extra` gets the model's tensors by name, and returns more arguments for the spec."""

    def model_fn(features, labels, mode, params):
        logits = net(features, mode)
        if mode == ModeKeys.PREDICT:
            return TPUEstimatorSpec(mode, {"logits": logits, "features": features})
        loss = tf.reduce_mean(
            tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
        )
        arguments = {"eval_metrics": (accuracy, [labels, logits])}
        if mode == ModeKeys.TRAIN:
            arguments = {"train_op": optimize(loss)}
        arguments |= extra(mode=mode, features=features, labels=labels, logits=logits, loss=loss)
        return TPUEstimatorSpec(mode, loss=loss, **arguments)

    return model_fn


def estimator(folder, model_fn=None, *, shards=None, loop=5, batch=16, tpu=(), config=(), **more):
    """`shards=None` means `use_tpu=False`."""
    is_local = devices.KIND == "TPU" and "master" not in dict(config) and tpus.is_attached()
    cores = shards and shards * dict(tpu).get("num_cores_per_replica", 1)
    if is_local and cores not in (None, devices.COUNT):
        pytest.skip(f"needs {shards} simulated cores")
    return TPUEstimator(
        model_fn or classifier(),
        config=RunConfig(TPUConfig(loop, shards, **dict(tpu)), model_dir=folder, **dict(config)),
        use_tpu=shards is not None,
        train_batch_size=batch,
        eval_batch_size=batch,
        predict_batch_size=batch,
        **more,
    )


@contextlib.contextmanager
def on_the_cpu():
    """Hides the simulated devices from estimators, for a reference to compare them with."""
    cpus = [each.name for each in tf.config.list_logical_devices("CPU")]
    with (
        mock.patch.object(tpus, "is_attached", lambda: False),
        mock.patch.object(placement, "_local_devices", lambda: cpus),
    ):
        yield


def plans_of(trained):
    return [key for key in trained._idle_workspaces["train"]._left_over if isinstance(key, Plan)]


@contextlib.contextmanager
def executed_nodes():
    """Yields a list, and on leaving fills it with the nodes that ran, as Grappler left them."""
    nodes = []
    context.enable_graph_collection()
    try:
        yield nodes
        graphs = context.export_run_metadata().function_graphs
        nodes += [node for each in graphs for part in each.partition_graphs for node in part.node]
    finally:
        context.disable_graph_collection()


def fuse_everything(monkeypatch):
    """Lets XLA take clusters of any size."""
    monkeypatch.setattr(tuning, "FLOPS_PER_FUSED_ELEMENT", 10**18)
    for name in ("CALL_COST", "COMPILE_COST", "COMPILE_COST_PER_OP"):
        monkeypatch.setattr(clusters, name, 0)


def compiled_calls(nodes):
    """The name of the function that each call into XLA runs."""
    return [node.attr["f"].func.name for node in nodes if "_XlaMustCompile" in node.attr]


def saved(trained):
    reader = tf.train.NewCheckpointReader(trained.latest_checkpoint())
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def assert_same_weights(actual, expected, tolerance=1e-5):
    """Takes estimators or dictionaries. A `tolerance` of 0 means bit for bit."""
    actual, expected = (x if isinstance(x, dict) else saved(x) for x in (actual, expected))
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, tolerance, tolerance, err_msg=name)


def train_in_a_session(model_fn, steps, batch=16, seed=None):
    """The reference: TensorFlow's own `Session`, with none of our engine."""
    with tf.Graph().as_default():
        tf.set_random_seed(seed)
        tf.train.create_global_step()
        features, labels = tf.data.make_one_shot_iterator(forever({"batch_size": batch})).get_next()
        spec = model_fn(features, labels, ModeKeys.TRAIN, {"batch_size": batch})
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            for _ in range(steps):
                session.run(spec.train_op)
            return session.run({each.op.name: each for each in tf.global_variables()})


def recorder(into):
    """Returns a `host_call` function that appends its arguments' values to a list."""

    def on_host(*tensors):
        def record(*values):
            into.append([value.copy() for value in values])

        return tf.py_func(record, tensors, [])

    return on_host


def receiver():
    features = tf.placeholder(tf.float32, [None, 4])
    return TensorServingInputReceiver(features, features)
