"""However a step is executed, it computes what a Session does."""

import pytest
import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer import devices
from tpu_trainer.engine import cost, tuning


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
    assert tuning.choose(devices.best_local_device(), ops).unthreaded == unthreaded


def test_an_unthreaded_step_matches_a_session_and_sees_its_input_end(tmp_path):
    trained = toy.estimator(tmp_path, toy.classifier(wide))
    trained.train(toy.once).train(toy.once)
    assert any(
        key.tuning.unthreaded
        for key in trained._idle_workspaces["train"]._left_over
        if hasattr(key, "tuning")
    )
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(wide), 8))


def test_an_unthreaded_step_reports_its_error_with_the_users_line(tmp_path):
    def checked(features, mode):
        return tf.check_numerics(wide(features, mode) / 0, "divided by zero")

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)divided by zero.*test_tuning"):
        toy.estimator(tmp_path, toy.classifier(checked)).train(toy.forever, steps=2)
