"""A score, a best checkpoint and an export are of the weights and the data that were named."""

import json
import shutil

import numpy as np
import pytest
import tensorflow as tf

from support.images import COLORS, write_folders
from tpu_trainer import UsageError
from tpu_trainer.experiment.images.image_set import check_same_classes
from tpu_trainer.input.sources import catalog


@pytest.fixture(autouse=True)
def no_download(monkeypatch):
    monkeypatch.setattr(catalog, "open_dataset", lambda *_: pytest.fail("It began a download."))


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def train(command, recipe, run):
    def train(*flags, folder=run, **options):
        quick = "--num_shards=1", "--noreport", "--steps_per_eval=6"
        return command(*recipe, *quick, f"--model_dir={folder}", *flags, **options)

    return train


@pytest.fixture
def on_run(command, run):
    return lambda verb, *flags, **options: command(
        verb, f"--model_dir={run}", "--num_shards=1", *flags, **options
    )


def swap_labels(split):
    for old, new in (("red", "swap"), ("blue", "red"), ("swap", "blue")):
        (split / old).rename(split / new)


def contents(*folders):
    paths = (path for folder in folders for path in folder.rglob("*"))
    return {path: path.read_bytes() for path in paths if path.is_file()}


def recorded(run):
    return json.loads((run / "run.json").read_text())


def served_loss(run, test):
    (export,) = run.glob("export/best/[0-9]*")
    model = tf.saved_model.load(str(export))
    paths = sorted(test.glob("*/*"))
    images = tf.constant([path.read_bytes() for path in paths])
    served = model.signatures["serving_default"](image_bytes=images)["probabilities"].numpy()
    labels = [list(COLORS).index(path.parent.name) for path in paths]
    return -np.log(served[range(len(paths)), labels]).mean()


@pytest.mark.parametrize("flags", [[], ["--eval_once"]])
def test_the_export_is_the_best_of_what_anyone_scored(train, on_run, run, tmp_path, flags):
    trained = train("--train_steps=12")
    scores = on_run("eval", "--export_best", *flags)
    assert (scores["global_step"], scores["best_step"]) == (12, 12)
    assert served_loss(run, tmp_path / "colors/test") == pytest.approx(trained["loss"], rel=1e-4)


def test_other_data_or_settings_are_scored_apart_and_disturb_nothing(train, on_run, run, tmp_path):
    own = train("--train_steps=12", "--keep_best")
    before = contents(run / "eval", run / "best")
    other = write_folders(tmp_path / "other", [("train", 5), ("test", 2)])
    swap_labels(other / "test")

    scores = on_run("eval", f"--data_dir={other}")
    assert (scores["examples"], scores["accuracy"], scores["best_step"]) == (4, 0, 0)
    assert on_run("eval", "--eval_once", "--eval_split=train")["examples"] == 20
    rounded = on_run("eval", "--eval_once", "--precision=bfloat16")["loss"]
    assert rounded != own["loss"] and rounded == pytest.approx(own["loss"], rel=0.1)
    assert contents(run / "eval", run / "best") == before

    on_run("report", f"--data_dir={other}")
    page = (run / "report.html").read_text()
    assert f"<b>{scores['loss']:.4f}</b>evaluation loss" in page and f"images of {other}" in page

    copy = shutil.copytree(tmp_path / "colors", tmp_path / "copy")
    again = on_run("eval", "--eval_once", f"--data_dir={copy}", "--test_split=train")
    assert (again["loss"], again["eval_dir"]) == (own["loss"], str(run / "eval"))
    assert again["test_examples"] == 20


def test_a_copy_of_the_data_is_the_runs_own_before_anything_is_scored(train, on_run, run, tmp_path):
    train("train", "--train_steps=1")
    copy = shutil.copytree(tmp_path / "colors", tmp_path / "copy")
    assert on_run("eval", "--eval_once", "--eval_split=train")["eval_dir"] != str(run / "eval")
    assert on_run("eval", "--eval_once", f"--data_dir={copy}")["eval_dir"] == str(run / "eval")


def test_data_that_changed_in_place_is_scored_again(train, on_run, run, tmp_path, logged):
    train("--train_steps=12", "--keep_best")
    swap_labels(tmp_path / "colors/test")
    scores = on_run("eval", "--export_best")
    assert (scores["accuracy"], scores["best_step"]) == (0, 0)
    assert sum("are of other data" in line for line in logged) == 1
    untrained = on_run("eval", "--checkpoint=0")["loss"]
    assert served_loss(run, tmp_path / "colors/test") == pytest.approx(untrained, rel=1e-4)


def test_early_stopping_compares_no_losses_of_different_data(train, run, tmp_path):
    train("--train_steps=6", "--stop_patience=1")
    red = tmp_path / "colors/test/red"
    shutil.copy(tmp_path / "colors/test/blue/0.png", red / "wrong.png")
    for number in range(3):
        shutil.copy(red / "wrong.png", red / f"wrong{number}.png")
    scores = train("--train_steps=12")
    assert (scores["global_step"], scores["examples"]) == (12, 10)
    assert "stopped_early" not in scores
    lines = map(json.loads, (run / "eval/results.jsonl").read_text().splitlines())
    losses = {line["global_step"]: line["loss"] for line in lines if line["examples"] == 10}
    assert losses.keys() == {6, 12}
    assert tf.train.latest_checkpoint(run / "best").endswith(f"-{min(losses, key=losses.get)}")


def test_eval_scores_the_checkpoint_that_is_named(train, on_run, run, tmp_path, logged):
    train("--train_steps=6", "--keep_best")
    train("--train_steps=12", "--nokeep_best")
    lines = (run / "eval/results.jsonl").read_text()
    first, last = (json.loads(line)["loss"] for line in lines.splitlines())
    for which, loss in (("6", first), ("latest", last), (run / "best/model.ckpt-6", first)):
        assert on_run("eval", f"--checkpoint={which}")["loss"] == loss
    assert (run / "eval/results.jsonl").read_text() == lines
    assert "has the steps [0, 6, 12]" in on_run("eval", "--checkpoint=7", status=2)
    assert "Only one of" in on_run("eval", "--checkpoint=6", "--export_best", status=2)

    theirs = train("--train_steps=6", "--seed=1", folder=tmp_path / "theirs")
    elsewhere = f"--checkpoint={tmp_path / 'theirs/model.ckpt-6'}"
    assert on_run("eval", elsewhere)["loss"] == theirs["loss"] != first
    other_classes = recorded(tmp_path / "theirs") | {"classes": ["cat", "dog"]}
    (tmp_path / "theirs/run.json").write_text(json.dumps(other_classes))
    for verb in ("eval", "predict", "export", "report"):
        assert "not the same" in on_run(verb, elsewhere, status=2)


def test_a_best_checkpoint_that_training_has_outdone_is_noticed(train, on_run, logged):
    train("train", "--train_steps=1", "--learning_rate=1e-9")
    assert on_run("eval")["best_step"] <= 1
    train("--train_steps=12", "--learning_rate=0.003")
    assert on_run("eval", "--checkpoint=best")["global_step"] < 12
    assert any(line.startswith("Step 12 has scored better") for line in logged)
    assert on_run("eval")["best_step"] == 12


def test_with_no_run_json_nothing_is_guessed_or_downloaded(train, on_run, recipe, run):
    trained = train("--train_steps=1")
    (run / "run.json").unlink()
    for verb in ("eval", "predict", "export", "train", "train_and_eval"):
        assert "run.json" in on_run(verb, status=2)
    for flag in ("--eval_once", "--checkpoint=1", "--config=small-cnn"):
        assert "run.json" in on_run("eval", flag, status=2)
    assert on_run("eval", "--eval_once", *recipe[:3])["loss"] == trained["loss"]


def test_a_smoke_test_sets_no_plan_and_changes_none(train, on_run, run, logged):
    assert train("train", "--smoke_test")["global_step"] == 10
    assert train("--steps_per_eval=25")["global_step"] == 25  # The recipe's ten epochs.
    assert any("of a smoke test" in line for line in logged)
    before = recorded(run), contents(run / "eval")
    assert train("--smoke_test", "--eval_batch_size=1", "--eval_split=train[:12]")["examples"] == 10
    assert (recorded(run), contents(run / "eval")) == before


def test_fewer_steps_stop_sooner_and_leave_the_plan(train, on_run, run, tmp_path, logged):
    whole = train("--train_steps=12", folder=tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", run, ignore=shutil.ignore_patterns("*-12.*", "eval"))
    (run / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-6"\n')

    assert train("train", "--train_steps=2")["global_step"] == 6
    assert train("train", "--train_steps=9")["global_step"] == 9
    assert recorded(run)["flags"]["train_steps"] == 12
    assert sum("stay at 12 steps" in line for line in logged) == 2
    assert on_run("eval", "--eval_timeout=0")["global_step"] == 9
    assert not any("No new checkpoint" in line for line in logged)

    shortened = shutil.copytree(run, tmp_path / "shortened")
    assert train()["loss"] == pytest.approx(whole["loss"], rel=1e-6)
    train("train", "--train_steps=10", "--replan", folder=shortened)
    assert train("train", folder=shortened)["global_step"] == 10


def test_one_split_flag_leaves_the_others_as_they_were(train, run):
    train("train", "--train_steps=1", "--train_split=train[:50%]", "--eval_split=train[50%:80%]")
    assert train("--train_steps=2", "--test_split=train[80%:]")["examples"] == 6
    assert recorded(run)["flags"]["train_split"] == "train[:50%]"


def test_a_held_out_part_that_has_moved_is_warned_of(train, on_run, tmp_path, logged):
    shutil.rmtree(tmp_path / "colors/test")
    train("--train_steps=1")
    on_run("eval", "--checkpoint=latest")
    assert not any("were trained on" in line for line in logged)
    shutil.copy(tmp_path / "colors/train/red/1.png", tmp_path / "colors/train/red/00.png")
    on_run("eval", "--checkpoint=latest")
    assert any("were trained on" in line for line in logged)


def test_numbered_folders_are_not_taken_for_the_same_numbers_as_labels():
    labels = [str(label) for label in range(11)]
    with pytest.raises(UsageError, match="their order"):
        check_same_classes("run", sorted(labels), labels)
