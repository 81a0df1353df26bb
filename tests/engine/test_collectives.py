"""Every replica op gives what NumPy does, wherever in the step it is."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.compiler.xla.experimental import xla_sharding
from tensorflow.python.tpu.ops import tpu_ops

from simulators import devices
from support import collectives, toy
from tpu_trainer import TPUEstimatorSpec, UnsupportedError, UsageError

# On four logical CPUs: one replica on each, two on each, and all on one.
REPLICAS = (devices.COUNT,) if devices.KIND == "TPU" else (4, 2, 4, 2, 1, 4)


@pytest.mark.parametrize("seed", range(len(collectives.PLACES)))
def test_random_collectives_and_their_gradients(tmp_path, monkeypatch, seed):
    if seed % 2 and not devices.KIND:  # All on one device, and otherwise one on each.
        monkeypatch.setattr("tpu_trainer.devices.placement._local_devices", lambda: ["/CPU:0"])
    collectives.compare_with_numpy(tmp_path, seed, REPLICAS[seed % len(REPLICAS)])


def predictions(folder, function):
    """Replica 0 has the row [1, 2], and replica 1 [3, 4]."""

    def model_fn(features, mode, params):
        return TPUEstimatorSpec(mode, function(features))

    def rows(params):
        return tf.data.Dataset.from_tensors([[1.0, 2.0], [3.0, 4.0]])

    return np.array(list(toy.estimator(folder, model_fn, shards=2, batch=2).predict(rows))).tolist()


def doubling_until_the_total_is_over_50(x):
    def is_small(value):
        return tf.tpu.cross_replica_sum(tf.reduce_sum(value)) < 50

    return tf.while_loop(is_small, lambda value: 2 * value, [x], return_same_structure=True)[0]


def groups_from_outside_a_loop(x):
    groups = tf.range(2)[None]
    body = lambda i, value: (i + 1, tf.tpu.cross_replica_sum(value, groups))  # noqa: E731
    return tf.while_loop(lambda i, _: i < 2, body, (0, x))[1]


def a_loop_in_a_cond(x):
    return tf.cond(tf.size(x) > 0, lambda: groups_from_outside_a_loop(x), lambda: x)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (a_loop_in_a_cond, [[8, 12], [8, 12]]),
        (doubling_until_the_total_is_over_50, [[8, 16], [24, 32]]),
        (groups_from_outside_a_loop, [[8, 12], [8, 12]]),
        (lambda x: xla_sharding.replicate(x, use_sharding_op=True), [[1, 2], [3, 4]]),
    ],
)
def test_less_usual_steps(tmp_path, function, expected):
    assert predictions(tmp_path, function) == expected


@pytest.mark.runs_on("CPU", "GPU")
def test_replicas_that_part_ways_at_a_collective_raise(tmp_path):
    def function(x):
        return tf.cond(x[0, 0] > 2, lambda: tf.tpu.cross_replica_sum(x), lambda: x, name="apart")

    with pytest.raises(
        tf.errors.InvalidArgumentError, match=r"same path through apart.*CrossReplicaSum.*\[0 1\]"
    ):
        predictions(tmp_path, function)


def offset_in_what_is_gathered(x):
    context = tf.distribute.get_replica_context()
    return context.all_gather(x, 0)[context.replica_id_in_sync_group][None]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (offset_in_what_is_gathered, "replica_id_in_sync_group is that of a lone replica"),
        (lambda x: tf.tpu.cross_replica_sum(x, [[0, 2]]), r"each of the 2 replicas once.*0, 2"),
        (lambda x: tpu_ops.collective_permute(x, [[0, 1], [1, 1]]), "once as a target"),
        (lambda x: x + tpu_ops.tpu_replicated_input([1.0] * 8), "2 replicas; received 8"),
        (
            lambda x: x + tpu_ops.infeed_dequeue(tf.float32, []),
            r"(?s)InfeedDequeue.*infeed_dequeue\(",
        ),
        (
            lambda x: tpu_ops.tpu_embedding_activations(x, x, 0, 0),
            r"(?s)TPUEmbeddingActivations is part of TPU embeddings",
        ),
    ],
)
def test_what_cannot_run_is_refused(tmp_path, function, message):
    with pytest.raises((UsageError, UnsupportedError), match=message):
        predictions(tmp_path, function)


@pytest.mark.runs_on("CPU", "GPU")
def test_an_op_that_only_a_tpu_has_is_refused_with_the_users_line(tmp_path):
    def function(x):
        return tf.cond(x[0, 0] > 0, lambda: x + xla.recv(tf.float32, "name", [1]), lambda: x)

    with pytest.raises(UnsupportedError, match=r"(?s)XlaRecv runs only on a TPU.*xla\.recv\(tf"):
        predictions(tmp_path, function)


def test_the_host_has_no_replica_id(tmp_path):
    def extra(loss, **_):
        return {"host_call": (lambda _: tf.print(xla.replica_id()), [loss[None]])}

    with pytest.raises(UnsupportedError, match=r"XlaReplicaId runs only as part of the replicas"):
        toy.estimator(tmp_path, toy.classifier(extra=extra), shards=2).train(toy.forever, steps=1)


@pytest.mark.runs_on("CPU")
@pytest.mark.parametrize("groups", [None, [[0, 1, 2, 3], [4, 5, 6, 7]]])
def test_a_sum_of_bfloat16_is_rounded_once(tmp_path, monkeypatch, groups):
    def model_fn(features, mode, params):
        total = tf.tpu.cross_replica_sum(tf.cast(features, tf.bfloat16), groups)
        return TPUEstimatorSpec(mode, tf.cast(total, tf.float32))

    def rows(params):
        return tf.data.Dataset.from_tensors([256.0, 1, 1, 0, 0, 0, 0, 0])

    monkeypatch.setattr("tpu_trainer.devices.placement._local_devices", lambda: ["/CPU:0"])
    assert next(toy.estimator(tmp_path, model_fn, shards=8, batch=8).predict(rows)) == 258


@pytest.mark.runs_on("CPU")
def test_a_sum_of_tensors_whose_shapes_differ_raises(tmp_path, monkeypatch):
    monkeypatch.setattr("tpu_trainer.devices.placement._local_devices", lambda: ["/CPU:0"])
    with pytest.raises(tf.errors.InvalidArgumentError, match="shape"):
        predictions(tmp_path, lambda x: x + tf.tpu.cross_replica_sum(x[:, xla.replica_id() :]))


@pytest.mark.runs_on("CPU")
@pytest.mark.parametrize(
    "doubled",
    [
        lambda x: tf.xla.experimental.compile(lambda x: 2 * x, [x])[0],
        lambda x: tf.function(
            lambda x: 2 * xla.set_dynamic_dimension_size(x, 1, 2), jit_compile=True, autograph=False
        )(x),
    ],
)
def test_what_a_program_has_xla_compile_needs_no_tpu(tmp_path, doubled):
    def model_fn(features, mode, params):
        return TPUEstimatorSpec(mode, doubled(features))

    predicted = toy.estimator(tmp_path, model_fn).predict(
        lambda params: tf.data.Dataset.from_tensors([[1.0, 2.0]])
    )
    assert next(predicted).tolist() == [2, 4]


def test_an_export_may_hold_no_replica_op(tmp_path):
    def net(features, mode):
        logits = toy.mlp(features, mode)
        return logits + tf.cast(xla.replica_id(), tf.float32) if mode == "infer" else logits

    estimator = toy.estimator(tmp_path, toy.classifier(net)).train(toy.forever, steps=1)
    with pytest.raises(UnsupportedError, match=r"(?s)may not hold a XlaReplicaId.*replica_id\(\)"):
        estimator.export_saved_model(tmp_path / "exports", toy.receiver)


@pytest.mark.runs_on("CPU")
def test_grappler_can_optimize_replicas_that_take_turns(tmp_path, monkeypatch, capfd):
    def model_fn(features, mode, params):
        return TPUEstimatorSpec(mode, tf.tpu.cross_replica_sum(features * 0 + 1) + features * 0)

    monkeypatch.setattr("tpu_trainer.devices.placement._local_devices", lambda: ["/CPU:0"])
    assert next(toy.estimator(tmp_path, model_fn, shards=4).predict(toy.once)).tolist() == [4] * 4
    assert "topological" not in capfd.readouterr().err
