"""Two hosts of two cores, behind real gRPC servers, and a coordinator with no chips of its own."""

import re
import signal

import pytest

from support import pod, processes, toy, trainers
from support.forking import Child
from tpu_trainer import checkpoints

pytestmark = pytest.mark.runs_on("TPU")


@pytest.fixture
def hosts(tmp_path):
    addresses = processes.free_addresses(2)
    process = Child(tmp_path / "hosts", pod.serve, addresses, 0, 1)
    process.master = ",".join(f"grpc://{each}" for each in addresses)
    yield process
    if process.is_running():
        process.send(signal.SIGKILL)


def test_a_pod_trains_evaluates_and_predicts_as_one_cpu_does(tmp_path, folder, hosts):
    coordinator = Child(tmp_path / "log", pod.on_simulated_cores, pod.tour, hosts.master, tmp_path)
    assert coordinator.status() == 0, coordinator.output
    assert f"Running {pod.CORES} replicas on {pod.CORES} TPU cores of 2 hosts" in coordinator.output
    pod.check_tour(coordinator.output, tmp_path, folder)


def test_collectives_and_split_models_span_the_hosts(tmp_path, hosts):
    arguments = pod.split_models, hosts.master, tmp_path
    coordinator = Child(tmp_path / "log", pod.on_simulated_cores, *arguments)
    assert coordinator.status() == 0, coordinator.output
    assert "2 replicas on 4 TPU cores of 2 hosts" in coordinator.output


@pytest.mark.parametrize("input_fn", [trainers.shuffled, pod.shared_out])
def test_a_signal_ends_the_call_and_the_run_continues_exactly(tmp_path, hosts, input_fn):
    def start(name, max_steps):
        arguments = pod.train, hosts.master, tmp_path / name, input_fn, max_steps
        return Child(tmp_path / f"{name}{max_steps}.log", pod.on_simulated_cores, *arguments)

    first = start("run", 10**9)
    first.wait_until(lambda: "reached" in first.output)
    first.send(signal.SIGTERM)
    assert first.status() == 143, first.output
    reached = int(re.findall(r"reached (\d+)", first.output)[-1])
    assert checkpoints.latest_global_step(str(tmp_path / "run")) == reached
    for name in ("run", "whole"):
        again = start(name, reached + 5)
        assert again.status() == 0, again.output
    both = (trainers.with_dropout(tmp_path / name) for name in ("run", "whole"))
    toy.assert_same_weights(*both, tolerance=0)


def test_a_coordinator_with_chips_of_its_own_is_told_to_leave_them(tmp_path, hosts):
    coordinator = Child(tmp_path / "log", pod.train, hosts.master, tmp_path, pod.shared_out, 1)
    assert coordinator.status() == 1
    assert "Start it with TPU_LOAD_LIBRARY=0" in coordinator.output


def test_a_pod_that_goes_away_is_noticed(tmp_path, hosts):
    arguments = pod.train, hosts.master, tmp_path / "run", pod.shared_out, 10**9
    coordinator = Child(tmp_path / "log", pod.on_simulated_cores, *arguments)
    try:
        coordinator.wait_until(lambda: "Saved" in coordinator.output)
        hosts.send(signal.SIGKILL)
        coordinator.wait_until(lambda: "same command again" in coordinator.output, secs=100)
    finally:
        if coordinator.is_running():
            coordinator.send(signal.SIGKILL)
