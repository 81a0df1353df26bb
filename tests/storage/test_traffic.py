"""What is sent to a bucket and fetched from it, and that training does not wait for that."""

import json
import signal
import time

import pytest
import tensorflow.compat.v1 as tf

from simulators.bucket import MUTATIONS
from support import bucket_programs as programs
from support import toy, trainers
from support.forking import run_command
from tpu_trainer.estimator.sidecar.results import Results
from tpu_trainer.experiment import metrics_log

BULKY = r"\.(data-|meta|pb)"  # An index, which is small, is read before its checkpoint is deleted.
DATA = "data-00000-of-00001"
LOGS = "tfevents|graph.pbtxt|metrics.jsonl"


def steps_with(tag, folder):
    events = (e for path in folder.glob("events.*") for e in tf.train.summary_iterator(str(path)))
    return [each.step for each in events if any(v.tag == tag for v in each.summary.value)]


@pytest.mark.parametrize(("ending", "status"), [("finish", 0), ("signal", 143), ("error", 1)])
def test_no_step_waits_for_a_log_and_none_is_lost(bucket, start, tmp_path, ending, status):
    may_write = bucket.hold(name=LOGS)
    trainer = start(programs.train_with_logs, bucket.url("run"), 40, ending)
    trainer.wait_until(lambda: "reached 40\n" in trainer.output, secs=90)
    may_write.set()
    assert trainer.status() == status
    folder, steps = bucket.get_folder("run", tmp_path / "run"), list(range(1, 41))
    assert [line["global_step"] for line in metrics_log.read(str(folder))] == steps
    assert steps_with("loss", folder) == (steps[:-1] if ending == "error" else steps)
    assert len(steps_with("seen", folder / "host")) == 40
    assert "ApplyMomentum" in (folder / "graph.pbtxt").read_text()
    assert len(bucket.requests("write", LOGS)) <= 10


def test_logs_arrive_while_training_goes_on_and_long_event_files_are_left(bucket, start, tmp_path):
    trainer = start(programs.train_with_small_frequent_uploads, bucket.url("run"))
    trainer.wait_until(lambda: bucket.names("run/events")[2:] and bucket.names("run/host/"))
    trainer.wait_until(lambda: bucket.requests("write", "metrics.jsonl")[1:])
    trainer.send(signal.SIGTERM)
    assert trainer.status() == 143
    folder = bucket.get_folder("run", tmp_path / "run")
    last = metrics_log.read(str(folder))[-1]["global_step"]
    assert sorted(steps_with("loss", folder)) == list(range(1, last + 1))


def test_logs_that_were_refused_are_sent_again(bucket, run, tmp_path):
    bucket.fail(403, kind="read", name="metrics.jsonl", times=1)
    assert "Could not write to" in run(programs.train_with_logs, bucket.url("run"), 20, "finish")
    lines = bucket.get("run/metrics.jsonl").splitlines()
    assert [json.loads(line)["global_step"] for line in lines] == list(range(1, 21))


def test_resuming_downloads_one_checkpoint_once(bucket, run, tmp_path):
    programs.train_heavy(tmp_path / "run", 2)
    bucket.put_folder("run", tmp_path / "run")
    run(programs.train_heavy, bucket.url("run"), 3)
    assert bucket.downloaded(DATA) == len(bucket.get(f"run/model.ckpt-2.{DATA}")) > 12e6
    assert bucket.requests("bucket") == []


def test_a_trainer_evaluates_and_exports_its_checkpoints_without_downloading(bucket, run):
    run(programs.train_and_evaluate_heavy, bucket.url("run"))
    assert bucket.downloaded(BULKY) == 0
    exported = bucket.names("run/export/")
    assert sum(name.endswith("saved_model.pb") for name in exported) == 2
    assert sorted(each.name for each in bucket.requests(MUTATIONS, "export")) == exported
    *_, last, receipt = bucket.requests("write", "export")
    assert last.name.endswith("saved_model.pb") and "/.tpu-trainer/" in receipt.name
    assert bucket.requests("bucket") == []


def test_a_recipe_keeps_its_best_and_reports_with_access_to_objects_alone(bucket, run):
    bucket.fail(403, kind="bucket")
    flags = "--train_steps=4", "--steps_per_eval=2", "--keep_best"
    run(run_command, "demo", f"--model_dir={bucket.url('run')}", *flags)
    assert bucket.downloaded(BULKY) == 0
    assert {"run/best/checkpoint", "run/report.html", "run/run.json"} < set(bucket.names())
    assert len(bucket.get("run/eval/results.jsonl").splitlines()) == 2


def test_the_sidecar_downloads_each_once_and_copies_only_the_best(bucket, trained, run, tmp_path):
    # The untrained model has the highest loss.
    run(
        programs.sidecar,
        trained,
        last_step=12,
        higher_is_better=True,
        serving_input_receiver_fn=programs.receiver_fn,
    )
    assert bucket.downloaded(DATA) == 4 * len(bucket.get(f"run/model.ckpt-0.{DATA}"))
    assert [each.name for each in bucket.requests("write", f"ckpt.*{DATA}")] == [
        f"run/best/model.ckpt-0.{DATA}"
    ]
    folder = bucket.get_folder("run", tmp_path / "run")
    assert steps_with("loss", folder / "eval") == [0, 4, 8, 12]
    results = Results(str(folder / "eval")).by_step()
    assert results[0]["loss"] == toy.estimator(folder / "best").evaluate(toy.once)["loss"]
    (export,) = folder.glob("export/best/*/saved_model.pb")
    assert tf.saved_model.load_v2(str(export.parent)).signatures["serving_default"]


def test_the_sidecar_survives_checkpoints_that_are_deleted_under_it(bucket, trained, run):
    def prune(step):
        for name in bucket.names(f"run/model.ckpt-{step}."):
            bucket.delete(name)

    bucket.intercept(lambda _: prune(0), kind="read", name=f"ckpt-0.{DATA}")
    bucket.intercept(lambda _: prune(4), name="tfevents", times=1)  # As it is scored.
    bucket.put(f"run/model.ckpt-8.{DATA}", "half")
    output = run(programs.sidecar, trained, last_step=12, higher_is_better=True)
    lines = bucket.get("run/eval/results.jsonl").splitlines()
    assert [json.loads(line)["global_step"] for line in lines] == [4, 12]
    assert "ckpt-0, which the trainer has deleted" in output
    assert bucket.downloaded(f"ckpt-8.{DATA}") <= 2 * len("half")
    assert len(bucket.names("run/best/model.ckpt-4.")) == 3


def test_a_sidecar_follows_a_trainer(bucket, start):
    sidecar = start(programs.sidecar, bucket.url("run"), last_step=4)
    trainer = start(trainers.train, bucket.url("run"), max_steps=4, save_checkpoints_steps=2)
    assert (trainer.status(), sidecar.status()) == (0, 0)
    lines = bucket.get("run/eval/results.jsonl").splitlines()
    assert [json.loads(line)["global_step"] for line in lines] == [0, 2, 4]


def test_an_idle_sidecar_makes_few_requests(bucket, trained, start):
    sidecar = start(programs.sidecar, trained, last_step=100, newest_only=True)
    sidecar.wait_until(lambda: bucket.requests("read", "finished.json")[3:])
    bucket.clear_log()
    since = time.monotonic()
    sidecar.wait_until(lambda: bucket.requests("read", "finished.json")[1:])
    assert len(bucket.requests()) < 2.5 * (time.monotonic() - since)
