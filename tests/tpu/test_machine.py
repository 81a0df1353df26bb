"""Chips on a stand-in PCI bus, and what is done and said about them."""

import os
import sys

import pytest

from support import processes, toy
from tpu_trainer import UsageError
from tpu_trainer.machine import chips, runtime

PLUGIN = "TF_PLUGGABLE_DEVICE_LIBRARY_PATH"


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    monkeypatch.setattr(
        os, "environ", {**os.environ, chips.PCI_FOLDER_VARIABLE: str(tmp_path / "pci")}
    )
    os.environ.pop("TPU_LOAD_LIBRARY", None)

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
