"""Spelling out a gradient's padding changes no result."""

import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer.engine.cpu import conv_padding


def helped(convolve, images, filters, **options):
    """The types of the gradients that would be rewritten."""
    with tf.Graph().as_default() as graph:
        operands = [tf.placeholder(tf.float32, shape) for shape in (images, filters)]
        tf.gradients(convolve(*operands, **{"strides": 1, "padding": "SAME"} | options), operands)
    return {op.type for op in graph.get_operations() if conv_padding.padding_to_spell_out(op)}


FILTER, INPUT = "Conv2DBackpropFilter", "Conv2DBackpropInput"


@pytest.mark.parametrize(
    ("images", "filters", "options", "expected"),
    [
        ([8, 3, 3, 16], [3, 3, 16, 4], {}, set()),
        ([8, 2, 9, 16], [3, 3, 16, 4], {}, {FILTER}),
        ([8, 1, 99, 16], [1, 13, 16, 4], {}, set()),
        ([8, 50, 64, 1], [4, 64, 1, 4], {"padding": "VALID"}, {FILTER, INPUT}),
        ([None, 1, None, 16], [1, 14, 16, 4], {}, {FILTER}),
        ([None, 1, None, 16], [1, 14, 16, 4], {"strides": 2}, set()),
        ([8, 2, 2, 16], [3, 3, 8, 4], {}, set()),
        ([8, 2, 2, 16], [3, 3, 16, 4], {"dilations": 2}, set()),
        ([8, 2, 2, 2], [3, 3, 2, 4], {"data_format": "NCHW"}, set()),
    ],
)
def test_only_slow_shapes_that_tensorflow_can_take_are_rewritten(
    images, filters, options, expected
):
    assert helped(tf.nn.conv2d, images, filters, **options) == expected


def random_layer(rng, name):
    """A convolution of a slow shape, and the shape of its images."""
    convolve = rng.choice([tf.nn.conv2d, tf.nn.conv2d, tf.nn.depthwise_conv2d, tf.nn.conv3d])
    if convolve is tf.nn.conv3d:
        sizes, spans = ([rng.randint(2, 5) for _ in range(3)] for _ in range(2))
        padding = "SAME"
    elif rng.random() < 0.5:
        sizes, spans = [rng.randint(1, 2), rng.randint(1, 9)], rng.choices([3, 4], k=2)
        padding = "SAME"
    else:
        sizes, spans = [rng.randint(3, 6), rng.randint(16, 24)], [2, rng.randint(14, 16)]
        padding = rng.choice(["SAME", "VALID"])
    strides, channels = [1, *[rng.randint(1, 3)] * len(sizes), 1], rng.randint(1, 6)
    shape = [*spans, channels, rng.randint(1, 3)]

    def layer(images):
        return convolve(images, toy.weight(name, shape) / 4, strides, padding)

    return layer, [*sizes, channels]


def test_random_slow_shapes_train_as_in_a_session(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "2")  # A dataset would hide the step's nodes.
    rng = random.Random(0)
    layers = [random_layer(rng, f"filter_{number}") for number in range(24)]

    def net(features, mode):
        logits = 0
        for number, (layer, shape) in enumerate(layers):
            pixels = tf.matmul(features, toy.weight(f"in_{number}", [4, int(np.prod(shape))]))
            outputs = tf.reshape(tf.tanh(layer(tf.reshape(pixels, [16, *shape]))), [16, -1])
            logits += tf.matmul(outputs, toy.weight(f"out_{number}", [int(outputs.shape[1]), 2]))
        return logits / 20

    with toy.executed_nodes() as nodes:
        trained = toy.estimator(tmp_path, toy.classifier(net)).train(toy.forever, steps=2)
    rewritten = [
        node.op
        for node in nodes
        if node.attr["padding"].s == b"EXPLICIT"
        or (node.op.endswith("3DBackpropFilterV2") and node.attr["padding"].s == b"VALID")
    ]
    assert sum("Filter" in name for name in rewritten) == len(layers)
    assert any("Input" in name for name in rewritten)
    toy.assert_same_weights(trained, toy.train_in_a_session(toy.classifier(net), 2))
