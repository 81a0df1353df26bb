"""However a step is executed, it computes what a Session does."""

import time
import weakref

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer import ProgressHook, devices
from tpu_trainer.common import garbage, tf_internals
from tpu_trainer.engine.cpu import cost, tuning
from tpu_trainer.engine.loops.unthreaded import Unthreaded


def wide(features, mode):
    hidden = tf.tanh(tf.matmul(features, toy.weight("first", [4, 200])))
    hidden = tf.tanh(tf.matmul(hidden, toy.weight("second", [200, 100]) / 10))
    return tf.matmul(hidden, toy.weight("out", [100, 2]) / 10)


def test_flops_of_matmuls_and_convolutions_with_their_gradients():
    with tf.Graph().as_default():
        images, kernel = tf.zeros([2, 8, 8, 3]), tf.zeros([3, 3, 3, 5])
        outputs = tf.nn.conv2d(images, kernel, 2, "SAME")
        for tensor in [outputs, *tf.gradients(outputs, [images, kernel])]:
            assert cost.cost_of([tensor.op]) == (2 * (2 * 4 * 4) * (3 * 3 * 3 * 5), True)
        product = tf.matmul(tf.zeros([7, 3]), tf.zeros([7, 5]), transpose_a=True)
        assert cost.cost_of([product.op]) == (2 * 3 * 7 * 5, True)
        unknown = tf.matmul(tf.placeholder(tf.float32, [None, 3]), tf.zeros([3, 5]))
        assert cost.cost_of([unknown.op, product.op]) == (2 * 3 * 7 * 5, False)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("abc,cde->abde", [(2, 3, 5), (5, 7, 11)]),
        ("abde,dec->abc", [(2, 3, 7, 11), (7, 11, 5)]),
        ("...ij,...kj->...ik", [(2, 3, 5, 7), (2, 3, 11, 7)]),
        ("a...j,jk->a...k", [(2, 3, 5, 7), (7, 11)]),
    ],
)
def test_flops_of_an_einsum(equation, shapes):
    multiplications = np.einsum(equation, *map(np.ones, shapes)).sum()
    with tf.Graph().as_default():
        result = tf.raw_ops.Einsum(inputs=list(map(tf.zeros, shapes)), equation=equation)
    assert cost.cost_of([result.op]) == (2 * multiplications, True)


def squared(x):
    return tf.matmul(x, x)


@pytest.mark.parametrize(
    ("side", "compute", "unthreaded"),
    [
        (8, squared, False),
        (128, squared, True),
        (1024, squared, False),
        (128, lambda x: tf.einsum("ij,jk->ik", x, x), True),
        (128, lambda x: tf.cond(x[0, 0] > 0, lambda: squared(x), lambda: x), True),
        (1024, lambda x: tf.cond(x[0, 0] > 0, lambda: squared(x), lambda: x), False),
        (128, lambda x: tf.while_loop(lambda x: x[0, 0] > 0, squared, [x]), False),
    ],
)
def test_only_steps_that_are_known_to_be_small_are_unthreaded(side, compute, unthreaded):
    with tf.Graph().as_default() as graph:
        compute(tf.placeholder(tf.float32, [side, side]))
    chosen = tuning.choose_tuning(devices.best_local_device(), graph, graph.get_operations(), True)
    assert chosen.unthreaded == unthreaded


def test_an_unthreaded_function_sees_each_new_argument():
    with tf_internals.eager():
        double = tf.function(lambda x: x * 2).get_concrete_function(tf.TensorSpec([]))
        call, one, two = Unthreaded(double, "CPU:0"), tf.constant(1.0), tf.constant(2.0)
        assert [float(call(each)[0]) for each in (one, one, two, one)] == [2, 2, 4, 2]
        call.forget_arguments()
        assert float(call(one)[0]) == 2


def test_an_unthreaded_step_matches_a_session_and_sees_its_input_end(tmp_path):
    trained = toy.estimator(tmp_path, toy.classifier(wide))
    with toy.executed_nodes() as nodes:
        trained.train(toy.once).train(toy.once)
    assert toy.plans_of(trained)[0].is_unthreaded
    assert not any("MatMul" in node.op for node in nodes)  # They ran inside a dataset.
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(wide), 8))


def test_an_unthreaded_step_reports_its_error_with_the_users_line(tmp_path):
    def checked(features, mode):
        return tf.check_numerics(wide(features, mode) / 0, "divided by zero")

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)divided by zero.*test_tuning"):
        toy.estimator(tmp_path, toy.classifier(checked)).train(toy.forever, steps=2)


def biased(features, mode):
    return tf.nn.bias_add(toy.mlp(features, mode), toy.weight("bias", [2]))


def biased_in_a_loop(features, mode):
    kernel, bias = toy.weight("kernel", [4, 4]), toy.weight("bias", [4])
    body = lambda x: tf.tanh(tf.nn.bias_add(tf.matmul(x, kernel), bias))  # noqa: E731
    return toy.mlp(tf.while_loop(lambda x: True, body, [features], maximum_iterations=3), mode)


@pytest.mark.parametrize("net", [biased, biased_in_a_loop])
def test_a_matmul_is_kept_apart_from_its_bias(tmp_path, net):
    with toy.executed_nodes() as nodes:
        trained = toy.estimator(tmp_path, toy.classifier(net)).train(toy.forever, steps=6)
    kinds = {node.op for node in nodes}
    assert "BiasAdd" in kinds and not any("FusedMatMul" in kind for kind in kinds)
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(net), 6))


@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_a_sparse_lookup_does_not_read_its_whole_table(tmp_path, combiner):
    def net(features, mode):
        ids = tf.sparse.from_dense(tf.cast(tf.abs(features) * 9, tf.int64) % 49 + 1)
        table = toy.weight("table", [50, 4])
        return toy.mlp(tf.nn.embedding_lookup_sparse(table, ids, None, combiner=combiner), mode)

    with toy.executed_nodes() as nodes:
        trained = toy.estimator(tmp_path, toy.classifier(net)).train(toy.forever, steps=6)
    assert "ResourceGather" in {node.op for node in nodes}
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(net), 6))


def test_the_runtime_does_not_fold_an_initializers_zeros(tmp_path):
    def net(features, mode):
        return toy.mlp(features @ tf.Variable(tf.zeros([4, 1000]))[:, :4], mode)

    with toy.executed_nodes() as nodes:
        toy.estimator(tmp_path, toy.classifier(net)).train(toy.forever, steps=1)
    guards = {node.name for node in nodes if node.op == "GuaranteeConst"}
    assert any(node.name == "zeros" and node.input[0] in guards for node in nodes)


def test_the_next_call_reuses_the_code_and_the_live_variables(tmp_path, monkeypatch):
    def net(features, mode):  # TensorFlow lists so many control inputs in another order each time.
        with tf.control_dependencies([tf.no_op() for _ in range(30)]):
            return toy.mlp(features + 0, mode)

    trained = toy.estimator(tmp_path, toy.classifier(net)).train(toy.forever, steps=4)
    (plan,) = toy.plans_of(trained)
    with monkeypatch.context() as forbid:
        forbid.setattr(tf.train.Saver, "restore", None)
        trained.train(toy.forever, steps=4)
    assert toy.plans_of(trained) == [plan]
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(net), 8))


def test_live_variables_are_not_trusted_after_a_write_or_another_checkpoint(tmp_path):
    class Spoil(tf.train.SessionRunHook):
        def begin(self):
            self.spoil = [each.assign(each * 2) for each in tf.trainable_variables()]

        def end(self, session):
            session.run(self.spoil)

    trained = toy.estimator(tmp_path).train(toy.forever, [Spoil()], steps=4)
    trained.train(toy.forever, steps=4)
    toy.estimator(tmp_path).train(toy.forever, steps=4)
    trained.train(toy.forever, steps=4)
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(), 16))


def test_a_call_frees_the_last_ones_graph(tmp_path, monkeypatch):
    graphs, alive = [], []

    def net(features, mode):
        alive.append([graph() is not None for graph in graphs])
        graphs.append(weakref.ref(tf.get_default_graph()))
        return toy.mlp(features, mode)

    trained = toy.estimator(tmp_path, toy.classifier(net))
    for _ in range(3):
        monkeypatch.setattr(garbage, "_next_due", 0)
        trained.train(toy.forever, steps=1)
    assert alive == [[], [False], [False, False]]


def test_time_spent_waiting_for_input_is_told_apart(tmp_path):
    def slow(params):
        def pause(x, y):
            with tf.control_dependencies([tf.py_func(lambda: time.sleep(0.1), [], [])]):
                return tf.identity(x), y

        return toy.forever(params).map(pause)

    splits = []
    hook = ProgressHook()
    hook.after_training = splits.append
    toy.estimator(tmp_path).train(slow, [hook], steps=5)
    assert splits[0].keys() == {"compute", "input", "compiling", "checkpoints", "other"}
    assert splits[0]["input"] > 0.1 and min(splits[0].values()) >= 0
