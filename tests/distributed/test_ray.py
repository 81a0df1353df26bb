"""Ray asks a cloud's metadata address as it starts, so it runs in a network of loopback alone."""

import json
import subprocess
import sys

import pytest

from support import line_oracle, on_ray, processes, toy

ISOLATED = [
    *("unshare", "-n", "-p", "-f", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && "$@"', "sh"),
]
PROGRAM = [sys.executable, "-m", "support.on_ray"]


@pytest.fixture(scope="module")
def isolated():
    pytest.importorskip("ray", reason="It needs an extra: `make test-extras`.")
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("A network namespace needs unshare, ip and root.")
    return lambda *command, **options: processes.run([*ISOLATED, *command], **options)


def test_a_legacy_program_on_two_workers_survives_a_kill_with_the_weights_of_one(
    isolated, folder, tmp_path
):
    flags = ["run", "--address=local", "-n", "2", "-m", "support.on_ray", "legacy", tmp_path]
    done = isolated(*processes.TPU_TRAINER, *flags)
    assert done.stdout == "scored 12\n"
    assert "restarting from the last checkpoint" in done.stderr
    toy.assert_same_weights(toy.estimator(tmp_path / "run2"), toy.estimator(folder))


def test_a_recipes_metrics_reach_ray_tune(isolated, tmp_path):
    isolated(*PROGRAM, "tune", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert (metrics["global_step"], metrics["examples"]) == (10, 1000)
    assert json.loads((tmp_path / "demo" / "run.json").read_text())["workers"] == 2


def test_an_experiment_trains_a_users_recipe_on_two_workers(isolated, tmp_path):
    code = (
        "import sys, tpu_trainer\n"
        "experiment = tpu_trainer.Experiment('support.line_recipe', model_dir=sys.argv[1])\n"
        "settings = dict(params={'learning_rate': 0.05}, train_steps=6, batch_size=8)\n"
        "print(experiment.train(address='local', num_replicas=2, **settings)['workers'])"
    )
    assert isolated(sys.executable, "-c", code, tmp_path).stdout == "2\n"
    assert line_oracle.weights(tmp_path) == line_oracle.trained_by_numpy(6, rate=0.05)


def test_tf_trainer_on_two_workers_gives_what_keras_does(isolated, tmp_path):
    isolated(*PROGRAM, "keras_on_two_workers", tmp_path)
    assert (tmp_path / "saved" / "model.ckpt-5.index").exists()


def test_rays_old_import_path_trains_a_tf_keras_model_on_two_workers(isolated, tmp_path):
    program = ["-m", "support.on_ray", "old_path_on_two_workers", tmp_path]
    isolated(*processes.TPU_TRAINER, "run", *program)
    assert (tmp_path / "saved" / "model.ckpt-4.index").exists()


def test_tf_trainer_takes_a_tf_keras_model(tmp_path):
    on_ray.check_against_keras(tmp_path, 1, on_ray.make_tf_keras_model)


def test_tf_trainer_in_this_process_does_too(tmp_path):
    on_ray.check_against_keras(tmp_path, 1)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--address=127.0.0.1:1"], 1, "No Ray cluster answers at --address=127.0.0.1:1"),
        (["--address=nowhere"], 2, "local, auto or HOST:PORT"),
        (["-n", "2", "--use_gpu"], 2, "2 workers need a free GPU each"),
    ],
)
def test_a_cluster_that_cannot_serve_is_explained(isolated, tmp_path, flags, status, message):
    done = isolated(
        *processes.TPU_TRAINER, "demo", f"--model_dir={tmp_path}", *flags, status=status
    )
    assert message in done.stderr and "Traceback" not in done.stderr
