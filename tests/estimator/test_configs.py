import random

import pytest

from support.processes import run_python
from tpu_trainer import RunConfig, TPUConfig, TPUEstimator, UnsupportedError, UsageError
from tpu_trainer.estimator.tpu_config import LoopLength


def test_any_loop_length_is_read_exactly_or_refused():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("0123456789smh -.x\n٣", k=rng.randint(0, 4)))
        digits, unit = (text[:-1], text[-1]) if text.endswith(tuple("smh")) else (text, "")
        if digits.isascii() and digits.isdigit() and digits[0] != "0":
            secs = {"": None, "s": 1, "m": 60, "h": 3600}[unit]
            assert LoopLength.parse(text) == (
                (None, int(digits) * secs) if secs else (int(digits), None)
            )
        else:
            with pytest.raises(UsageError, match="iterations_per_loop"):
                LoopLength.parse(text)


def model_fn(features, params):
    raise AssertionError("A mistake in the arguments is found before any tracing.")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: TPUConfig(num_shards=0), UsageError, "num_shards must be positive; received 0"),
        (lambda: TPUConfig(num_cores_per_replica=3), UsageError, "one of .*; received 3"),
        (lambda: TPUConfig(input_partition_dims=[[1, 2]]), UsageError, "needs num_cores_per"),
        (lambda: TPUConfig(experimental_feed_hook=print), UnsupportedError, "feed"),
        (
            lambda: RunConfig(save_checkpoints_steps=1, save_checkpoints_secs=2),
            UsageError,
            "1 and 2",
        ),
        (lambda: RunConfig().replace(color=1), UsageError, "color"),
        (lambda: TPUEstimator(model_fn), UsageError, "RunConfig; received None"),
        (
            lambda: TPUEstimator(lambda features: 0, config=RunConfig()),
            UsageError,
            "must take `params`",
        ),
        (lambda: TPUEstimator(model_fn, "runs[1]", RunConfig()), UsageError, r"runs\[1\]"),
        (
            lambda: TPUEstimator(model_fn, config=RunConfig(), embedding_config_spec=1),
            UnsupportedError,
            "embeddings",
        ),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()


def test_importing_patches_nothing():
    run_python("""
        import sys, tpu_trainer
        assert "tensorflow" not in sys.modules
        from tpu_trainer import *
        import tensorflow as tf, keras
        assert tf.executing_eagerly() and not hasattr(tf, "estimator")
        assert tf.keras.Model is keras.Model
    """)
