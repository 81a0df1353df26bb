"""Real processes, on loopback."""

import json
import re
import signal
import subprocess

import psutil
import pytest

from support import line_oracle, processes, toy, trainers, workers
from support.forking import wait_for
from support.images import write_folders
from tpu_trainer import checkpoints
from tpu_trainer.estimator.sidecar.results import Results


def finish(tasks):
    for task in tasks:
        assert task.status() == 0, task.output


def test_two_workers_are_one_at_the_same_global_batch(tmp_path, folder):
    tasks = workers.start(tmp_path, workers.tour, tmp_path)
    finish(tasks)
    alone = toy.estimator(folder)
    toy.assert_same_weights(toy.estimator(tmp_path / "shared"), alone)
    for task in tasks:
        scores = json.loads(re.search(r"scores (.*)", task.output)[1])
        assert scores == pytest.approx(alone.evaluate(toy.once), rel=1e-5)
        assert "must see the same model_dir; worker 1's" in task.output
        assert "must build the same model" in task.output
    assert "Saved" not in tasks[1].output
    assert len(list((tmp_path / "shared").glob("events.*"))) == 1


@pytest.mark.parametrize("program", [workers.talk_between_replicas, workers.split_a_model])
def test_every_collective_and_a_split_model_span_two_workers(tmp_path, program):
    finish(workers.start(tmp_path, program, tmp_path))  # They compare with NumPy and a Session.


def test_a_worker_that_exits_first_does_not_fail_one_that_has_finished(tmp_path):
    finish(workers.start(tmp_path, workers.leave_during_the_last_barrier))


def test_train_and_evaluate_with_a_chief_a_worker_and_an_evaluator(tmp_path, folder):
    run, roles = tmp_path / "plain", ("chief", "worker", "evaluator")
    tasks = workers.start(tmp_path, workers.plain_train_and_evaluate, run, roles=roles)
    finish(tasks)
    toy.assert_same_weights(toy.estimator(run), toy.estimator(folder))
    assert [re.findall(r"Evaluated step (\d+)", each.output) for each in tasks] == [
        [],
        [],
        ["0", "6", "12"],
    ]


def test_workers_train_without_their_parameter_server(tmp_path, folder):
    run, roles = tmp_path / "shared", ("master", "worker", "ps")
    finish(tasks := workers.start(tmp_path, workers.with_parameter_servers, run, roles=roles))
    saved = toy.saved(toy.estimator(run))
    assert saved.pop("seen") == 3 * toy.Y[::8].sum()  # Each batch's first label, in three epochs.
    toy.assert_same_weights(saved, toy.estimator(folder))
    for task in tasks[:2]:
        assert "each would have its own seen" in task.output
        assert "the 2 workers train synchronously" in task.output and "went on" in task.output
    assert "nothing to do" in tasks[2].output and "went on" not in tasks[2].output


def test_a_users_recipe_trains_in_stages_and_continues_its_input_on_two_workers(tmp_path):
    finish(tasks := workers.start(tmp_path, workers.fit_a_line, tmp_path / "run"))
    assert line_oracle.weights(tmp_path / "run") == line_oracle.trained_by_numpy(13)
    for task in tasks:
        scores = json.loads(re.search(r"scores (.*)", task.output)[1])
        assert line_oracle.some(scores) == line_oracle.scored_by_numpy(tmp_path / "run", 23)
    assert list(Results(str(tmp_path / "run" / "eval")).by_step()) == [4, 8, 10, 12, 13]


def test_sparse_gradients_of_any_length_stay_sparse_between_workers(tmp_path):
    finish(workers.start(tmp_path, workers.train_an_embedding, tmp_path / "two", 8))
    alone = workers.train_an_embedding(tmp_path / "one", 16)
    toy.assert_same_weights(toy.estimator(tmp_path / "two"), alone)


def test_a_signal_to_one_worker_saves_all_and_the_run_continues_exactly(tmp_path):
    run = tmp_path / "run"
    chief, other = workers.start(tmp_path, workers.train_with_dropout, run, 10**9)
    chief.wait_until(lambda: "reached" in chief.output)
    other.send(signal.SIGTERM)
    assert other.status() == 143, other.output
    assert chief.status() == 1 and "stopped by a signal" in chief.output
    step = checkpoints.latest_global_step(str(run))
    assert step >= int(re.findall(r"reached (\d+)", chief.output)[-1])

    finish(workers.start(tmp_path, workers.train_with_dropout, run, step + 3))
    trainers.train(tmp_path / "alone", max_steps=step + 3, shards=2)
    toy.assert_same_weights(toy.estimator(run), toy.estimator(tmp_path / "alone"), 1e-4)


def test_the_command_survives_a_killed_worker_and_continues_with_one(tmp_path):
    run, logs = tmp_path / "run", [tmp_path / "chief.log", tmp_path / "other.log"]
    flags = [f"--data_dir={write_folders(tmp_path / 'colors')}", "--config=small-cnn"]
    flags += ["--image_size=8", "--batch_size=8", "--eval_batch_size=2", "--train_steps=600"]
    flags += ["--steps_per_eval=300", "--learning_rate=1e-5", "--noreport"]
    command, tasks = [*processes.TPU_TRAINER, *flags, f"--model_dir={run}"], []
    for config, log in zip(workers.configs(), logs, strict=True):
        with open(log, "w") as file:
            environment = processes.environment(TF_CONFIG=config)
            tasks.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file))
    try:
        wait_for(lambda: "Evaluated step 300" in logs[1].read_text(), logs[1].read_text)
        psutil.Process(tasks[1].pid).children()[0].kill()
        assert [task.wait(200) for task in tasks] == [0, 0], logs[0].read_text()
    finally:
        for task in tasks:
            task.kill()
    assert "restarting from the last checkpoint (1 of 3)" in logs[0].read_text()
    together = processes.last_line(logs[0].read_text())
    assert (together["workers"], together["global_step"], together["examples"]) == (2, 600, 6)

    listed = run / "checkpoint"
    listed.write_text(listed.read_text().replace("ckpt-600", "ckpt-300"))
    alone = processes.last_line(processes.run(command).stdout)
    assert (alone["workers"], alone["loss"]) == (1, pytest.approx(together["loss"], rel=1e-4))


def test_a_worker_that_never_comes_is_named():
    config = workers.configs()[0]
    settings = {"TF_CONFIG": config, "TPU_TRAINER_JOIN_TIMEOUT": "2"}
    done = processes.run([*processes.TPU_TRAINER, "demo"], status=1, env=settings)
    assert f"{json.loads(config)['cluster']['worker'][1]} did not answer" in done.stderr
