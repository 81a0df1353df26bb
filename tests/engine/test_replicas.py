"""Any number of replicas and any loop length give the same weights."""

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer import (
    CrossShardOptimizer,
    InputPipelineConfig,
    TPUEstimatorSpec,
    UsageError,
    devices,
)


@pytest.fixture(scope="module")
def reference():
    return toy.train_in_a_session(toy.classifier(), steps=13)


@pytest.mark.parametrize("shards", [None, 1, 2, 8])
def test_replicas_match_a_session_at_the_same_global_batch(tmp_path, reference, shards):
    trained = toy.estimator(tmp_path, shards=shards).train(toy.forever, steps=13)
    toy.assert_same_weights(trained, reference)


@pytest.mark.parametrize("shards", [1, 4])
def test_weights_do_not_depend_on_the_loop_length(tmp_path, shards):
    def net(features, mode):
        return toy.mlp(tf.nn.dropout(features, rate=0.25), mode)

    first, *others = (
        toy.estimator(
            tmp_path / str(loop), toy.classifier(net), shards=shards, loop=loop,
            config={"tf_random_seed": 1},
        ).train(toy.forever, max_steps=13)
        for loop in (1, 5, 1000, "1s")
    )  # fmt: skip
    assert first.get_variable_value("global_step") == 13
    for other in others:
        toy.assert_same_weights(other, first, tolerance=0)


@pytest.mark.runs_on("CPU")
@pytest.mark.parametrize(
    ("shards", "count", "each"), [(None, 4, 1), (8, 4, 2), (5, 1, 5), (6, 3, 2)]
)
def test_replicas_spread_over_the_devices(shards, count, each):
    placement = devices.tpu_or_fallback(None, shards)
    assert (len(placement.devices), placement.replicas_per_device) == (count, each)


def test_tensorflows_own_cross_shard_optimizer_sums_over_every_shard(tmp_path, reference):
    def optimize(loss):
        optimizer = tf.tpu.CrossShardOptimizer(tf.train.MomentumOptimizer(0.1, 0.9))
        return optimizer.minimize(loss, tf.train.get_global_step())

    trained = toy.estimator(tmp_path, toy.classifier(optimize=optimize), shards=4)
    toy.assert_same_weights(trained.train(toy.forever, steps=13), reference)


def plain_momentum(loss):
    return tf.train.MomentumOptimizer(0.1, 0.9).minimize(loss, tf.train.get_global_step())


def test_a_step_that_sums_nothing_is_refused(tmp_path):
    estimator = toy.estimator(tmp_path, toy.classifier(optimize=plain_momentum), shards=2)
    with pytest.raises(UsageError, match=r"sums nothing.*CrossShardOptimizer"):
        estimator.train(toy.forever, steps=1)


def mirrored(folder, optimize):
    config = {"train_distribute": tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])}
    return toy.estimator(folder, toy.classifier(optimize=optimize), batch=8, config=config)


def test_train_distribute_gets_its_sums_added(tmp_path, reference):
    toy.assert_same_weights(
        mirrored(tmp_path, plain_momentum).train(toy.forever, steps=13), reference
    )


def keras_loss_alone(optimizer):
    def model_fn(features, labels, mode, params):
        loss = keras.losses.SparseCategoricalCrossentropy(True)(labels, toy.mlp(features, mode))
        return TPUEstimatorSpec(mode, loss=loss, train_op=optimizer(loss))

    return model_fn


def keras_descent(loss):
    weights = tf.trainable_variables()
    keras.optimizers.SGD(0.1).apply(tf.gradients(loss, weights), weights)
    return tf.no_op()


def tf1_descent(loss):
    return tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())


def wrapped(optimizer):
    return lambda loss: CrossShardOptimizer(optimizer()).minimize(loss, tf.train.get_global_step())


def gathered(features, labels, mode, params):
    """Each replica keeps another number of rows, and all then score all that were kept."""
    context, keeps = tf.distribute.get_replica_context(), features[:, 0] > -0.5
    logits = context.all_gather(tf.boolean_mask(toy.mlp(features, mode), keeps), 0)
    loss = tf.reduce_mean(tf.square(logits))
    return TPUEstimatorSpec(mode, loss=loss, train_op=tf1_descent(loss))


ONE_STEP_ON_ANY_REPLICAS = {
    "Keras's loss and optimizer": keras_loss_alone(keras_descent),
    "Keras's loss and TF1's optimizer": keras_loss_alone(tf1_descent),
    "a wrapped Keras optimizer": toy.classifier(optimize=wrapped(keras.optimizers.SGD)),
    "a wrapped TF1 optimizer": toy.classifier(),
    "all_gather": gathered,
}


@pytest.mark.parametrize("name", ONE_STEP_ON_ANY_REPLICAS)
def test_train_distribute_steps_as_one_device_would_with_both_batches(tmp_path, name):
    model_fn = ONE_STEP_ON_ANY_REPLICAS[name]
    config = {"train_distribute": tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])}
    two = toy.estimator(tmp_path / "two", model_fn, batch=8, config=config)
    one = toy.estimator(tmp_path / "one", model_fn)
    toy.assert_same_weights(two.train(toy.forever, steps=3), one.train(toy.forever, steps=3))


def test_with_broadcast_the_host_gets_replica_zeros_outputs_alone(tmp_path):
    seen = []

    def extra(mode, labels, loss, **_):
        def metrics(labels):
            return {"rows": tf.metrics.true_positives(labels >= 0, labels >= 0)}

        return {
            "host_call": (toy.recorder(seen), [labels, loss]),
            "eval_metrics": (metrics, [labels]),
        }

    broadcast = {"per_host_input_for_training": InputPipelineConfig.BROADCAST}
    estimator = toy.estimator(tmp_path, toy.classifier(extra=extra), shards=2, tpu=broadcast)
    estimator.train(toy.forever, steps=1)
    assert [seen[0][0].tolist(), np.shape(seen[0][1])] == [toy.Y[:16].tolist(), ()]
    assert estimator.evaluate(toy.once)["rows"] == len(toy.Y)


def test_train_distribute_refuses_handwritten_updates(tmp_path):
    def optimize(loss):
        weights = tf.trainable_variables()
        updates = [
            w.assign_sub(g) for w, g in zip(weights, tf.gradients(loss, weights), strict=True)
        ]
        return tf.group(updates, tf.train.get_global_step().assign_add(1))

    with pytest.raises(UsageError, match="apply_gradients"):
        mirrored(tmp_path, optimize).train(toy.forever, steps=1)


def test_accumulation_with_its_sum_in_a_cond(tmp_path):
    def optimize(loss):
        step, weights = tf.train.get_global_step(), tf.trainable_variables()
        optimizer = CrossShardOptimizer(tf.train.GradientDescentOptimizer(0.1))
        totals = [tf.Variable(tf.zeros(w.shape), trainable=False) for w in weights]
        gradients = [gradient for gradient, _ in optimizer.compute_gradients(loss)]
        sums = [total.assign_add(g) + 0 for total, g in zip(totals, gradients, strict=True)]

        def apply():
            with tf.control_dependencies(
                [optimizer.apply_gradients(zip(sums, weights, strict=True))]
            ):
                return tf.group([total.assign(tf.zeros(total.shape)) for total in totals])

        with tf.control_dependencies(sums):
            applied = tf.cond(tf.equal(step % 3, 2), apply, tf.no_op)
        with tf.control_dependencies([applied]):
            return step.assign_add(1)

    model_fn = toy.classifier(optimize=optimize)
    trained = toy.estimator(tmp_path, model_fn, shards=4).train(toy.forever, steps=9)
    toy.assert_same_weights(trained, toy.train_in_a_session(model_fn, steps=9))


def summing_in_a_loop(folder):
    def optimize(loss):
        body = lambda i, x: (i + 1, tf.tpu.cross_replica_sum(x))  # noqa: E731
        _, total = tf.while_loop(lambda i, _: i < 2, body, (0, 0.25), name="my_loop")
        return toy.momentum(loss * total)

    return toy.estimator(folder, toy.classifier(optimize=optimize), shards=2)


def test_a_sum_in_a_while_loop(tmp_path, reference):
    toy.assert_same_weights(summing_in_a_loop(tmp_path).train(toy.forever, steps=13), reference)


def test_sums_within_groups(tmp_path):
    seen = []

    def extra(features, **_):
        total = tf.tpu.cross_replica_sum(features, [[0, 3], [2, 1]])
        return {"host_call": (toy.recorder(seen), [total])}

    toy.estimator(tmp_path, toy.classifier(extra=extra), shards=4, batch=4).train(
        toy.forever, steps=1
    )
    outer, inner = toy.X[0] + toy.X[3], toy.X[1] + toy.X[2]
    np.testing.assert_allclose(seen[0][0], [outer, inner, inner, outer])


def test_replica_0s_statistics_are_the_models(tmp_path):
    seen = []

    def extra(mode, features, **_):
        latest = tf.get_variable("latest", [4], trainable=False)
        if mode == "train":
            return {"host_call": (lambda _: None, [latest.assign(features[0]) + 0])}
        return {"host_call": (toy.recorder(seen), [latest[None]])}

    estimator = toy.estimator(tmp_path, toy.classifier(extra=extra), shards=4)
    estimator.train(toy.forever, steps=1).evaluate(toy.once, steps=1)
    np.testing.assert_array_equal(seen[0][0], [toy.X[0]] * 4)
