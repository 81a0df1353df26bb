"""Draws that are hashed are as good as TensorFlow's, with XLA and without."""

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer.common import tf_internals
from tpu_trainer.engine.cpu import hashed_dropout, tuning
from tpu_trainer.engine.ir import function_writer, graph_reader

SHAPE = 64, 32, 128
# In standard deviations. The keys cannot be seeded; chance passes this once in 10**11 times.
UNLIKELY = 7


@pytest.fixture(scope="module")
def draws():
    """Two ops at each of four steps, as rows."""
    with tf.Graph().as_default():
        tensors = [tf.raw_ops.RandomUniform(shape=SHAPE, dtype=tf.float32) for _ in range(2)]
    program = graph_reader.read_graph(tensors)
    hashed_dropout.replace_with_hashes(
        program, {each.op.name: hashed_dropout.replaceable_shape(each.op) for each in tensors}
    )
    assert "RandomUniform" not in {node.op for node in program.nodes}
    with tf_internals.eager():
        lifted = function_writer.lift(program)
        values = np.array([lifted.run({}) for _ in range(4)], "float64")
    assert values.shape == (4, 2, *SHAPE)
    return values.reshape(8, -1)


def assert_even(counts):
    """Pearson's test."""
    statistic = ((counts - counts.mean()) ** 2).sum() / counts.mean()
    assert abs(statistic - (counts.size - 1)) < UNLIKELY * np.sqrt(2 * counts.size)


def test_high_and_low_bits_are_uniform(draws):
    assert draws.min() >= 0 and draws.max() < 1
    for numbers in (draws * 2**23).astype("int64"):
        assert_even(np.bincount(numbers >> 11, minlength=4096))
        assert_even(np.bincount(numbers % 4096, minlength=4096))


def test_no_place_step_or_op_tells_of_another(draws):
    cells = (draws * 64).astype("int64")
    pairs = [(cells[0], other) for other in cells[1:]]
    pairs += [(cells[0, :-lag], cells[0, lag:]) for lag in (3, 5, *(2**n for n in range(18)))]
    for first, second in pairs:
        assert_even(np.bincount(first * 64 + second, minlength=4096))


def test_only_unseeded_float32_draws_of_known_shape_are_taken():
    with tf.Graph().as_default():
        unknown = tf.placeholder(tf.int32, [2])
        ways = {}, {"seed2": 1}, {"seed": 1}, {"dtype": tf.float64}, {"shape": unknown}
        usual = {"shape": [3, 4], "dtype": tf.float32}
        ops = [tf.raw_ops.RandomUniform(**usual | way).op for way in ways]
    assert list(map(hashed_dropout.replaceable_shape, ops)) == [(3, 4), None, None, None, None]


@pytest.mark.parametrize("shards", [1, 2])
def test_fused_dropout_has_one_new_mask_for_each_step_and_replica(tmp_path, monkeypatch, shards):
    for name in ("LEAST_FUSED_FLOPS", "LEAST_ELEMENTS_PER_OP", "LEAST_HASHED_ELEMENTS"):
        monkeypatch.setattr(tuning, name, 1)
    seen = []

    def with_dropout(**_):
        ones = tf.ones([1, 4000])
        kept = tf.nn.dropout(ones, rate=0.25)
        return {"host_call": (toy.recorder(seen), [kept, *tf.gradients(kept, ones)])}

    trained = toy.estimator(tmp_path, toy.classifier(extra=with_dropout), shards=shards)
    trained.train(toy.forever, steps=2).train(toy.forever, steps=2)
    assert toy.plans_of(trained)[0].tuning.hashed
    kept, gradients = (np.concatenate(each) for each in zip(*seen, strict=True))
    np.testing.assert_allclose(kept, gradients, rtol=1e-6)
    assert len(np.unique(kept, axis=0)) == 4 * shards
    np.testing.assert_allclose((kept == 0).mean(1), 0.25, atol=0.05)
