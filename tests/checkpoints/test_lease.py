import concurrent.futures
import dataclasses
import json
import os
import signal
import threading
import time

import pytest

from support import toy, trainers
from support.forking import Child
from tpu_trainer.checkpoints import Lease, lease
from tpu_trainer.common.errors import TrainerError


def test_a_second_trainer_is_refused_until_the_first_is_dead(tmp_path):
    folder = tmp_path / "run"
    first = Child(tmp_path / "log", trainers.train, folder)
    first.wait_until(lambda: "Saved" in first.output)
    with pytest.raises(lease.FolderInUseError, match=f"Only one trainer may use {folder}"):
        trainers.with_dropout(folder).train(toy.forever, steps=1)
    assert first.is_running()
    first.send(signal.SIGKILL)
    first.status()
    assert (
        trainers.with_dropout(folder).train(toy.forever, steps=1).get_variable_value("global_step")
        == 1
    )
    assert not lease.claims_on(str(folder))


def test_of_many_that_claim_at_once_exactly_one_wins(tmp_path):
    start, all_have_tried = threading.Barrier(6), threading.Barrier(6)

    def claim(folder):
        start.wait()
        try:
            with Lease(str(folder), "trainer"):
                all_have_tried.wait(60)
                return True
        except lease.FolderInUseError:
            all_have_tried.wait(60)
            return False

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        for attempt in range(10):
            assert sum(pool.map(claim, [tmp_path / str(attempt)] * 6)) == 1


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """Writes the claim of a holder on another machine."""
    monkeypatch.setattr(lease, "HEARTBEAT_SECS", 0.2)
    monkeypatch.setattr(lease, "SILENCE_SECS", 2)
    process = {**dataclasses.asdict(lease.ProcessId.current()), "host": "elsewhere"}

    def beat():
        (tmp_path / "draft").write_text(
            json.dumps({"process": process, "holds": True, "beat": time.time()})
        )
        os.replace(tmp_path / "draft", tmp_path / ".lease-remote")

    return beat


def test_a_holder_on_another_machine_is_known_by_its_heartbeat(tmp_path, remote):
    remote()
    threading.Timer(0.2, remote).start()
    with (
        pytest.raises(lease.FolderInUseError, match="on elsewhere"),
        Lease(str(tmp_path), "trainer"),
    ):
        pass
    with Lease(str(tmp_path), "trainer"):
        assert not (tmp_path / ".lease-remote").exists()


def test_a_holder_that_was_taken_for_dead_finds_out(tmp_path, remote):
    with Lease(str(tmp_path), "trainer") as held:
        (own,) = lease.claims_on(str(tmp_path))
        remote()
        os.remove(own)
        with pytest.raises(TrainerError, match="took over"):
            held.confirm()
