"""A program that is told the TPU's size, and tells `params` but not its `TPUConfig`."""

import pytest
import tensorflow as tf

from support import toy
from tpu_trainer import RunConfig, TPUConfig, TPUEstimator


class Seen(Exception):
    pass


def report_batch(features, labels, params):
    raise Seen(params["batch_size"])


@pytest.mark.parametrize(
    ("num_shards", "params", "replicas", "warning"),
    [
        (None, {"num_shards": 16}, 16, "gives the replicas: 16"),
        (None, {"num_cores": 8}, 8, "gives the replicas: 8"),
        (None, {"num_shards": 1024}, None, "implies 1024 replica(s), but"),
        (None, {"num_shards": None, "num_cores": "all"}, None, None),
        (1, {"num_shards": 4}, 1, None),
    ],
)
def test_params_give_the_replicas(tmp_path, caplog, num_shards, params, replicas, warning):
    config = RunConfig(TPUConfig(num_shards=num_shards), model_dir=tmp_path)
    estimator = TPUEstimator(report_batch, config=config, params=params, train_batch_size=16)
    with toy.on_the_cpu(), pytest.raises(Seen) as raised:
        estimator.train(toy.forever, steps=1)
    assert raised.value.args == (16 // (replicas or len(tf.config.list_logical_devices("CPU"))),)
    assert warning in caplog.text if warning else "params[" not in caplog.text
