"""The real resolver and client against a stand-in of the API. The CPU stands in for the chips."""

import os
import socket

import pytest
import tensorflow as tf
from oauth2client.client import (
    AccessTokenCredentials,
    ApplicationDefaultCredentialsError,
    GoogleCredentials,
)

from support import toy
from support.cloud_api import READY, CloudApi
from tpu_trainer import ProgressHook, UsageError, cli
from tpu_trainer.common.errors import DevicesLostError, TransientError
from tpu_trainer.devices import cloud, preemption, topology, tpu


@pytest.fixture
def api(monkeypatch, tmp_path):
    with CloudApi() as server:
        settings = {"TPU_API_DISCOVERY_URL": f"{server.url}discovery", "no_proxy": "127.0.0.1"}
        monkeypatch.setattr(os, "environ", {**os.environ, **settings})
        token = AccessTokenCredentials("token", "tests")
        monkeypatch.setattr(GoogleCredentials, "get_application_default", lambda: token)
        monkeypatch.setattr("cloud_tpu_client.client._GCE_METADATA_ENDPOINT", server.url[:-1])
        monkeypatch.setattr("urllib.request._opener", None)  # It remembers the proxies.
        monkeypatch.setattr(cloud, "_PRODUCT_NAME", tmp_path / "product_name")
        monkeypatch.setattr(cloud, "POLL_SECS", 0.02)
        monkeypatch.setattr(preemption, "POLL_SECS", 0.02)
        monkeypatch.setattr(preemption, "EXIT_SECS", 600)
        monkeypatch.setattr(tpu, "_connections", {})
        monkeypatch.setattr(tpu, "_start", lambda *_: topology.plausible(cores=1, hosts=1))
        strategy = tf.distribute.OneDeviceStrategy("CPU:0")
        monkeypatch.setattr(tpu.Connection, "strategy_for", lambda *_: strategy)
        yield server
        server.shutdown()


def resolver():
    return tpu.resolve("mine", "zone", "project")  # With both, it asks no metadata server.


def test_it_waits_through_errors_and_slow_answers(api, monkeypatch, logged):
    named = resolver()
    monkeypatch.setattr(cloud, "ANSWER_SECS", 2)
    api.answers = [404, 404, 503, 3.0, *[{"state": "CREATING"}] * 2, READY]
    tpu.connect(named)
    assert list(tpu._connections) == [f"grpc://127.0.0.1:{api.server_port}"]
    assert api.asked_for == {"/v1/projects/project/locations/zone/nodes/mine"}
    said = ["A queued resource has no node", "HTTP 503", "no answer in 2 s", "CREATING"]
    for line, words in zip(logged, said, strict=True):
        assert words in line


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (400, UsageError, "Check its name, zone and project"),
        (404, DevicesLostError, "otherwise check the name, zone and project"),
        (403, UsageError, "tpu.nodes.get permission"),
        ({"state": "PREEMPTED"}, DevicesLostError, "is PREEMPTED"),
        ({"state": "CREATING"}, DevicesLostError, r"not ready within 0\.2 s: it is CREATING"),
        (500, DevicesLostError, "HTTP 500"),
    ],
)
def test_a_named_tpu_never_falls_back(api, tmp_path, answer, error, message):
    api.answers, os.environ["TPU_TRAINER_TPU_TIMEOUT"] = [answer], "0.2"
    with pytest.raises(error, match=message):
        toy.estimator(tmp_path, shards=1, config={"cluster": resolver()}).train(
            toy.forever, steps=1
        )


@pytest.mark.parametrize(
    "loss", [{"state": "PREEMPTED"}, {"state": "READY", "health": "UNHEALTHY_MAINTENANCE"}, 404]
)
def test_training_outlasts_the_apis_errors_and_ends_when_the_tpu_goes(api, tmp_path, logged, loss):
    class Trouble(ProgressHook):
        def after_create_session(self, session, coord):
            api.answers = [500, READY, READY, loss]

    estimator = toy.estimator(tmp_path, shards=1, config={"cluster": resolver()})
    with pytest.raises(DevicesLostError, match="TPU mine"):
        estimator.train(toy.forever, [Trouble()], steps=10**9)
    assert any("HTTP 500). Carrying on" in line for line in logged)


@pytest.mark.parametrize(
    ("answer", "metadata_status", "status", "message"),
    [
        ({"state": "PREEMPTED"}, 200, 75, "TPU mine is PREEMPTED. Run the same command again"),
        (404, 200, 75, "A queued resource has no node"),
        (READY, 503, 75, "The metadata server did not give TPU mine's zone"),
        (READY, 404, 2, "Pass --tpu_zone and --gcp_project"),
    ],
)
def test_the_command_exits_2_only_for_what_cannot_pass(
    api, monkeypatch, capsys, tmp_path, answer, metadata_status, status, message
):
    api.answers, api.metadata_status = [answer], metadata_status
    os.environ["TPU_TRAINER_TPU_TIMEOUT"] = "0.2"
    assert cli.main(["demo", "--tpu=mine", f"--model_dir={tmp_path / 'run'}"]) == status
    assert message in capsys.readouterr().err
    assert api.asked_for <= {"/v1/projects/ours/locations/near/nodes/mine"}


@pytest.mark.parametrize(
    ("machine", "error"), [("Google Compute Engine", TransientError), ("ThinkPad", UsageError)]
)
def test_only_googles_machines_can_expect_a_metadata_server(
    api, monkeypatch, tmp_path, machine, error
):
    def failing_with(error):
        def fail(*_):
            raise error

        return fail

    (tmp_path / "product_name").write_text(machine)
    no_credentials = failing_with(ApplicationDefaultCredentialsError("none"))
    monkeypatch.setattr(GoogleCredentials, "get_application_default", no_credentials)
    with pytest.raises(error, match="TPU mine"):
        tpu.connect(resolver())
    monkeypatch.setattr(socket, "getaddrinfo", failing_with(socket.gaierror("unknown")))
    with pytest.raises(error, match="--tpu_zone and --gcp_project"):
        tpu.resolve("mine")
