import json
import random

import pytest
import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer import RunConfig, TPUEstimator, UnsupportedError, UsageError
from tpu_trainer.bootstrap import cluster

JOBS = {"worker": ["b:2", "c:3"], "chief": ["a:1"], "evaluator": ["d:4"]}
CHIEF = {"type": "chief", "index": 0}


@pytest.mark.parametrize(
    ("kind", "index", "expected"),
    [("chief", 0, (True, 0, 3)), ("worker", 1, (False, 3, 3)), ("evaluator", 0, (False, None, 0))],
)
def test_the_config_knows_its_task(monkeypatch, kind, index, expected):
    given = {"cluster": JOBS, "task": {"type": kind, "index": index}, "model_dir": "there"}
    monkeypatch.setenv("TF_CONFIG", json.dumps(given))
    config = RunConfig()
    assert (config.is_chief, config.global_id_in_cluster, config.num_worker_replicas) == expected
    assert (config.task_type, config.task_id, config.model_dir) == (kind, index, "there")


def test_a_tasks_own_address_is_not_taken_for_a_tpu(monkeypatch, tmp_path, folder):
    jobs = {"chief": ["localhost:1"], "ps": ["localhost:2"]}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": jobs, "task": CHIEF}))
    estimator = toy.estimator(tmp_path / "run", shards=2).train(toy.forever, max_steps=12)
    assert estimator.config.master == "grpc://localhost:1"
    toy.assert_same_weights(estimator, toy.estimator(folder))


def test_a_config_of_several_workers_does_not_train_alone(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("TF_CONFIG", json.dumps({"cluster": JOBS, "task": CHIEF}))
        config = RunConfig(model_dir=tmp_path)
    with pytest.raises(UsageError, match="made for 3 workers"):
        TPUEstimator(toy.classifier(), config=config).train(toy.forever)


def test_sync_replicas_optimizer_is_refused_by_name(tmp_path):
    def optimize(loss):
        optimizer = tf.train.SyncReplicasOptimizer(tf.train.GradientDescentOptimizer(0.1), 1)
        return optimizer.minimize(loss, tf.train.get_global_step())

    with pytest.raises(UnsupportedError, match="SyncReplicasOptimizer"):
        toy.estimator(tmp_path, toy.classifier(optimize=optimize)).train(toy.forever, steps=1)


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
