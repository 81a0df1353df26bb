"""deploy/start-services.sh, boot after boot. The installer, systemd and curl only keep a log."""

import os
import shutil

import pytest

from support import processes

DEPLOY = processes.TESTS.parent / "deploy"
pytestmark = pytest.mark.skipif(not DEPLOY.exists(), reason="It needs a checkout.")


def setting(root, unit, name):
    """As systemd has it: the last value, in the unit or its drop-ins."""
    units = root / "etc/systemd/system"
    files = [units / f"{unit}.service", *sorted(units.glob(f"{unit}.service.d/*.conf"))]
    lines = [line.partition("=") for file in files for line in file.read_text().splitlines()]
    return [value for key, _, value in lines if key == name][-1]


@pytest.fixture
def boot(tmp_path):
    deploy, log = shutil.copytree(DEPLOY, tmp_path / "deploy"), tmp_path / "log"
    (tmp_path / "etc/systemd/system").mkdir(parents=True)
    stand_ins = {
        "install-tpu-vm.sh": f'mkdir -p "$1"; echo install $2 >> {log}; exit ${{FAIL:-0}}',
        "systemctl": f'[ "$1" = daemon-reload ] || echo "$@" >> {log}',
        "curl": "echo $WORKER",
        "sync": "",
    }
    for name, text in stand_ins.items():
        (deploy / name).write_text(f"#!/bin/sh\n{text}\n")
        (deploy / name).chmod(0o755)

    def boot(status=0, **variables):
        log.write_text("")
        machine = {"DESTDIR": str(tmp_path), "PATH": f"{deploy}:{os.environ['PATH']}"}
        recipe = {} if "SCRIPT" in variables else {"MODEL_DIR": "runs/a"}
        settings = recipe | machine | variables
        processes.run([deploy / "start-services.sh"], status, settings)
        return log.read_text().splitlines()

    return boot


def test_it_installs_until_that_has_worked_and_starts_nothing_before(boot, tmp_path):
    assert boot(1, FAIL="1") == ["install"]
    assert boot(FLAGS="--a=1") == ["install", "start tpu-trainer tpu-trainer-eval"]
    assert boot(FLAGS="--a=2\n--b") == ["start tpu-trainer tpu-trainer-eval"]
    assert (tmp_path / "etc/tpu-trainer.env").read_text() == "MODEL_DIR=runs/a\nFLAGS=--a=2 --b\n"
    assert (tmp_path / "etc/systemd/system/tpu-trainer-eval.service").exists()


def test_every_host_of_a_pod_has_a_worker_and_the_first_trains(boot, tmp_path):
    assert boot(TPU_NAME="pod", WORKER="1") == ["install", "start tpu-trainer-worker"]
    assert boot(TPU_NAME="pod", WORKER="0") == [
        "start tpu-trainer-worker",
        "start tpu-trainer tpu-trainer-eval",
    ]
    assert "TPU_NAME=pod\nTPU_LOAD_LIBRARY=0\n" in (tmp_path / "etc/tpu-trainer.env").read_text()


def test_a_script_has_a_sidecar_only_if_it_has_flags_for_one(boot, tmp_path):
    assert boot(SCRIPT="main.py", FLAGS="--do_train") == ["install", "start tpu-trainer"]
    assert boot(SCRIPT="main.py", EVAL_FLAGS="") == ["start tpu-trainer tpu-trainer-eval"]
    assert (tmp_path / "etc/tpu-trainer.env").read_text() == "SCRIPT=main.py\nEVAL_FLAGS=\n"
    assert setting(tmp_path, "tpu-trainer", "ExecStart").endswith(" run $SCRIPT $FLAGS")
    assert " run --sidecar $SCRIPT " in setting(tmp_path, "tpu-trainer-eval", "ExecStart")


def test_a_recipe_after_a_script_keeps_nothing_of_it(boot, tmp_path):
    boot(SCRIPT="main.py", CODE_DIR=str(tmp_path))
    assert setting(tmp_path, "tpu-trainer-eval", "WorkingDirectory") == str(tmp_path)
    boot()
    for unit, command in {"tpu-trainer": "train", "tpu-trainer-eval": "eval"}.items():
        assert setting(tmp_path, unit, "ExecStart").split()[1] == command
        assert setting(tmp_path, unit, "WorkingDirectory") == "/"


def test_it_installs_again_when_the_requirements_change(boot, tmp_path):
    requirements, start = tmp_path / "requirements.txt", "start tpu-trainer tpu-trainer-eval"
    requirements.write_text("sentencepiece\n")
    assert boot(CODE_DIR=str(tmp_path)) == [f"install {requirements}", start]
    assert boot(CODE_DIR=str(tmp_path)) == [start]
    requirements.write_text("no-such-package\n")
    assert boot(1, CODE_DIR=str(tmp_path), FAIL="1") == [f"install {requirements}"]
    requirements.write_text("sentencepiece\n")  # The failed install may have changed anything.
    assert boot(CODE_DIR=str(tmp_path)) == [f"install {requirements}", start]


@pytest.mark.parametrize(
    "variables",
    [{"SCRIPT": "main.py", "MODEL_DIR": "runs/a"}, {"CODE_DIR": "."}, {"CODE_DIR": "/no/such"}],
)
def test_wrong_variables_change_nothing(boot, tmp_path, variables):
    assert boot(2, **variables) == []
    assert not (tmp_path / "etc/tpu-trainer.env").exists()
