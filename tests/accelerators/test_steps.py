"""Whatever reads a variable on the host sees it after its own step, and before the next."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from simulators import devices
from support import regression, toy
from tpu_trainer import CrossShardOptimizer, TPUEstimatorSpec
from tpu_trainer.estimator.running.nan_check import NanError

pytestmark = pytest.mark.runs_on("TPU", "GPU")


@pytest.fixture(autouse=True)
def slow_steps():
    """A read that does not wait for a TPU's step then always comes too early."""
    with devices.delays(execute_ms=6):
        yield


def assert_matches_the_cpu(folder, make, input_fn=regression.input_fn, **limit):
    on_devices = make(folder / "devices").train(input_fn, **limit)
    with toy.on_the_cpu():
        toy.assert_same_weights(on_devices, make(folder / "cpu").train(input_fn, **limit), 1e-6)
    return on_devices


def test_training_stops_at_max_steps(tmp_path):
    with devices.tracing() as events:
        trained = assert_matches_the_cpu(tmp_path, regression.estimator, max_steps=10)
    assert trained.get_variable_value("global_step") == 10
    steps = [event.device for event in events if event.what in ("execute", "nccl")]
    assert sorted(steps) == [f"{devices.KIND}:0"] * 10 + [f"{devices.KIND}:1"] * 10


@pytest.mark.parametrize("loop", [5, 100])
def test_each_checkpoint_holds_the_step_in_its_name(tmp_path, loop):
    estimator = regression.estimator(tmp_path, loop=loop, save_checkpoints_steps=10)
    estimator.train(regression.input_fn, max_steps=30)
    held = {
        path.stem: tf.train.load_variable(str(path.with_suffix("")), "global_step")
        for path in tmp_path.glob("*.index")
    }
    assert held == {f"model.ckpt-{step}": step for step in (0, 10, 20, 30)}


def test_host_call_sees_its_own_step_and_weights(tmp_path):
    def seen_by_host_call(folder):
        seen = []

        def host_call(_):
            with tf.variable_scope("", reuse=True):
                values = tf.train.get_global_step(), tf.get_variable("w")
            return toy.recorder(seen)(*(each.read_value() for each in values))

        estimator = regression.estimator(folder, host_call=host_call, loop=6)
        estimator.train(regression.input_fn, max_steps=6)
        return zip(*seen, strict=True)

    steps, weights = seen_by_host_call(tmp_path / "devices")
    assert steps == (1, 2, 3, 4, 5, 6)
    with toy.on_the_cpu():
        np.testing.assert_allclose(weights, list(seen_by_host_call(tmp_path / "cpu"))[1], atol=1e-6)


def test_a_host_call_that_lags_gets_every_step_in_order(tmp_path):
    def losses(folder):
        seen = []
        estimator = regression.estimator(folder, host_call=toy.recorder(seen), loop=4)
        estimator.train(regression.input_fn, max_steps=9)
        return seen, toy.plans_of(estimator)[0].overlap

    seen, overlap = losses(tmp_path / "devices")
    assert overlap.lags_host and len(seen) == 9
    with toy.on_the_cpu():
        np.testing.assert_allclose(seen, losses(tmp_path / "cpu")[0], atol=1e-6)


def test_an_input_that_reads_the_step_sees_it_before_the_replicas_move_it(tmp_path):
    def input_fn(params):
        batch = tf.data.make_one_shot_iterator(regression.input_fn(params)).get_next()
        return batch * tf.cast(tf.train.get_global_step().read_value() % 3, tf.float32)

    assert_matches_the_cpu(tmp_path, regression.estimator, input_fn, max_steps=8)


def test_dropout_draws_the_cpus_numbers(tmp_path):
    def make(folder):
        return regression.estimator(folder, lambda x: tf.nn.dropout(x, rate=0.5), loop=4)

    assert_matches_the_cpu(tmp_path, make, max_steps=6)


ADVANCES = {
    "by three": lambda step, _: step.assign_add(3),
    "now and then": lambda step, runs: step.assign(tf.where(runs % 3 > 1, step + 1, step)),
    "by a number that it computes": lambda step, runs: step.assign_add(runs % 4),
}


@pytest.mark.parametrize("name", ADVANCES)
def test_it_stops_where_the_cpu_does_however_the_step_advances(tmp_path, name):
    def optimize(loss):
        runs = tf.get_variable("runs", [], tf.int64, tf.zeros_initializer(), trainable=False)
        update = CrossShardOptimizer(tf.train.GradientDescentOptimizer(0.1)).minimize(loss)
        with tf.control_dependencies([update]):
            return ADVANCES[name](tf.train.get_global_step(), runs.assign_add(1) + 0)

    def net(features, mode):  # Its numbers depend on the runs since the step last moved.
        return toy.mlp(tf.nn.dropout(features, rate=0.5), mode)

    def make(folder):
        model_fn, config = toy.classifier(net, optimize), {"tf_random_seed": 1}
        return toy.estimator(folder, model_fn, shards=2, loop=100, config=config)

    assert_matches_the_cpu(tmp_path, make, toy.forever, max_steps=10)


def test_a_nan_loss_is_reported_at_its_step_although_it_is_seen_late(tmp_path):
    def extra(loss, **_):
        is_due = tf.equal(tf.train.get_global_step().read_value(), 4)
        with tf.control_dependencies([is_due]):
            return {"train_op": toy.momentum(loss + 0), "loss": tf.where(is_due, np.nan, loss)}

    def model_fn(features, labels, mode, params):
        loss = tf.losses.sparse_softmax_cross_entropy(labels, toy.mlp(features, mode))
        return TPUEstimatorSpec(mode, **extra(loss))

    with pytest.raises(NanError, match="The loss is NaN at step 5,"):
        toy.estimator(tmp_path, model_fn, shards=2, loop=100).train(toy.forever, max_steps=50)
    assert toy.estimator(tmp_path).get_variable_value("global_step") == 0


def test_batch_norm_keeps_each_replicas_own_statistics(tmp_path):
    def net(features, mode):
        mean = tf.get_variable("mean", initializer=tf.zeros([4]), trainable=False)
        with tf.control_dependencies([mean.assign(0.5 * mean + tf.reduce_mean(features, 0))]):
            return toy.mlp(features - mean.read_value(), mode)

    def make(folder):
        return toy.estimator(folder, toy.classifier(net), shards=2)

    assert_matches_the_cpu(tmp_path, make, toy.forever, max_steps=7)


def test_a_slice_of_a_table_is_trained_as_on_the_cpu(tmp_path):
    """As BERT's positions are. For a TPU, the gradient is an op that only XLA has."""

    def add_positions(x):
        table = tf.get_variable("positions", initializer=regression.X[:20])
        return x + tf.pad(tf.slice(table, [3, 28], [x.shape[0], -1]), [[0, 0], [0, 28]])

    make = lambda folder: regression.estimator(folder, add_positions)  # noqa: E731
    assert_matches_the_cpu(tmp_path, make, max_steps=3)


def test_a_variable_of_the_inputs_reaches_the_replicas(tmp_path):
    def input_fn(params):
        tf.get_variable("scale", initializer=0.5, trainable=False)
        return regression.input_fn(params)

    def scaled(x):
        with tf.variable_scope("", reuse=True):
            return x * tf.get_variable("scale")

    make = lambda folder: regression.estimator(folder, scaled)  # noqa: E731
    assert_matches_the_cpu(tmp_path, make, input_fn, max_steps=3)


def test_evaluation_and_prediction_give_the_cpus_results(folder):
    def results():
        estimator = toy.estimator(folder, shards=2)
        return estimator.evaluate(toy.once), [
            each["logits"] for each in estimator.predict(toy.once)
        ]

    scores, logits = results()
    with toy.on_the_cpu():
        expected_scores, expected_logits = results()
    assert scores == pytest.approx(expected_scores)
    np.testing.assert_allclose(logits, expected_logits, atol=1e-6)
