import glob
import os

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer import InputPipelineConfig, ProgressHook, UsageError
from tpu_trainer.common.errors import TrainerError
from tpu_trainer.engine.loops import host


class LoopEnds(tf.train.SessionRunHook):
    def __init__(self):
        self.steps = []

    def after_run(self, run_context, run_values):
        self.steps.append(run_context.session.run(tf.train.get_global_step()))


@pytest.mark.parametrize(("shards", "ends"), [(2, [5, 10, 12]), (None, list(range(1, 13)))])
def test_hooks_run_every_loop_with_use_tpu_and_every_step_without(tmp_path, shards, ends):
    hook = LoopEnds()
    toy.estimator(tmp_path, shards=shards, loop=5).train(toy.forever, [hook], max_steps=12)
    assert hook.steps == ends


@pytest.mark.parametrize(("jump_to", "ends"), [(8, [5, 12]), (20, [5])])
def test_a_hook_may_move_the_step_forward(tmp_path, jump_to, ends):
    class Jump(LoopEnds):
        def begin(self):
            self.jump = tf.assign(tf.train.get_global_step(), jump_to)

        def after_run(self, run_context, run_values):
            super().after_run(run_context, run_values)
            if self.steps == [5]:
                run_context.session.run(self.jump)

    hook = Jump()
    trained = toy.estimator(tmp_path, shards=2, loop=5).train(toy.forever, [hook], max_steps=12)
    assert hook.steps == ends
    assert toy.saved(trained)["global_step"] == max(jump_to, 12)


def test_a_loop_that_runs_no_step_is_an_error_and_no_spin(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "may_go_on", lambda *_: tf.constant(False))
    with pytest.raises(TrainerError, match="must run at least one step"):
        toy.estimator(tmp_path, shards=2).train(toy.forever, max_steps=12)


@pytest.mark.parametrize("shards", [None, 2])
def test_a_hooks_fetch_never_runs_the_step_again(tmp_path, shards):
    losses, fetched = [], []

    class Fetch(tf.train.SessionRunHook):
        def before_run(self, run_context):
            return tf.train.SessionRunArgs(run_context.original_args.fetches)

        def after_run(self, run_context, run_values):
            fetched.append(run_values.results[1])

    extra = lambda loss, **_: {"host_call": (toy.recorder(losses), [loss[None]])}  # noqa: E731
    estimator = toy.estimator(tmp_path, toy.classifier(extra=extra), shards=shards, loop=1)
    estimator.train(toy.forever, [Fetch()], steps=4)
    toy.assert_same_weights(estimator, toy.train_in_a_session(toy.classifier(), steps=4))
    np.testing.assert_allclose(fetched, np.mean(losses, axis=(1, 2)), rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "input_sizes", "model_size", "rows"),
    [
        (InputPipelineConfig.PER_HOST_V1, [16], 8, [*range(16)]),
        (InputPipelineConfig.PER_HOST_V2, [8], 8, [*range(16)]),
        (InputPipelineConfig.PER_SHARD_V1, [8, 8], 8, [*range(8)] * 2),
        (InputPipelineConfig.BROADCAST, [16], 16, [*range(16)]),
    ],
)
def test_batch_sizes_and_rows_for_each_input_pipeline(
    tmp_path, kind, input_sizes, model_size, rows
):
    sizes, seen = [], []

    def input_fn(params):
        sizes.append(params["batch_size"])
        return toy.forever(params)

    def model_fn(features, labels, mode, params):
        assert features.shape[0] == params["batch_size"] == model_size
        assert params["context"].num_replicas == 2
        extra = lambda **_: {"host_call": (toy.recorder(seen), [features])}  # noqa: E731
        return toy.classifier(extra=extra)(features, labels, mode, params)

    tpu = {"per_host_input_for_training": kind}
    toy.estimator(tmp_path, model_fn, shards=2, tpu=tpu).train(input_fn, steps=1)
    assert sizes == input_sizes
    np.testing.assert_array_equal(seen[0][0], toy.X[rows])


def test_model_dir_has_the_legacy_layout_and_a_saver_reads_it(tmp_path):
    config = {"save_checkpoints_steps": 4, "keep_checkpoint_max": 2}
    estimator = toy.estimator(tmp_path, shards=2, config=config).train(toy.forever, max_steps=10)
    names = {name for name in os.listdir(tmp_path) if not name.startswith(("events.", "."))}
    suffixes = ("index", "meta", "data-00000-of-00001")
    parts = {f"model.ckpt-{step}.{suffix}" for step in (8, 10) for suffix in suffixes}
    assert names == {"checkpoint", "graph.pbtxt", "finished.json", "resume", *parts}
    with tf.Graph().as_default(), tf.Session() as session:
        hidden = tf.get_variable("hidden", [4, 6])
        tf.train.Saver().restore(session, tf.train.latest_checkpoint(str(tmp_path)))
        np.testing.assert_array_equal(session.run(hidden), estimator.get_variable_value("hidden"))


@pytest.mark.parametrize(("shards", "steps"), [(None, [1, 5, 9]), (2, [5, 10])])
def test_tensorboard_gets_the_loss(tmp_path, shards, steps):
    estimator = toy.estimator(tmp_path, shards=shards, config={"save_summary_steps": 4})
    estimator.train(toy.forever, steps=10)
    (path,) = glob.glob(f"{tmp_path}/events.*")
    events = tf.train.summary_iterator(path)
    assert [e.step for e in events for value in e.summary.value if value.tag == "loss"] == steps


def test_progress_accounts_for_every_step(tmp_path):
    hook, heard = ProgressHook(), []
    hook.after_steps = heard.append
    toy.estimator(tmp_path, shards=1, loop=1000).train(toy.forever, [hook], steps=30)
    assert sum(each.steps for each in heard) == heard[-1].global_step == 30


@pytest.mark.runs_on("CPU")
def test_the_fallback_is_announced_once(tmp_path, logged):
    toy.estimator(tmp_path, shards=8).train(toy.forever, steps=1).evaluate(toy.once)
    assert logged.count("No TPU found: running 8 replicas on 4 CPUs.") == 1


def test_a_batch_that_does_not_divide_is_refused(tmp_path):
    with pytest.raises(UsageError, match=r"divisible by the 3 replicas; received 16. Use 18"):
        toy.estimator(tmp_path, shards=3).train(toy.forever, steps=1)


def test_a_dynamic_shape_is_refused_under_the_tpus_rules(tmp_path):
    def input_fn(params):
        return tf.data.Dataset.from_tensor_slices((toy.X, toy.Y)).batch(params["batch_size"])

    with pytest.raises(UsageError, match=r"static shape.*drop_remainder=True"):
        toy.estimator(tmp_path, shards=1).train(input_fn, steps=1)


@pytest.mark.runs_on("CPU")
def test_a_loss_that_prints_does_so_once_a_step(tmp_path, capfd):
    model_fn = toy.classifier()

    def printing(features, labels, mode, params):
        spec = model_fn(features, labels, mode, params)
        return spec._replace(loss=tf.compat.v1.Print(spec.loss, [spec.loss], "the loss is"))

    toy.estimator(tmp_path, printing).train(toy.forever, steps=3)
    assert capfd.readouterr().err.count("the loss is[") == 3


def test_max_steps_counts_from_a_checkpoint_of_objects(tmp_path):
    def saving_objects(**_):
        objects = {f"v{n}": each for n, each in enumerate(tf.global_variables())}
        return {
            "scaffold_fn": lambda: tf.train.Scaffold(saver=tf.compat.v2.train.Checkpoint(**objects))
        }

    estimator = toy.estimator(tmp_path, toy.classifier(extra=saving_objects))
    for most, reached in ((3, 3), (2, 3), (7, 7)):
        estimator.train(toy.forever, max_steps=most)
        assert estimator.latest_checkpoint().endswith(f"-{reached}")
