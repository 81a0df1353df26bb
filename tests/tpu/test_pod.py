import re
import signal

import pytest

from support import pod, processes, toy
from support.forking import Child


def test_each_host_reads_its_own_input_and_a_lost_host_is_noticed(tmp_path, folder):
    addresses = processes.free_addresses(2)
    hosts = [Child(tmp_path / f"host{index}", pod.serve, addresses, index) for index in range(2)]
    coordinator = Child(tmp_path / "log", pod.coordinate, addresses, tmp_path)
    try:
        coordinator.wait_until(lambda: "loss =" in coordinator.output.partition("scored")[2])
        hosts[1].send(signal.SIGKILL)
        coordinator.wait_until(lambda: "DevicesLostError" in coordinator.output, secs=100)
    finally:
        for each in [coordinator, *hosts]:
            if each.is_running():
                each.send(signal.SIGKILL)
    alone = toy.estimator(folder)
    for name in ("shared_out", "forever"):
        toy.assert_same_weights(toy.estimator(tmp_path / name), alone)
    before, _, after = coordinator.output.partition("shared_out/model.ckpt-12")
    assert "one reads for them all" in after and "one reads for them all" not in before
    loss, predictions = re.search(r"scored (\S+) (\d+)", coordinator.output).groups()
    assert (float(loss), predictions) == (pytest.approx(alone.evaluate(toy.once)["loss"]), "64")
