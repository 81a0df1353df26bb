"""Chips on a stand-in PCI bus, and what is done and said about them."""

import os
import random
import signal
import subprocess
import sys

import pytest

from support import processes, toy
from tpu_trainer import UsageError
from tpu_trainer.bootstrap import chips, pod_worker, runtime
from tpu_trainer.common.errors import TrainerError

PLUGIN = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {**os.environ, "TPU_TRAINER_PCI_DEVICES": str(tmp_path / "pci")}
    )
    for name in [name for name in os.environ if name.startswith(("TPU_LOAD_", "GCS_READ"))]:
        del os.environ[name]
    monkeypatch.setattr(chips, "LOCK_FILE", str(tmp_path / "lockfile"))
    monkeypatch.setattr(runtime, "_why_chips_were_left", None)
    monkeypatch.setattr(runtime, "_were_variables_set", False)
    monkeypatch.setattr(sys, "argv", ["train.py"])

    def plug_in(*devices, **installed):
        for slot, device in enumerate(devices):
            folder = tmp_path / "pci" / f"0000:00:0{slot}.0"
            folder.mkdir(parents=True)
            (folder / "vendor").write_text("0x1ae0\n")
            (folder / "device").write_text(f"{device}\n")
        for name, version in installed.items():
            folder = tmp_path / "site" / f"{name}-{version}.dist-info"
            folder.mkdir(parents=True)
            (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (tmp_path / "site" / "libtpu").mkdir(parents=True)
        for name in ("__init__.py", "libtpu.so"):
            (tmp_path / "site" / "libtpu" / name).touch()
        monkeypatch.delitem(sys.modules, "libtpu", raising=False)
        monkeypatch.syspath_prepend(tmp_path / "site")

    return plug_in


def test_googles_other_devices_are_not_chips(plug_in):
    plug_in("0x0042", "0x0063", "0x0063")
    assert chips.find() == chips.Chips("v5e", 2)


def test_chips_with_the_wrong_wheel_never_run_on_the_cpu(plug_in, tmp_path):
    plug_in("0x005e")
    with pytest.raises(UsageError, match=r"pip install tensorflow-tpu==2\.20\.0 libtpu==0\.0\.21"):
        toy.estimator(tmp_path / "run", shards=1).train(toy.forever, steps=1)
    done = processes.run([*processes.TPU_TRAINER, "doctor"], status=1)
    assert "1 TPU v4 chip" in done.stdout and runtime.install_command() in done.stdout


@pytest.mark.parametrize(("device", "needs_plugin"), [("0x006f", True), ("0x0027", False)])
def test_newer_chips_get_their_variables(plug_in, tmp_path, device, needs_plugin):
    plug_in(device, tensorflow_tpu="2.20.0", libtpu="0.0.21")
    runtime.set_variables()
    library = str(tmp_path / "site" / "libtpu" / "libtpu.so")
    assert os.environ.get(PLUGIN) == (library if needs_plugin else None)
    assert runtime.problem_with(chips.find()) is None


def test_a_pods_coordinator_leaves_its_chips_to_the_worker(plug_in):
    plug_in("0x0063", tensorflow_tpu="2.20.0", libtpu="0.0.21")
    os.environ["TPU_NAME"] = "pod"
    runtime.set_variables()
    assert (os.environ["TPU_LOAD_LIBRARY"], PLUGIN in os.environ) == ("0", False)


def test_the_pods_worker_gets_them_and_no_read_cache(plug_in, monkeypatch):
    plug_in("0x0063", tensorflow_tpu="2.20.0", libtpu="0.0.21")
    os.environ["TPU_NAME"], started = "pod", []
    monkeypatch.setattr(os, "execv", lambda program, _: started.append(os.path.basename(program)))
    pod_worker.start()
    assert started == ["start_grpc_tpu_worker"] and os.environ[PLUGIN].endswith("libtpu.so")
    assert os.environ["GCS_READ_CACHE_MAX_SIZE_MB"] == "0" and "TPU_LOAD_LIBRARY" not in os.environ


@pytest.mark.parametrize(
    ("devices", "message"),
    [([], "there are none"), (["0x006f"], "v2 to v5p"), (["0x005e"], "Install it")],
)
def test_a_worker_that_cannot_run_says_why(plug_in, monkeypatch, devices, message):
    plug_in(*devices)
    monkeypatch.setattr(runtime, "version_of", lambda package: None)
    with pytest.raises(UsageError, match=message):
        pod_worker.start()


def test_a_program_that_names_a_pod_itself_leaves_the_chips_alone(plug_in, tmp_path):
    plug_in("0x0063", tensorflow_tpu="2.20.0", libtpu="0.0.21")
    sys.argv += ["--use_tpu", "--tpu_name", "pod"]
    runtime.set_variables()
    assert (os.environ["TPU_LOAD_LIBRARY"], PLUGIN in os.environ) == ("0", False)
    with pytest.raises(TrainerError, match="has --tpu_name=pod, but its RunConfig names no TPU"):
        toy.estimator(tmp_path / "run", shards=1).train(toy.forever, steps=1)


def test_the_last_value_of_a_programs_flag_names_its_tpu():
    rng = random.Random(0)
    for _ in range(500):
        flag, arguments = rng.choice(["tpu", "tpu_name", "master"]), []
        for _ in range(rng.randrange(1, 4)):
            value = rng.choice(["pod", "grpc://a:1,b=2", "", "local", "None", "True"])
            arguments += rng.choices(["--tpu_zone=z", "tpu", "--use_tpu", "=", "é", "-"], k=2)
            dashes = rng.choice(["-", "--"])
            arguments += rng.choice([[f"{dashes}{flag}={value}"], [dashes + flag, value]])
        is_remote = value.startswith(("pod", "grpc"))
        assert runtime.tpu_in_arguments(arguments) == (f"--{flag}={value}" if is_remote else None)
    assert runtime.tpu_in_arguments(["--tpu", "--steps=3", "--master"]) is None


def test_chips_in_use_are_left_alone_and_their_owner_is_named(plug_in, tmp_path):
    plug_in("0x0063", tensorflow_tpu="2.20.0", libtpu="0.0.21")
    lock = f"import fcntl; fcntl.lockf(f := open({chips.LOCK_FILE!r}, 'w'), fcntl.LOCK_EX)"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-u", "-c", f"{lock}; input('x')"], **pipes) as owner:
        owner.stdout.read(1)
        runtime.set_variables()
        owner.communicate(b"\n")
    assert (os.environ["TPU_LOAD_LIBRARY"], PLUGIN in os.environ) == ("0", False)
    with pytest.raises(TrainerError, match=f"already in use by process {owner.pid},"):
        toy.estimator(tmp_path / "run", shards=1).train(toy.forever, steps=1)
    assert chips.owner() is None  # The file outlives its lock.


@pytest.mark.parametrize(
    ("given", "size", "block"),
    [
        ({}, "0", "64"),
        ({"GCS_READ_CACHE_MAX_SIZE_MB": "512", "GCS_READ_CACHE_BLOCK_SIZE_MB": "8"}, "512", "8"),
        ({"GCS_READAHEAD_BUFFER_SIZE_BYTES": "1000"}, "0", None),
    ],
)
def test_the_tpu_wheels_read_cache_is_off_unless_it_is_asked_for(plug_in, given, size, block):
    plug_in(tensorflow_tpu="2.20.0")
    os.environ.update(given)
    runtime.set_variables()
    assert os.environ["GCS_READ_CACHE_MAX_SIZE_MB"] == size
    assert os.environ.get("GCS_READ_CACHE_BLOCK_SIZE_MB") == block


def test_a_read_cache_that_is_already_on_is_warned_of_once(plug_in, logged):
    plug_in(tensorflow_tpu="2.20.0")
    runtime._warn_of_the_read_cache.cache_clear()
    runtime.prepare()
    runtime.prepare()
    assert len(logged) == 1 and "GCS_READ_CACHE_MAX_SIZE_MB=0" in logged[0]


@pytest.mark.parametrize(
    ("ending", "status"), [("os.abort()", -signal.SIGABRT), ("raise ImportError('no')", 1)]
)
def test_what_tensorflow_said_as_it_failed_to_load_is_shown(tmp_path, ending, status):
    said = "F0000 00:00 init.cc:1] Check failed: no such symbol"
    (tmp_path / "tensorflow.py").write_text(
        "import os, resource\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        f"os.write(2, b'{said}\\n    @ 0x7f00 (unknown)\\n')\n"
        f"{ending}\n"
    )
    broken = {"PYTHONPATH": processes.python_path(tmp_path)}
    assert said in processes.run([*processes.TPU_TRAINER, "demo"], status, broken).stderr
    assert said in processes.run([*processes.TPU_TRAINER, "doctor"], 1, broken).stdout


def test_a_libtpu_that_would_abort_is_refused_before_the_import(plug_in):
    plug_in(tensorflow_tpu="2.20.0", libtpu="0.0.55")
    with pytest.raises(UsageError, match=r"pip install libtpu==0\.0\.21"):
        runtime.set_variables()


def test_kaggle_and_colab_name_their_tpus(plug_in):
    os.environ["COLAB_TPU_ADDR"] = "10.0.0.2:8470"
    assert runtime.tpu_in_environment() == "grpc://10.0.0.2:8470"
    os.environ["TPU_NAME"] = "local"
    assert runtime.tpu_in_environment() == runtime.LOCAL


def test_the_doctors_selftest_passes_here():
    found = processes.last_line(
        processes.run([*processes.TPU_TRAINER, "doctor", "--selftest"]).stdout
    )
    assert (found["ok"], found["devices"], found["selftest"]["device"]) == (True, ["CPU:0"], "CPU")
