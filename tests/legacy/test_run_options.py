"""What `run` adds to an unedited program: replicas, a sidecar, a progress bar, the right Keras."""

import contextlib
import fcntl
import json
import os
import pathlib
import pty
import struct
import subprocess
import termios
import textwrap

import pytest

from support import processes, toy
from support.processes import TPU_TRAINER
from tpu_trainer import EvalSpec, TrainSpec, train_and_evaluate
from tpu_trainer.bootstrap import options
from tpu_trainer.estimator.sidecar.results import Results
from tpu_trainer.experiment.metric import Metric
from tpu_trainer.experiment.program_sidecar import ProgramSidecar
from tpu_trainer.legacy import vintage

SPIRALS = pathlib.Path(__file__).parents[2] / "examples" / "tf1_program" / "spirals.py"


def on_a_terminal(command):
    """Returns all that it showed."""
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 120, 0, 0))
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=processes.environment())
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # Linux ends a terminal's output with an error.
        while more := os.read(ours, 4096):
            shown += more
    os.close(ours)
    assert process.wait() == 0, shown.decode()
    return shown.decode()


def test_one_unedited_program_is_both_the_trainer_and_its_sidecar(tmp_path):
    program = [SPIRALS, f"--model_dir={tmp_path}", "--train_steps=1200"]
    with subprocess.Popen(
        [*TPU_TRAINER, "run", "--sidecar", "--best_metric=accuracy", *program],
        stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=processes.environment(),
    ) as sidecar:  # fmt: skip
        try:
            shown = on_a_terminal([*TPU_TRAINER, "run", "--num_shards=2", *program])
            said = sidecar.communicate(timeout=200)[0]
        finally:
            sidecar.kill()
    assert sidecar.returncode == 0
    assert "2 replicas" in shown
    assert "| step 1200/1200, loss" in shown
    assert shown.count("Loss for final step") == 1  # absl and TensorFlow each have a handler.
    lines = (tmp_path / "eval" / "results.jsonl").read_text().splitlines()
    scores = {line["global_step"]: line["accuracy"] for line in map(json.loads, lines)}
    assert list(scores) == [0, 500, 1000, 1200]
    assert scores[1200] > 0.95
    assert said.strip() == f"step 1200: accuracy {scores[1200]:.3f}"
    assert said.strip() in shown


def test_a_sidecar_that_never_evaluates_is_told_so(tmp_path):
    (tmp_path / "idle.py").write_text("raise SystemExit")
    done = processes.run([*TPU_TRAINER, "run", "--sidecar", tmp_path / "idle.py"], status=2)
    assert "needs a call of evaluate" in done.stderr


def test_a_program_written_for_us_keeps_keras_3(tmp_path):
    source = """
        import keras, tensorflow as tf
        from tpu_trainer import CrossShardOptimizer
        CrossShardOptimizer(tf.keras.optimizers.Adam())
        assert tf.keras.layers.Dense is keras.layers.Dense
    """
    (tmp_path / "new.py").write_text(textwrap.dedent(source))
    processes.run([*TPU_TRAINER, "run", tmp_path / "new.py"])


@pytest.mark.parametrize(
    ("rest", "is_keras_3"),
    [
        ("import tpu_trainer\ntf.compat.v1.train.get_global_step()", True),
        ("tf.keras.layers.Dense", False),
        ("import tpu_trainer\ntf.estimator.ModeKeys", False),
        ("import tpu_trainer\ntf.compat.v1.layers.dense", False),
        ("import tpu_trainer\ntf.keras.optimizers.legacy.Adam", False),
        ("import tpu_trainer\ntf.group(model.updates)", False),
        ("from tpu_trainer import legacy", False),
    ],
)
def test_any_sign_of_tf_keras_keeps_it(tmp_path, monkeypatch, rest, is_keras_3):
    monkeypatch.delenv("TF_USE_LEGACY_KERAS", raising=False)
    (tmp_path / "main.py").write_text(f"import tensorflow as tf\n{rest}")
    assert vintage.means_keras_3(str(tmp_path / "main.py")) == is_keras_3


def test_a_recipe_may_use_the_removed_names_and_leaves_tensorflow_as_it_was(tmp_path):
    functions = SPIRALS.read_text().partition("def main(")[0].partition("def spirals(")[2]
    source = f"import numpy as np\nimport tensorflow as tf\ndef spirals({functions}"
    (tmp_path / "old.py").write_text(source)
    code = """
        import keras, tensorflow as tf
        from tpu_trainer import Experiment
        for steps in (1000, 1001):
            old = Experiment("old.py", model_dir="run", batch_size=64, report=False)
            assert old.train_and_eval(train_steps=steps)["accuracy"] > 0.95
            assert tf.constant(1).numpy() == 1 and tf.keras.layers.Dense is keras.layers.Dense
        Experiment("support.line_recipe").train(train_steps=2)
    """
    processes.run_python(code, cwd=tmp_path)


def test_a_sidecar_gives_a_call_the_checkpoint_that_it_named(folder):
    estimator, first = toy.estimator(folder), str(folder / "model.ckpt-4")
    with options.using(sidecar=ProgramSidecar(60, Metric())):
        assert estimator.evaluate(toy.once, checkpoint_path=first)["global_step"] == 4
    assert list(Results(str(folder / "eval")).by_step()) == [0, 4, 8, 12]
    with options.using(sidecar=ProgramSidecar(60, Metric())):  # It finds all scored already.
        specs = TrainSpec(toy.forever), EvalSpec(toy.once, steps=None)
        assert train_and_evaluate(estimator, *specs)[0] == estimator.evaluate(toy.once)
