import json
import os
import signal

import pytest
import tensorflow.compat.v1 as tf

from support import toy, trainers
from support.forking import Child
from tpu_trainer import UsageError, checkpoints, devices, evaluate_checkpoints
from tpu_trainer.checkpoints import bundle
from tpu_trainer.common import json_files
from tpu_trainer.common.errors import TrainerError
from tpu_trainer.engine import loop
from tpu_trainer.estimator.sidecar.results import Results


def scored(folder):
    lines = (folder / "eval" / "results.jsonl").read_text().splitlines()
    return [json.loads(line)["global_step"] for line in lines]


def test_started_late_or_again_it_scores_each_checkpoint_once_with_one_compilation(
    folder, monkeypatch
):
    compiled, compile_loop = [], loop.compile_loop
    monkeypatch.setattr(loop, "compile_loop", lambda *a: compiled.append(1) or compile_loop(*a))
    first = evaluate_checkpoints(toy.estimator(folder, shards=2), toy.once)
    assert (first["global_step"], scored(folder), len(compiled)) == (12, [0, 4, 8, 12], 1)
    (events,) = folder.glob("eval/events.*")
    summaries = tf.train.summary_iterator(str(events))
    losses = [each.step for each in summaries for v in each.summary.value if v.tag == "loss"]
    assert losses == [0, 4, 8, 12]

    evaluations, estimator = [], toy.estimator(folder, shards=2)
    again = evaluate_checkpoints(
        estimator, lambda params: evaluations.append(1) or toy.once(params)
    )
    assert (again, scored(folder), len(evaluations)) == (first, [0, 4, 8, 12], 1)


def test_no_stored_score_is_taken_for_that_of_another_input(folder, logged):
    estimator = toy.estimator(folder)
    whole = evaluate_checkpoints(estimator, toy.once)["loss"]
    part = evaluate_checkpoints(estimator, toy.once, steps=1, once=True)["loss"]
    assert whole != part == estimator.evaluate(toy.once, steps=1)["loss"]
    evaluate_checkpoints(estimator, toy.once, steps=1)
    assert sorted(scored(folder)[4:]) == [0, 4, 8, 12]
    assert sum("are of other data" in line for line in logged) == 1


def test_a_step_that_is_reached_again_is_scored_again(folder):
    first = evaluate_checkpoints(toy.estimator(folder), toy.once)
    (folder / "checkpoint").write_text('model_checkpoint_path: "model.ckpt-8"\n')
    estimator = toy.estimator(folder)
    estimator.train(lambda params: toy.forever(params).skip(1), max_steps=12)
    again = evaluate_checkpoints(estimator, toy.once)
    assert first["loss"] != again["loss"] == estimator.evaluate(toy.once)["loss"]
    assert Results(str(folder / "eval")).by_step()[12]["loss"] == again["loss"]


@pytest.mark.parametrize(("error", "steps"), [(0, [4, 12, 0, 8]), (0.1, [4, 12, 0, 4, 8, 12])])
def test_scores_that_name_no_input_count_if_one_is_confirmed(folder, error, steps):
    estimator = toy.estimator(folder)
    for step in (4, 12):
        scores = estimator.evaluate(toy.once, checkpoint_path=folder / f"model.ckpt-{step}")
        Results(str(folder / "eval")).add(scores | {"loss": scores["loss"] + error})
    evaluate_checkpoints(estimator, toy.once, input_fingerprint="today's")
    assert scored(folder) == steps


def test_the_best_follows_the_metric_and_one_that_has_gone_is_named(folder, logged):
    evaluate_checkpoints(toy.estimator(folder), toy.once)
    bundle.delete(str(folder / "model.ckpt-0"))
    evaluate_checkpoints(toy.estimator(folder), toy.once, higher_is_better=True)
    assert [path.name for path in folder.glob("best/*.index")] == ["model.ckpt-4.index"]
    assert "Step 0 had the best loss, but that checkpoint has gone. Keeping step 4." in logged


def test_started_early_it_follows_the_trainer_and_ends_when_that_stops_early(tmp_path):
    folder = tmp_path / "run"
    trainer = Child(tmp_path / "log", trainers.train, folder, toy.once, save_checkpoints_steps=2)
    evaluate_checkpoints(trainers.with_dropout(folder), toy.once, last_step=10**9, timeout_secs=200)
    assert (trainer.status(), scored(folder)) == (0, [0, 2, 4])


def test_a_trainer_that_was_stopped_has_not_finished(tmp_path, logged):
    trainer = Child(tmp_path / "log", trainers.train, tmp_path / "run")
    trainer.wait_until(lambda: "reached" in trainer.output)
    trainer.send(signal.SIGTERM)
    trainer.status()
    evaluate_checkpoints(trainers.with_dropout(tmp_path / "run"), toy.once, timeout_secs=0)
    assert any(line.startswith("No new checkpoint has come") for line in logged)


@pytest.mark.parametrize("option", ["newest_only", "once"])
def test_it_can_take_only_the_newest(folder, option):
    evaluate_checkpoints(toy.estimator(folder), toy.once, **{option: True})
    assert scored(folder) == [12]


def test_checkpoints_deleted_or_half_written_under_it_are_survived(folder, logged):
    (folder / "model.ckpt-8.data-00000-of-00001").write_bytes(b"half")

    def input_fn(params):  # Called once the first checkpoint has been chosen.
        for step in (0, 4):
            bundle.delete(str(folder / f"model.ckpt-{step}"))
        return toy.once(params)

    evaluate_checkpoints(toy.estimator(folder), input_fn)
    assert scored(folder) == [0, 12]
    assert sum("model.ckpt-8 until it is whole" in line for line in logged) == 1


def test_the_best_checkpoint_outlives_pruning(folder):
    def sidecar():  # The untrained model has the highest loss.
        evaluate_checkpoints(toy.estimator(folder), toy.once, higher_is_better=True)

    sidecar()
    toy.estimator(folder, config={"keep_checkpoint_max": 1}).train(toy.forever, max_steps=16)
    sidecar()
    assert [path.name for path in folder.glob("*.index")] == ["model.ckpt-16.index"]
    assert [path.name for path in folder.glob("best/*.index")] == ["model.ckpt-0.index"]
    assert toy.estimator(folder / "best").evaluate(toy.once)["global_step"] == 0


def test_with_no_checkpoint_it_fails_naming_the_folder(tmp_path):
    with pytest.raises(TrainerError, match=f"No checkpoint appeared in {tmp_path}"):
        evaluate_checkpoints(toy.estimator(tmp_path), toy.once, timeout_secs=0)
    assert not os.listdir(tmp_path)


def test_a_second_evaluator_is_refused(folder):
    with (
        checkpoints.Lease(str(folder / "eval"), "evaluator"),
        pytest.raises(UsageError, match="Only one evaluator"),
    ):
        evaluate_checkpoints(toy.estimator(folder), toy.once)


def test_it_leaves_an_attached_tpu_alone(folder, monkeypatch):
    monkeypatch.setattr(devices.tpu, "is_attached", lambda: True)
    monkeypatch.setattr(devices.tpu, "connect", lambda _: pytest.fail("It took the TPU."))
    assert (
        evaluate_checkpoints(toy.estimator(folder, shards=2), toy.once, once=True)["global_step"]
        == 12
    )


def test_a_line_cut_anywhere_by_a_crash_harms_no_other(tmp_path):
    path, entries = (
        tmp_path / "results.jsonl",
        {"global_step": 1, "loss": float("nan"), "text": "é\n"},
    )
    json_files.append_line(str(path), 1, entries)
    line = path.read_bytes()
    for length in range(len(line) - 1):
        path.write_bytes(line + line[:length])
        json_files.append_line(str(path), 1, entries)
        assert (
            json_files.read_lines(str(path), 1)
            == [{"format_version": 1, **entries, "loss": None}] * 2
        )
    with pytest.raises(UsageError, match="Upgrade tpu-trainer"):
        json_files.read_lines(str(path), 0)
