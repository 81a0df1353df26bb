import functools
import os
import re
import signal
import subprocess
import sys

import pytest
import tensorflow.compat.v1 as tf

from support import processes, toy, trainers
from support.forking import Child
from tpu_trainer import checkpoints


def assert_continues_exactly(folder, input_fn=trainers.shuffled, shards=None):
    last = checkpoints.latest_global_step(str(folder)) + 7
    resumed = trainers.with_dropout(folder, shards).train(input_fn, max_steps=last)
    whole = trainers.with_dropout(folder.with_name("whole"), shards).train(input_fn, max_steps=last)
    toy.assert_same_weights(resumed, whole, tolerance=0)


@pytest.mark.parametrize(("number", "shards"), [(signal.SIGTERM, 2), (signal.SIGINT, None)])
def test_a_signal_in_an_endless_loop_loses_no_step(tmp_path, number, shards):
    child = Child(tmp_path / "log", trainers.train, tmp_path / "run", shards=shards)
    child.wait_until(lambda: "reached" in child.output)
    child.send(number)
    assert child.status() == 128 + number
    reached = int(re.findall(r"reached (\d+)", child.output)[-1])
    assert checkpoints.latest_global_step(str(tmp_path / "run")) == reached
    assert "Traceback" not in child.output
    assert_continues_exactly(tmp_path / "run", shards=shards)


@pytest.mark.parametrize(
    ("in_function", "survivor"),
    [("resume_state.write", 5), ("snapshot.write_tensors", 10), ("state_file.write_list", 10)],
)
def test_killed_while_saving(tmp_path, in_function, survivor):
    folder = tmp_path / "run"
    child = Child(tmp_path / "log", trainers.train_until_killed_while_saving, folder, in_function)
    assert child.status() == -signal.SIGKILL
    for index in folder.glob("*.index"):
        assert tf.train.load_variable(str(index.with_suffix("")), "hidden").shape == (4, 6)
    (draft := folder / f".tpu-trainer-draft-{'0' * 32}").mkdir()
    (draft / "model.ckpt-15.data-00000-of-00001.tempstate123").write_text("half")

    assert checkpoints.global_step_of(checkpoints.recover(str(folder))) == survivor
    assert_continues_exactly(folder)
    expected = r"checkpoint|graph.pbtxt|finished.json|resume|events.*|model.*(index|meta|of-00001)"
    assert [n for n in os.listdir(folder) if not re.fullmatch(expected, n)] == [".tpu-trainer"]


def test_a_signal_while_the_input_hangs_still_saves_and_exits(tmp_path, logged):
    code = f"""if True:
        import functools
        from support import trainers
        from tpu_trainer.estimator.running import watchdog
        watchdog.STEP_GRACE_SECS = 0.5
        input_fn = functools.partial(trainers.from_generator, stall_after=9)
        trainers.train({str(tmp_path / "run")!r}, input_fn)
    """
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, env=processes.environment()
    ) as child:
        try:
            assert b"stalled\n" in iter(child.stdout.readline, b"")
            child.terminate()
            assert child.wait(60) == 143
        finally:
            child.kill()
    assert checkpoints.latest_global_step(str(tmp_path / "run")) == 9
    assert_continues_exactly(tmp_path / "run", trainers.from_generator)
    assert any("first 9 batches are being read again" in line for line in logged)


class SignalAt(tf.train.SessionRunHook):
    def __init__(self, runs):
        self.runs = runs

    def after_run(self, run_context, run_values):
        self.runs -= 1
        if not self.runs:
            signal.raise_signal(signal.SIGINT)


def interrupt(estimator, input_fn, hooks=()):
    with pytest.raises(KeyboardInterrupt):
        estimator.train(input_fn, [*hooks, SignalAt(3)], max_steps=100)
    assert estimator.get_variable_value("global_step") == 3
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_programs_own_saver_hook_saves_and_resumes(tmp_path):
    hook = tf.train.CheckpointSaverHook(str(tmp_path / "run"), save_steps=1000)
    interrupt(trainers.with_dropout(tmp_path / "run"), trainers.shuffled, [hook])
    assert_continues_exactly(tmp_path / "run")


def test_a_call_after_a_finished_one_starts_its_input_afresh(tmp_path):
    def first_rows(folder, interrupted):
        seen = []
        extra = lambda features, **_: {"host_call": (toy.recorder(seen), [features])}  # noqa: E731
        estimator = toy.estimator(
            folder, toy.classifier(extra=extra), config={"save_checkpoints_steps": 3}
        )
        interrupt(estimator, toy.forever) if interrupted else estimator.train(toy.forever, steps=3)
        estimator.train(toy.forever, steps=1)
        return seen[-1][0].tolist()

    assert first_rows(tmp_path / "finished", interrupted=False) == toy.X[:16].tolist()
    assert first_rows(tmp_path / "interrupted", interrupted=True) == toy.X[48:].tolist()


def noisy(params):
    return toy.forever(params).map(lambda x, y: (x + tf.random.normal([]), y))


@pytest.mark.parametrize(
    ("before", "after", "warning"),
    [
        (noisy, noisy, "random numbers or Python state in its functions cannot be restored"),
        (toy.forever, trainers.shuffled, "starts again from its beginning: input_fn has changed"),
    ],
)
def test_what_cannot_be_restored_is_said(tmp_path, logged, before, after, warning):
    estimator = trainers.with_dropout(tmp_path)
    interrupt(estimator, before)
    estimator.train(after, max_steps=5)
    assert sum(warning in line for line in logged) == 1


def test_a_stall_is_reported_and_then_given_up_on(tmp_path):
    input_fn = functools.partial(trainers.from_generator, stall_after=4)
    child = Child(
        tmp_path / "log",
        trainers.train,
        tmp_path / "run",
        input_fn,
        stall_warning_secs=2,
        stall_timeout_secs=6,
    )
    assert child.status() == 1
    assert "s: waiting for input_fn to give the next batch." in child.output
    assert "the stall timeout: still waiting for input_fn" in child.output.splitlines()[-1]
    assert checkpoints.latest_global_step(str(tmp_path / "run")) == 4
