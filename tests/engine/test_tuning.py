"""However a step is executed, it computes what a Session does."""

import time
import weakref

import pytest
import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer import ProgressHook, devices
from tpu_trainer.common import garbage
from tpu_trainer.engine.cpu import cost, tuning


def wide(features, mode):
    hidden = tf.tanh(tf.matmul(features, toy.weight("first", [4, 200])))
    hidden = tf.tanh(tf.matmul(hidden, toy.weight("second", [200, 100]) / 10))
    return tf.matmul(hidden, toy.weight("out", [100, 2]) / 10)


def test_flops_of_products_and_convolutions_with_their_gradients():
    with tf.Graph().as_default():
        images, kernel = tf.zeros([2, 8, 8, 3]), tf.zeros([3, 3, 3, 5])
        outputs = tf.nn.conv2d(images, kernel, 2, "SAME")
        for tensor in [outputs, *tf.gradients(outputs, [images, kernel])]:
            assert cost.flops([tensor.op]) == 2 * (2 * 4 * 4) * (3 * 3 * 3 * 5)
        product = tf.matmul(tf.zeros([7, 3]), tf.zeros([7, 5]), transpose_a=True)
        assert cost.flops([product.op]) == 2 * 3 * 7 * 5
        unknown = tf.matmul(tf.placeholder(tf.float32, [None, 3]), tf.zeros([3, 5]))
        assert cost.flops([unknown.op]) is None


@pytest.mark.parametrize(("side", "unthreaded"), [(8, False), (128, True), (1024, False)])
def test_only_small_steps_are_unthreaded(side, unthreaded):
    with tf.Graph().as_default():
        square = tf.placeholder(tf.float32, [side, side])
        ops = [tf.matmul(square, square).op]
    assert tuning.choose_tuning(devices.best_local_device(), ops, True).unthreaded == unthreaded


def test_an_unthreaded_step_matches_a_session_and_sees_its_input_end(tmp_path):
    trained = toy.estimator(tmp_path, toy.classifier(wide))
    trained.train(toy.once).train(toy.once)
    assert toy.plans_of(trained)[0].tuning.unthreaded
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(wide), 8))


def test_an_unthreaded_step_reports_its_error_with_the_users_line(tmp_path):
    def checked(features, mode):
        return tf.check_numerics(wide(features, mode) / 0, "divided by zero")

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)divided by zero.*test_tuning"):
        toy.estimator(tmp_path, toy.classifier(checked)).train(toy.forever, steps=2)


def test_a_short_product_is_kept_apart_from_its_bias_and_matches_a_session(tmp_path):
    def net(features, mode):
        return tf.nn.bias_add(wide(features, mode), toy.weight("bias", [2]))

    trained = toy.estimator(tmp_path, toy.classifier(net)).train(toy.forever, steps=6)
    assert toy.plans_of(trained)[0].tuning.apart == {"MatMul_2"}
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(net), 6))


def test_a_fused_step_matches_a_session_around_what_xla_cannot_compile(tmp_path, monkeypatch):
    def net(features, mode):
        rounded = tf.strings.to_number(tf.as_string(features * 2, precision=2))
        return toy.mlp(tf.tanh(rounded + 1) * tf.reduce_mean(tf.unique(rounded[0]).y), mode)

    monkeypatch.setattr(tuning, "LEAST_FUSED_FLOPS", 1)
    monkeypatch.setattr(tuning, "LEAST_ELEMENTS_PER_OP", 1)
    trained = toy.estimator(tmp_path, toy.classifier(net)).train(toy.forever, steps=6)
    assert "Tanh" in toy.plans_of(trained)[0].tuning.fused
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(net), 6))


@pytest.mark.parametrize("narrow", [tf.float16, tf.bfloat16])
def test_a_fused_step_keeps_a_casts_rounding(tmp_path, monkeypatch, narrow):
    def net(features, mode):
        rounded = tf.cast(tf.cast(features * 3, narrow), tf.float32)
        return toy.mlp(tf.tanh((features * 3 - rounded) * 1000), mode)

    monkeypatch.setattr(tuning, "LEAST_FUSED_FLOPS", 1)
    monkeypatch.setattr(tuning, "LEAST_ELEMENTS_PER_OP", 1)
    trained = toy.estimator(tmp_path, toy.classifier(net)).train(toy.forever, steps=3)
    assert "Tanh" in toy.plans_of(trained)[0].tuning.fused
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(net), 3), 1e-4)


@pytest.mark.parametrize("variable", [None, "TF_XLA_FLAGS", "TPU_TRAINER_DETERMINISTIC"])
def test_a_users_variables_win(monkeypatch, variable):
    with tf.Graph().as_default():
        ops = [tf.tanh(tf.placeholder(tf.float32, [10**4, 10**4])).op]
    if variable:
        monkeypatch.setenv(variable, "1")
    assert bool(tuning.choose_tuning(devices.best_local_device(), ops, True).fused) == (
        not variable
    )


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
