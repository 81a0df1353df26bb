"""A step that computes only the position in use gives what the whole step gives."""

import collections
import inspect
import math
import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer.common import tf_internals
from tpu_trainer.engine.cpu import tuning
from tpu_trainer.engine.cpu.slice_pushdown import analysis, narrow, rules
from tpu_trainer.engine.cpu.slice_pushdown.facts import Facts
from tpu_trainer.engine.ir import function_writer, graph_reader
from tpu_trainer.engine.ir.program import Ref


class Network:
    """Random layers, then slices. Sizes repeat, so that a wrong axis gives no error."""

    def __init__(self, seed):
        self.pick, self.numbers = random.Random(seed), np.random.RandomState(seed)
        self.weights = []
        self.made = [self.weight([self.pick.choice([2, 4, 4]) for _ in range(3)])]
        layers = [getattr(self, name) for name in dir(self) if name.startswith("layer_")]
        for layer in [*self.pick.choices(layers, k=self.pick.randint(0, 2)), self.layer_product]:
            self.made.append(layer(self.made[-1]))
        for layer in self.pick.choices(layers, k=self.pick.randint(1, 5)):
            self.made.append(layer(self.made[-1]))
        others = self.pick.choices(self.made, k=self.pick.choice([0, 0, 0, 1, 2]))
        pieces = [self.one_position(each) for each in [self.made[-1], *others]]
        loss = tf.add_n([tf.reduce_sum(each * self.weight(each.shape)) for each in pieces])
        watched = self.pick.choices([*self.made, *pieces], k=self.pick.choice([0, 0, 0, 1]))
        gradients = tf.gradients(loss, [*self.weights, *watched]) if seed % 4 else [loss]
        self.wanted = [loss, *watched, *(-each for each in gradients if each is not None)]

    def weight(self, shape):
        self.weights.append(tf.constant(self.numbers.standard_normal(tuple(shape)) / 2, tf.float32))
        return self.weights[-1]

    def axis_of(self, x):
        return self.pick.randrange(-x.shape.rank, x.shape.rank)

    def one_position(self, x):
        axis = self.axis_of(x) % x.shape.rank
        at = self.pick.randrange(x.shape[axis])
        how = self.pick.choice([at, at - x.shape[axis], slice(at, at + 1)])
        return x[(slice(None),) * axis + (how,)]

    def beside(self, x):
        """An earlier tensor of the same shape, or a weight that broadcasts."""
        if self.pick.random() < 0.5:
            return self.pick.choice([x, *(each for each in self.made if each.shape == x.shape)])
        shape = [self.pick.choice([size, size, 1]) for size in x.shape]
        return self.weight(shape[self.pick.randint(0, len(shape)) :])

    def layer_product(self, x):
        flip_x, flip_weight = self.pick.choices([False, True], k=2)
        batch = [self.pick.choice([size, 1]) for size in x.shape[:-2]]
        sides = [x.shape[-2 if flip_x else -1], 4][:: -1 if flip_weight else 1]
        return tf.matmul(x, self.weight([*batch, *sides]), flip_x, flip_weight)

    def layer_attention(self, x):
        return tf.nn.softmax(tf.matmul(x, x, transpose_b=True)) @ x

    def layer_einsum(self, x):
        letters = "abcdefgh"[: x.shape.rank]
        summed = self.pick.choice(letters)
        equation = f"{letters},{summed}z->{letters.replace(summed, 'z')[::-1]}"
        return tf.einsum(equation, x, self.weight([x.shape[letters.index(summed)], 4]))

    def layer_bias(self, x):
        if x.shape.rank == 4 and self.pick.random() < 0.5:
            return tf.nn.bias_add(x, self.weight(x.shape[1:2]), "NCHW")
        return tf.nn.bias_add(x, self.weight(x.shape[-1:]))

    def layer_activation(self, x):
        nn = tf.nn
        plain = tf.tanh, tf.sigmoid, tf.erf, tf.abs, tf.square, tf.negative, tf.sin, nn.softplus
        others = nn.relu, nn.relu6, nn.elu, nn.leaky_relu, nn.softmax, lambda x: tf.tanh(x) ** 3
        on_positives = tf.sqrt, tf.rsqrt, tf.log, tf.log1p, tf.reciprocal
        function = self.pick.choice([*plain, *others, *on_positives])
        return function(1 + x * x if function in on_positives else x)

    def layer_arithmetic(self, x):
        pair = [x, self.beside(x)]
        first, second = self.pick.sample(pair, 2)
        if self.pick.random() < 0.2:
            return first / (1 + second * second)
        functions = tf.add, tf.subtract, tf.multiply, tf.maximum, tf.squared_difference
        return self.pick.choice(functions)(first, second)

    def layer_choice(self, x):
        if self.pick.random() < 0.3:
            rows = self.numbers.rand(*x.shape[: self.pick.choice([1, None])]) < 0.5
            return tf.where(rows, x, tf.tanh(x))
        return tf.where_v2(self.beside(x) > 0, x, self.pick.choice([0, 1, self.beside(x)]))

    def layer_centring(self, x):
        reduce = self.pick.choice([tf.reduce_mean, tf.reduce_sum, tf.reduce_max])
        axis = self.axis_of(x)
        if self.pick.random() < 0.5:
            return x - reduce(x, axis, keepdims=True)
        return x - tf.broadcast_to(tf.expand_dims(reduce(x, axis), axis), x.shape)

    def layer_zeros_around(self, x):
        piece = self.one_position(x)
        (spread,) = tf.gradients(piece, x, piece)
        return self.pick.choice([self.layer_centring, self.layer_choice, tf.identity])(spread)

    def layer_reshape(self, x):
        shape, left = [], x.shape.num_elements()
        for _ in range(self.pick.randint(1, 3)):
            shape.append(self.pick.choice([n for n in (1, 2, 4, 8, 16) if left % n == 0]))
            left //= shape[-1]
        return tf.squeeze(tf.reshape(x, [*shape, left, 1]), -1)

    def layer_transpose(self, x):
        return tf.transpose(x, self.pick.sample(range(x.shape.rank), x.shape.rank))

    def layer_tile(self, x):
        axis = self.axis_of(x) % x.shape.rank
        return tf.tile(x, [1 + (each == axis) for each in range(x.shape.rank)])


def cut_ops(program, graph):
    cuts = analysis.choose_cuts(program, Facts(program, graph), 1)
    return {node.name: node.op for node in program.nodes if node.name in cuts}


def test_random_networks_and_their_gradients_match_a_session():
    cut = collections.Counter()
    for seed in range(250):
        with tf.Graph().as_default() as graph, tf.Session() as session:
            wanted = Network(seed).wanted
            expected = session.run(wanted)
        program = graph_reader.read_graph(wanted)
        cut.update(set(cut_ops(program, graph).values()))
        narrow(program, graph, 1)
        with tf_internals.eager():
            actual = function_writer.lift(program).run({})
        rounding = 1e-4 * max(1, *(np.abs(each).max() for each in expected[1:]))
        for got, right in zip(actual, expected, strict=True):
            np.testing.assert_allclose(got, right, 1e-4, rounding, err_msg=str(seed), strict=True)
    kinds = "MatMul BatchMatMulV2 Einsum Softmax Sum Mean Tile BroadcastTo Transpose BiasAddGrad"
    assert all(cut[op] >= 2 for op in [*kinds.split(), "Select", "SelectV2", "AddN"]), cut


@pytest.mark.parametrize("op", [op for op, zeroing in rules._ELEMENTWISE.items() if zeroing])
def test_an_op_gives_zero_when_its_rule_says_so(op):
    count, function = len(tf_internals.op_def(op).input_arg), getattr(tf.raw_ops, op)
    for zeros in rules._ELEMENTWISE[op]:
        operands = [[[0.0, 0.0] if n in zeros else [2.0, -3.0]] for n in range(count)]
        if op.startswith("Select"):
            operands[0] = [[True, False]]
        if op == "BiasAdd":
            operands[1] = operands[1][0]
        arguments = dict(zip(inspect.signature(function).parameters, operands, strict=False))
        with tf_internals.eager():
            assert (
                not function(**arguments, **{"DstT": tf.half} if op == "Cast" else {}).numpy().any()
            )


def test_a_slice_is_understood_whatever_its_masks():
    pick, found = random.Random(0), 0
    masks = "begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"
    for _ in range(1500):
        shape = pick.choices([1, 2, 2, 3], k=3)
        values, count = np.arange(math.prod(shape)).reshape(shape), pick.randint(1, 3)
        bounds = [pick.choices(each, k=count) for each in (range(-3, 3), range(-2, 4), [1, 1, -1])]
        chosen = {mask: pick.randrange(2**count) for mask in masks if pick.random() < 0.5}
        try:
            with tf_internals.eager():
                expected = tf.strided_slice(values, *bounds, **chosen).numpy()
        except tf.errors.InvalidArgumentError:
            continue
        with tf.Graph().as_default() as graph:
            program = graph_reader.read_graph([tf.strided_slice(values, *bounds, **chosen)])
        if part := rules.part_sliced(Facts(program, graph), program.nodes[-1], 1):
            found += 1
            picked = values.reshape(-1, part.length, part.inner)[:, part.position]
            assert picked.ravel().tolist() == expected.ravel().tolist(), (shape, bounds, chosen)
    assert found > 50


def test_a_fed_setting_is_not_taken_for_its_default():
    with tf.Graph().as_default() as graph:
        begin = tf.constant([0])
        row = tf.strided_slice(tf.eye(3) @ tf.eye(3), begin, [1], [1], shrink_axis_mask=1) + 1
    assert cut_ops(graph_reader.read_graph([row]), graph)
    assert not cut_ops(graph_reader.read_graph([row], fed={Ref.of(begin)}), graph)


def test_a_mean_still_counts_the_zeros():
    with tf.Graph().as_default() as graph:
        rows = tf.ones([4, 2])
        (spread,) = tf.gradients(rows[1], rows)
        program = graph_reader.read_graph([-tf.reduce_mean(spread @ tf.eye(2), 0)])
    assert narrow(program, graph, 1)
    with tf_internals.eager():
        assert function_writer.lift(program).run({})[0].numpy().tolist() == [-0.25, -0.25]


def test_a_check_still_sees_every_position():
    with tf.Graph().as_default() as graph:
        checked = tf.check_numerics(tf.constant([[1.0, 1], [1, np.nan]]), "in a dropped row")
        program = graph_reader.read_graph([(checked @ tf.eye(2))[0] + 1])
    assert narrow(program, graph, 1)
    with tf_internals.eager(), pytest.raises(tf.errors.InvalidArgumentError, match="dropped row"):
        function_writer.lift(program).run({})


def encoder(features, mode, rate=0.0):
    """One attention layer over 4 positions, of which the first is classified."""

    def dense(x, name, units=6):
        product = x @ toy.weight(name, [x.shape[-1], units])
        return tf.nn.bias_add(product, toy.weight(f"{name}_bias", [units]))

    rows = dense(tf.reshape(features, [-1, 1]), "embedding")
    q, k, v = (tf.reshape(dense(rows, name), [-1, 4, 6]) for name in "qkv")
    attention = tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 3, name="attention")
    mixed = tf.reshape(tf.nn.dropout(attention, rate=rate, seed=1) @ v, [-1, 6])
    rows += tf.tanh(dense(mixed, "out"))
    rows = tf.nn.batch_normalization(rows, *tf.nn.moments(rows, [1], keep_dims=True), 0, 1, 1e-3)
    return dense(tf.reshape(rows, [-1, 4, 6])[:, 0], "head", 2)


@pytest.fixture
def cut_in_training(monkeypatch):
    names, choose = set(), analysis.choose_cuts

    def watched(*arguments):
        names.update(cuts := choose(*arguments))
        return cuts

    monkeypatch.setattr(tuning, "LEAST_SLICED_ELEMENTS", 1)
    monkeypatch.setattr(analysis, "choose_cuts", watched)
    return names


@pytest.mark.parametrize(("shards", "rate", "fused"), [(None, 0.5, 0), (None, 0, 1), (2, 0, 0)])
def test_an_encoder_trains_as_in_a_session(
    tmp_path, monkeypatch, cut_in_training, shards, rate, fused
):
    if fused:
        toy.fuse_everything(monkeypatch)
    model_fn = toy.classifier(lambda features, mode: encoder(features, mode, rate))
    with toy.executed_nodes() as nodes:
        trained = toy.estimator(tmp_path, model_fn, shards=shards).train(toy.forever, steps=6)
    assert "attention" in cut_in_training and any("/narrowed/" in node.name for node in nodes)
    assert bool(toy.compiled_calls(nodes)) == bool(fused)
    toy.assert_same_weights(trained, toy.train_in_a_session(model_fn, 6))


def test_a_hook_gets_every_position_of_what_it_asks_for(tmp_path, cut_in_training):
    class Watch(tf.train.SessionRunHook):
        def before_run(self, context):
            return tf.train.SessionRunArgs("attention:0")

        def after_run(self, context, values):
            seen.append(values.results)

    seen, model_fn = [], toy.classifier(encoder)
    trained = toy.estimator(tmp_path, model_fn).train(toy.forever, [Watch()], steps=3)
    assert cut_in_training
    np.testing.assert_allclose(np.sum(seen, -1), np.ones([3, 16, 4]), 1e-5)
    toy.assert_same_weights(trained, toy.train_in_a_session(model_fn, 3))
