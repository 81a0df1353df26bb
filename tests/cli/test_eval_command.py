import json
import signal

import tensorflow as tf

from support.forking import Child, run_command
from support.images import COLORS


def test_a_sidecar_started_first_takes_the_recipe_from_the_trainer(command, recipe, tmp_path):
    folder = tmp_path / "run"
    sidecar = Child(tmp_path / "log", run_command, "eval", f"--model_dir={folder}", "--export_best")
    command(
        "train", *recipe, f"--model_dir={folder}", "--train_steps=12", "--save_checkpoints_steps=6"
    )
    assert sidecar.status() == 0, sidecar.output
    assert json.loads(sidecar.output.splitlines()[-1])["global_step"] == 12
    assert len((folder / "eval" / "results.jsonl").read_text().splitlines()) == 3

    (export,) = folder.glob("export/best/[0-9]*")
    model = tf.saved_model.load(str(export))
    files = [(tmp_path / "colors" / "test" / name / "0.png").read_bytes() for name in COLORS]
    served = model.signatures["serving_default"](image_bytes=tf.constant(files))
    assert served["classes"].numpy().tolist() == [0, 1]


def test_without_a_checkpoint_nothing_is_scored(command, recipe, tmp_path):
    folder = f"--model_dir={tmp_path / 'none'}"
    assert "must be a checkpoint" in command("eval", *recipe, folder, "--eval_once", status=2)
    assert str(tmp_path / "none") in command("eval", *recipe, folder, "--eval_timeout=0", status=1)


def test_a_second_trainer_changes_nothing_and_sigterm_exits_143(command, recipe, tmp_path):
    flags = ["train", *recipe, f"--model_dir={tmp_path / 'run'}"]
    first = Child(tmp_path / "log", run_command, *flags, "--train_steps=1000000000")
    first.wait_until(lambda: "Saved" in first.output)
    recorded = (tmp_path / "run" / "run.json").read_text()
    assert "Only one trainer" in command(*flags, "--train_steps=5", status=2)
    assert (tmp_path / "run" / "run.json").read_text() == recorded
    first.send(signal.SIGTERM)
    assert first.status() == 143
