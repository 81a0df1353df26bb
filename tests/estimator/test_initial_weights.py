"""Nothing that a program asks for is dropped in silence: its first weights, summaries and saves."""

import numpy as np
import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf
import tf_keras

from support import toy
from tpu_trainer import WarmStartSettings

pytestmark = pytest.mark.runs_on("CPU")


def said(logged, words):
    return " ".join(line for line in logged if words in line)


@pytest.fixture
def pretrained(original):
    return str(original / "model.ckpt-12")


def loading(checkpoint, names):
    def net(features, mode):
        logits = toy.mlp(features, mode)
        tf.train.init_from_checkpoint(checkpoint, {name: name for name in names})
        return logits

    return toy.classifier(net)


def test_a_new_run_counts_the_variables_from_each_checkpoint(tmp_path, pretrained, logged):
    toy.estimator(tmp_path, loading(pretrained, ["hidden"])).train(toy.forever, steps=1)
    assert f"From {pretrained}, 1 of 4 variables: hidden. Untrained, 3 of 4" in said(logged, "From")
    assert not said(logged, "No variable")


def test_a_checkpoint_that_gives_no_variable_is_named(tmp_path, pretrained, logged):
    estimator = toy.estimator(tmp_path, loading(pretrained, [])).train(toy.forever, steps=1)
    assert pretrained in said(logged, "No variable was initialised")
    logged.clear()
    estimator.train(toy.forever, steps=1)
    assert not said(logged, "No variable")


@pytest.mark.parametrize(("pattern", "is_unused"), [("hid.*", False), ("encoder/.*", True)])
def test_so_is_a_warm_start_that_matches_nothing(tmp_path, pretrained, logged, pattern, is_unused):
    settings = WarmStartSettings(pretrained, pattern)
    toy.estimator(tmp_path, warm_start_from=settings).train(toy.forever, steps=1)
    assert bool(said(logged, "No variable was initialised")) == is_unused


@pytest.mark.parametrize("loads", [False, True])
def test_weights_that_tf_keras_loads_in_model_fn_are_said_to_be_lost(tmp_path, logged, loads):
    def net(features, mode):
        layer = tf_keras.layers.Dense(2, name="base")
        logits = layer(features)
        if loads:
            layer.set_weights([np.ones([4, 2]), np.ones([2])])
        return logits

    toy.estimator(tmp_path, toy.classifier(net)).train(toy.forever, steps=1)
    assert ("base/kernel" in said(logged, "is lost")) == loads


@pytest.mark.parametrize("summary", [tf.summary, tf2.summary], ids=["v1", "v2"])
def test_a_summary_with_no_writer_is_warned_of(tmp_path, logged, summary):
    def extra(loss, **_):
        summary.scalar("again", loss)
        return {}

    toy.estimator(tmp_path, toy.classifier(extra=extra)).train(toy.forever, steps=1)
    assert (__file__ in said(logged, "writes nothing")) == (summary is tf2.summary)


@pytest.mark.parametrize("is_run", [False, True])
def test_so_is_one_with_a_writer_that_is_never_run(tmp_path, logged, is_run):
    def summarize(loss):
        with tf2.summary.create_file_writer(str(tmp_path / "own")).as_default():
            tf2.summary.scalar("again", loss[0], step=1)
        return tf.summary.all_v2_summary_ops() if is_run else tf.no_op()

    model_fn = toy.classifier(extra=lambda loss, **_: {"host_call": (summarize, [loss[None]])})
    toy.estimator(tmp_path, model_fn).train(toy.forever, steps=1)
    assert bool(said(logged, "writes nothing")) != is_run


def test_an_object_restore_that_nothing_runs_is_warned_of(tmp_path, logged):
    saved = tf2.train.Checkpoint(out=tf2.Variable(tf2.ones([4, 2]))).save(str(tmp_path / "object"))

    def net(features, mode):
        tf2.train.Checkpoint(out=(out := toy.weight("out", [4, 2]))).restore(saved).expect_partial()
        return tf.matmul(features, out)

    toy.estimator(tmp_path / "run", toy.classifier(net)).train(toy.forever, steps=1)
    assert ": out" in said(logged, "loads nothing")


def test_a_config_that_saves_nothing_is_warned_of(tmp_path, logged):
    never = {"save_checkpoints_steps": None, "save_checkpoints_secs": None}
    assert (
        toy.estimator(tmp_path, config=never).train(toy.forever, steps=1).latest_checkpoint()
        is None
    )
    assert said(logged, "will be lost")
