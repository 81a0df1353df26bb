"""A step whose elementwise ops XLA compiles computes what a Session does."""

import collections
import random

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer.common import tf_internals
from tpu_trainer.engine.cpu import fusion
from tpu_trainer.engine.ir import function_writer, graph_reader
from tpu_trainer.engine.passes import control_deps


@pytest.fixture
def eagerly_fused(monkeypatch):
    toy.fuse_everything(monkeypatch)


def train(folder, model_fn, steps=4, **more):
    """Returns the estimator, and the function behind each of a step's calls into XLA."""
    with toy.executed_nodes() as nodes:
        trained = toy.estimator(folder, model_fn, **more).train(toy.forever, steps=steps)
    return trained, toy.compiled_calls({node.name: node for node in nodes}.values())


def fused(results):
    graph = results[0].graph
    program = graph_reader.read_graph(results)
    control_deps.order(program)

    def shape_of(ref):
        shape = graph_reader.shape_in(graph, ref)
        return tuple(shape.as_list()) if shape.is_fully_defined() else None

    return fusion.fuse(program, shape_of, 0, {node.name for node in program.nodes}, program.results)


def run(program):
    with tf_internals.eager():
        return [each.numpy() for each in function_writer.lift(program).run({})]


def unfoldable(values):
    """Grappler would compute a function of constants beforehand, and XLA would never run."""
    return tf.random.shuffle(np.stack([values, values]))[0]


def gelu(x):
    return x * 0.5 * (1 + tf.tanh(0.79788 * (x + 0.044715 * tf.pow(x, 3))))


def layer_norm(x):
    return tf.nn.batch_normalization(x, *tf.nn.moments(x, [-1], keep_dims=True), 0, 1, 1e-2)


UNARY = [
    *(tf.tanh, tf.sigmoid, tf.nn.relu, tf.nn.softmax, tf.abs, tf.negative, gelu, layer_norm),
    *(tf.transpose, tf.stop_gradient, tf.sin, tf.nn.leaky_relu, tf.nn.elu, tf.math.erf),
    lambda x: x * tf.reduce_mean(x),
    lambda x: x - tf.reduce_max(x, 0),
    lambda x: tf.reshape(tf.reshape(x, [-1]) * 0.5, [6, 6]),
    lambda x: tf.tile(tf.reduce_sum(x, 1, True), [1, 6]) / 6,
]
BINARY = [
    *(tf.add, tf.subtract, tf.multiply, tf.math.squared_difference),
    lambda a, b: tf.matmul(a, b) / 6,
    lambda a, b: tf.where(a > 0.123, a, b),
    lambda a, b: a / (1 + tf.square(b)),
    lambda a, b: tf.nn.bias_add(a, b[0]),
    lambda a, b: tf.tuple([a, b])[0],
]


@pytest.mark.parametrize("seed", range(12))
def test_a_random_graph_and_its_gradients_match_a_session(eagerly_fused, seed):
    rng = random.Random(seed)
    with tf.Graph().as_default(), tf.Session() as session:
        inputs = [unfoldable(x) for x in np.random.RandomState(seed).randn(3, 6, 6).astype("f")]
        pool = list(inputs)
        for _ in range(25):
            operands = rng.choices(pool[-6:], k=rng.randint(1, 2))
            with tf.control_dependencies(rng.sample(pool, rng.random() < 0.2)):
                pool.append(rng.choice(UNARY if len(operands) == 1 else BINARY)(*operands))
        loss = tf.add_n([tf.reduce_mean(tf.tanh(each)) for each in (*inputs, *pool[-4:])])
        gradients = tf.gradients(loss, inputs, gate_gradients=seed % 2)
        results = [loss, *rng.sample(pool, 2), *gradients]
        expected = session.run(results)
    program = fused(results)
    assert any(node.op == "PartitionedCall" for node in program.nodes)
    for actual, wanted in zip(run(program), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-3, 1e-5)


def test_nan_and_infinity_come_through(eagerly_fused):
    with tf.Graph().as_default(), tf.Session() as session:
        x = unfoldable(np.float32([np.nan, np.inf, -np.inf, 0, 1] * 8)) * 1.5
        ways = tf.nn.relu, tf.tanh, tf.sqrt, tf.sigmoid, tf.reduce_sum, tf.log
        results = [way(x) + 1 for way in (*ways, lambda x: x * 0, lambda x: x - x, lambda x: x / x)]
        ways = tf.nn.relu6, tf.nn.leaky_relu, tf.nn.elu, tf.nn.softplus
        results += [way(x) + 1 for way in ways]
        results += [way(tf.ones([40]) * 2, x) + 1 for way in (tf.maximum, tf.minimum)]
        expected = session.run(results)
        # A Session is no guide here: oneDNN's softmax for AVX-512 turns some of these into zeros.
        results.append(tf.nn.softmax(x) + 1)
        expected.append(np.full(40, np.nan))
    for actual, wanted in zip(run(fused(results)), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-6)


def test_an_epsilon_is_not_folded_away(eagerly_fused):
    with tf.Graph().as_default():
        rest = 1 - tf.sigmoid(unfoldable(np.full(40, 50, "f")))
        program = fused([tf.log(rest + 1e-8) + rest])
    assert any(node.op == "PartitionedCall" for node in program.nodes)
    np.testing.assert_allclose(run(program)[0], np.log(1e-8), 1e-6)


def test_what_xla_refuses_stays_outside(eagerly_fused):
    with tf.Graph().as_default():
        x = tf.raw_ops.Cast(x=unfoldable(np.arange(40, dtype="i")), DstT=tf.float32, Truncate=True)
        program = fused([x * 2 + 1])
    np.testing.assert_array_equal(run(program)[0], np.arange(40) * 2 + 1)


def test_a_gradient_recomputes_an_activation_from_its_input(eagerly_fused):
    with tf.Graph().as_default():
        x = tf.sin(tf.constant(np.ones([8, 8], "f")))
        y = tf.matmul(gelu(x), x)
        program = fused(tf.gradients(tf.matmul(y, y), x))
    forward = next(node for node in program.nodes if node.op == "PartitionedCall")
    assert len(forward.outputs) == 1


def deep(features, mode):
    x = features @ toy.weight("in", [4, 8])
    for layer in range(5):
        x = layer_norm(x + gelu(x @ toy.weight(f"kernel_{layer}", [8, 8])))
    return x @ toy.weight("out", [8, 2])


def handwritten_rmsprop(loss):
    step, variables = tf.train.get_global_step(), tf.trainable_variables()
    rate, writes = 0.01 / tf.cast(step + 1, tf.float32), []
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 1.0)
    for variable, gradient in zip(variables, gradients, strict=True):
        slot = tf.Variable(tf.ones_like(variable), False, name=f"{variable.op.name}/square")
        square = 0.9 * slot + 0.1 * tf.square(gradient)
        writes += slot.assign(square), variable.assign(variable - rate * gradient / tf.sqrt(square))
    with tf.control_dependencies(writes):
        return step.assign_add(1)


def test_layers_and_updates_that_are_alike_share_a_function(tmp_path, eagerly_fused):
    model_fn = toy.classifier(deep, handwritten_rmsprop)
    trained, calls = train(tmp_path, model_fn)
    repeats = sorted(collections.Counter(calls).values(), reverse=True)
    assert repeats[0] == 7 and repeats[1] >= 4 and repeats[2] >= 3  # Updates, forward, backward.
    toy.assert_same_weights(trained, toy.train_in_a_session(model_fn, 4))


@pytest.mark.parametrize("shards", [None, 2])
def test_looking_inside_the_clusters_changes_no_bit(tmp_path, eagerly_fused, shards):
    class Look(tf.train.SessionRunHook):
        def begin(self):
            ops = tf.get_default_graph().get_operations()
            self.wanted = [
                op.outputs[0] for op in ops if op.type == "Mul" and "batchnorm" in op.name
            ]
            self.wanted += [each * 2 for each in self.wanted]

        def before_run(self, context):
            return tf.train.SessionRunArgs(self.wanted)

        def after_run(self, context, values):
            half = len(values.results) // 2
            for single, double in zip(values.results[:half], values.results[half:], strict=True):
                np.testing.assert_array_equal(single * 2, double)

    unseen, calls = train(tmp_path / "unseen", toy.classifier(deep), shards=shards)
    with toy.executed_nodes() as nodes:
        seen = toy.estimator(tmp_path / "seen", toy.classifier(deep), shards=shards)
        seen.train(toy.forever, [Look()], steps=4)
    assert set(toy.compiled_calls(nodes)) == set(calls) != set()
    toy.assert_same_weights(seen, unseen, 0)


def test_replicas_fuse_between_their_collectives(tmp_path, eagerly_fused):
    trained, calls = train(tmp_path, toy.classifier(deep), shards=2)
    assert calls
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(deep), 4), 1e-4)


def test_a_keras_variable_is_read_in_program_order(tmp_path, eagerly_fused):
    """Fusing the two uses of `x` would put the second read ahead of the write."""

    class Counter(keras.layers.Layer):
        def build(self, _):
            self.count = self.add_weight([], "zeros", trainable=False, name="count")

        def call(self, x):
            early = tf.tanh(x * 2 + self.count)
            self.count.assign(self.count + 1 + 0 * tf.reduce_max(early))
            seen.append(tf.reduce_mean(early * 0 + self.count))
            return early

    def net(features, mode):
        return toy.mlp(Counter()(features), mode)

    def report(**_):
        return {"host_call": (toy.recorder(values), [seen[-1][None]])}

    seen, values = [], []
    _, calls = train(tmp_path, toy.classifier(net, extra=report), shards=1)
    assert calls and np.ravel(values).tolist() == [1, 2, 3, 4]


def test_an_assertion_still_comes_before_the_update(tmp_path, eagerly_fused):
    def net(features, mode):
        check = tf.assert_less(tf.train.get_global_step(), tf.constant(2, tf.int64), ["too late"])
        with tf.control_dependencies([check]):
            scaled = features * 2
        return toy.mlp(tf.tanh(scaled + 1), mode)

    with pytest.raises(tf.errors.InvalidArgumentError, match="too late"):
        train(tmp_path, toy.classifier(net))


@pytest.mark.parametrize("narrow", [tf.float16, tf.bfloat16])
def test_a_casts_rounding_is_kept(tmp_path, eagerly_fused, narrow):
    def net(features, mode):
        rounded = tf.cast(tf.cast(features * 3, narrow), tf.float32)
        return toy.mlp(tf.tanh((features * 3 - rounded) * 1000), mode)

    trained, calls = train(tmp_path, toy.classifier(net), 3)
    assert calls
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(net), 3), 1e-4)


def large(features, mode):
    x = gelu(gelu(tf.einsum("bi,ij->bj", features, toy.weight("in", [4, 40_000]))))
    x = tf.reduce_mean(tf.reshape(x, [16, -1, 4]), 1)
    return toy.mlp(tf.cond(x[0, 0] > 0, lambda: x, lambda: -x), mode)


@pytest.mark.parametrize(
    ("net", "variable", "is_fused"),
    [(large, None, True), (deep, None, False), (large, "TF_XLA_FLAGS", False)],
)
def test_only_large_clusters_are_fused_unless_the_user_decides(
    tmp_path, monkeypatch, net, variable, is_fused
):
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "2")  # A dataset would hide the step's nodes.
    if variable:
        monkeypatch.setenv(variable, "--tf_xla_auto_jit=0")
    assert bool(train(tmp_path, toy.classifier(net), 1)[1]) == is_fused
