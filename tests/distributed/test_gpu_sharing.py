"""Who gets a machine's GPUs. Files stand in for them."""

import json
import os

import pytest

from tpu_trainer import checkpoints
from tpu_trainer.bootstrap import gpus
from tpu_trainer.checkpoints import finished_marker
from tpu_trainer.cli import parser, startup

HERE = ["localhost:1", "127.0.0.1:2"]
APART = ["a.invalid:1", "b.invalid:1"]


@pytest.mark.parametrize(
    ("present", "workers", "task", "given", "visible", "grows"),
    [
        (4, HERE, ("worker", 0), None, "0,1", False),
        (5, HERE, ("worker", 1), None, "2,3", False),
        (1, HERE, ("worker", 1), None, "0", True),
        (4, HERE, ("worker", 1), "3,2", "3,2", True),
        (4, APART, ("worker", 1), None, None, False),
        (4, [*APART, "a.invalid:2", "b.invalid:2"], ("worker", 2), None, "2,3", False),
        (4, [*APART, "a.invalid:2"], ("worker", 1), None, "0,1", False),
        (4, HERE[:1], ("worker", 0), None, None, False),
        (4, HERE[:1], ("evaluator", 0), None, "", False),
        (4, HERE, ("evaluator", 0), "3", "3", True),
        (4, APART, ("evaluator", 0), None, None, False),
    ],
)
def test_tasks_on_one_machine_share_its_gpus(
    monkeypatch, tmp_path, present, workers, task, given, visible, grows
):
    for name in [*range(present), "ctl", "-uvm"]:
        (tmp_path / f"nvidia{name}").touch()
    monkeypatch.setattr(gpus, "_DEVICE_FILES", tmp_path)
    tasks = {"cluster": {"worker": workers}, "task": {"type": task[0], "index": task[1]}}
    own = {"CUDA_VISIBLE_DEVICES": given} if given else {}
    monkeypatch.setattr(os, "environ", {"TF_CONFIG": json.dumps(tasks), **own})
    gpus.share()
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == visible
    assert ("TF_FORCE_GPU_ALLOW_GROWTH" in os.environ) == grows


def test_commands_that_read_a_run_leave_the_gpus_to_its_trainer(monkeypatch, tmp_path):
    def on_the_cpu():
        return [
            line
            for line in ("train", "eval", "eval --eval_once", "predict")
            if startup.trainer_needs_gpus(parser.parse([*line.split(), f"--model_dir={tmp_path}"]))
        ]

    assert on_the_cpu() == ["eval"]
    with checkpoints.Lease(str(tmp_path), "trainer"):
        assert on_the_cpu() == ["eval", "eval --eval_once", "predict"]
        with monkeypatch.context() as chosen:
            chosen.setenv("CUDA_VISIBLE_DEVICES", "1")
            assert on_the_cpu() == []
    finished_marker.note_finished(str(tmp_path), 10, early=False)
    assert on_the_cpu() == []
