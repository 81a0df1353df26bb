import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tpu_trainer.estimator.running import graph_text


@pytest.mark.parametrize("seed", range(3))
def test_the_text_is_protobufs_own(seed):
    rng = np.random.RandomState(seed)
    with tf.Graph().as_default() as graph:
        for size in (3, 4096, 10_000, 100):
            tf.constant(rng.randint(256, size=size).astype("uint8"))
            tf.constant(rng.randn(size)) + tf.placeholder(tf.float64)
        tf.constant(["caf\xe9 'quoted'"] * 1000)
    assert graph_text.as_text(graph.as_graph_def()) == str(graph.as_graph_def()).encode()
