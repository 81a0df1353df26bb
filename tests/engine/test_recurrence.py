"""With work on its weights moved out of its loops, a recurrent network trains as in a Session."""

import random

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf
from tensorflow.python.ops import control_flow_util

from support import toy
from tpu_trainer.bootstrap import kernels
from tpu_trainer.engine.cpu import recurrence
from tpu_trainer.engine.cpu.recurrence import weight_layout


@pytest.fixture(autouse=True)
def narrow_weights_are_transposed(monkeypatch):
    monkeypatch.setattr(kernels, "are_onednn_avx2", lambda: True)
    monkeypatch.setattr(weight_layout, "ALIASING_WIDTH", 2)


@pytest.fixture(params=[True, False], ids=["TF2's loops", "TF1's loops"])
def either_control_flow(request, monkeypatch):
    monkeypatch.setattr(control_flow_util, "ENABLE_CONTROL_FLOW_V2", request.param)


def rewrites_in_training(folder, model_fn, steps=4, **more):
    """Compares with a Session."""
    with toy.executed_nodes() as nodes:
        trained = toy.estimator(folder, model_fn, **more).train(toy.forever, steps=steps)
    toy.assert_same_weights(trained, toy.train_in_a_session(model_fn, steps), 1e-4)
    return rewrites_among(nodes)


def rewrites_among(nodes):
    """How many matmuls were batched, and how many weights transposed."""
    kinds = {node.name: node.op for node in nodes}.items()
    return (
        sum("/batched/" in name and kind.endswith("MatMul") for name, kind in kinds),
        sum("/transposed/" in name and kind.endswith("Transpose") for name, kind in kinds),
    )


def repeated(cell, x, times):
    return tf.while_loop(lambda t, _: t < times, lambda t, h: (t + 1, cell(h)), [0, x])[1]


@pytest.mark.parametrize("shards", [None, 2])
def test_a_recurrent_weight_leaves_both_loops(tmp_path, either_control_flow, shards):
    def net(features, mode):
        up, down = toy.weight("up", [4, 6]), toy.weight("down", [6, 4])
        return toy.mlp(repeated(lambda h: tf.tanh(h @ up) @ down, features, 3), mode)

    assert min(rewrites_in_training(tmp_path, toy.classifier(net), shards=shards)) >= 2


def test_only_a_weight_whose_rows_alias_is_transposed(tmp_path, either_control_flow):
    def net(features, mode):
        up, down = toy.weight("up", [4, 7]), toy.weight("down", [7, 4])
        return toy.mlp(repeated(lambda h: tf.tanh(h @ up) @ down, features, 3), mode)

    assert rewrites_in_training(tmp_path, toy.classifier(net)) == (2, 1)


def test_other_kernels_get_no_transposed_operand(tmp_path, either_control_flow, monkeypatch):
    monkeypatch.setattr(kernels, "are_onednn_avx2", lambda: False)

    def net(features, mode):
        # Read outside the loop, as `dynamic_rnn` reads its weights.
        up, down = toy.weight("up", [4, 7]).value(), toy.weight("down", [7, 4]).value()
        return toy.mlp(repeated(lambda h: tf.tanh(h @ up) @ down, features, 3), mode)

    with toy.executed_nodes() as nodes:
        trained = toy.estimator(tmp_path, toy.classifier(net)).train(toy.forever, steps=4)
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(net), 4), 1e-4)
    assert rewrites_among(nodes) == (2, 2)
    matmuls = [node for node in nodes if node.op.endswith("MatMul")]
    assert sum(node.attr["transpose_b"].b for node in matmuls) == 2  # The mlp's, outside the loops.


def test_a_loop_may_run_any_number_of_times_or_not_at_all(tmp_path, either_control_flow):
    def net(features, mode):
        kernel, times = toy.weight("kernel", [4, 4]), tf.cast(tf.train.get_global_step(), tf.int32)
        return toy.mlp(repeated(lambda h: tf.tanh(h @ kernel), features, times % 3), mode)

    assert rewrites_in_training(tmp_path, toy.classifier(net), 5) == (1, 1)


def random_cell(rng):
    first, second = (toy.weight(name, [4, 4]) / 2 for name in ("first", "second"))
    direct = toy.weight("direct", [4, 4])
    pieces = [
        lambda h: h @ direct,
        lambda h: h @ first,
        lambda h: tf.matmul(h, second, transpose_b=True),
        lambda h: h * tf.reduce_mean(direct),
        lambda h: h @ (direct * tf.reduce_mean(h)),
        lambda h: h + h[:1] @ first,
        lambda h: tf.cond(h[0, 0] > 0, lambda: h @ second, lambda: -h),
        lambda h: repeated(lambda inner: tf.tanh(inner @ direct), h, 2),
    ]
    chosen = [*pieces[:2], *rng.choices(pieces, k=3)]
    rng.shuffle(chosen)

    def cell(h):
        for piece in chosen:
            h = tf.tanh(piece(h))
        return h

    return cell, tf.reduce_sum(first * second) * 0.01


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("is_avx2", [True, False])
def test_random_cells_train_as_in_a_session(
    tmp_path, either_control_flow, monkeypatch, seed, is_avx2
):
    monkeypatch.setattr(kernels, "are_onednn_avx2", lambda: is_avx2)

    def net(features, mode):
        cell, extra = random_cell(random.Random(seed))
        return toy.mlp(repeated(cell, features, 3) + extra, mode)

    assert min(rewrites_in_training(tmp_path, toy.classifier(net), 3)) >= 1


def test_a_keras_lstm_trains_as_it_does_without_the_rewrites(tmp_path, monkeypatch):
    def net(features, mode):
        return keras.layers.LSTM(2)(tf.reshape(features, [16, 2, 2]))

    def train(name):
        estimator = toy.estimator(
            tmp_path / name, toy.classifier(net), config={"tf_random_seed": 1}
        )
        return estimator.train(toy.forever, steps=4)

    with toy.executed_nodes() as nodes:
        trained = train("with")
    assert rewrites_among(nodes) == (2, 2)
    for name in recurrence.__all__:
        monkeypatch.setattr(recurrence, name, lambda *_: None)
    toy.assert_same_weights(trained, train("without"))


def test_a_weight_that_the_loop_writes_is_read_anew(tmp_path, either_control_flow):
    def net(features, mode):
        kernel = tf.get_variable("kernel", initializer=np.eye(4, dtype="f"), trainable=False)

        def cell(h):
            with (
                tf.control_dependencies([h]),
                tf.control_dependencies([kernel.assign_add(np.full([4, 4], 0.01))]),
            ):
                return tf.tanh(h @ kernel.read_value())

        return toy.mlp(tf.stop_gradient(repeated(cell, features, 3)), mode)

    assert rewrites_in_training(tmp_path, toy.classifier(net)) == (0, 0)


def test_a_weight_is_read_after_a_write_that_the_loop_waits_for(tmp_path, either_control_flow):
    def net(features, mode):
        kernel = tf.get_variable("kernel", initializer=np.eye(4, dtype="f"), trainable=False)
        with tf.control_dependencies([kernel.assign_add(np.full([4, 4], 0.1))]):
            x = tf.identity(features)

        def cell(h):
            with tf.control_dependencies([h]):
                return tf.tanh(h @ kernel.read_value())

        return toy.mlp(tf.stop_gradient(repeated(cell, x, 3)), mode)

    assert rewrites_in_training(tmp_path, toy.classifier(net)) == (0, 1)


def test_gradient_accumulation_keeps_its_constant_memory(tmp_path, either_control_flow):
    def net(features, mode):
        def add(total):
            return total + tf.matmul(features, tf.tanh(features), transpose_a=True)

        return toy.mlp(features @ repeated(add, tf.zeros([4, 4]), 3) / 50, mode)

    assert rewrites_in_training(tmp_path, toy.classifier(net))[0] == 0


@pytest.mark.parametrize(
    ("onednn", "features", "expected"),
    [
        ("1", {"avx2"}, True),
        ("1", {"avx2", "avx512f"}, False),
        ("0", {"avx2"}, False),
        ("1", {"asimd"}, False),
    ],
)
def test_which_processors_get_the_avx2_layout(monkeypatch, onednn, features, expected):
    monkeypatch.undo()
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", onednn)
    monkeypatch.setattr(kernels, "_processor_features", lambda: features)
    assert kernels.are_onednn_avx2() is expected
