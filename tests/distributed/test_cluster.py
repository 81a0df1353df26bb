import json
import random

import pytest

from tpu_trainer import RunConfig, UnsupportedError, UsageError
from tpu_trainer.machine import cluster

JOBS = {"worker": ["b:2", "c:3"], "chief": ["a:1"], "evaluator": ["d:4"]}


@pytest.mark.parametrize(
    ("kind", "index", "expected"),
    [("chief", 0, (True, 0, 3)), ("worker", 1, (False, 2, 3)), ("evaluator", 0, (False, 0, 0))],
)
def test_the_config_knows_its_task(monkeypatch, kind, index, expected):
    given = {"cluster": JOBS, "task": {"type": kind, "index": index}, "model_dir": "there"}
    monkeypatch.setenv("TF_CONFIG", json.dumps(given))
    config = RunConfig()
    assert (config.is_chief, config.global_id_in_cluster, config.num_worker_replicas) == expected
    assert (config.task_type, config.task_id, config.model_dir) == (kind, index, "there")


def test_parameter_servers_are_refused_by_name():
    with pytest.raises(UnsupportedError, match="Parameter servers"):
        cluster.parse(json.dumps({"cluster": JOBS | {"ps": ["e:5"]}, "task": {"type": "chief"}}))


def test_any_text_gives_a_place_in_the_cluster_or_is_refused():
    rng, outcomes = random.Random(0), set()
    odd = [None, 1, -1, 1.5, True, "", "x", [], {}, ["a:1", "a:1"], ["a"], ["a:99999"], [1], "1"]
    for _ in range(1000):
        task = {"type": rng.choice([*JOBS, *odd]), "index": rng.choice([0, 0, 1, *odd])}
        jobs = JOBS | {rng.choice([*JOBS, "master", "other"]): rng.choice([["z:9"], *odd])}
        text = json.dumps({"cluster": rng.choice([jobs, jobs, *odd[:3]]), "task": task})
        try:
            found = cluster.parse(text[: rng.choice([None, None, -1])])
            assert 0 <= found.index < found.workers >= found.neighbours
            outcomes.add(found.workers)
        except UsageError:
            outcomes.add("refused")
    assert outcomes >= {1, 3, "refused"}
