"""A model that is split over replicas or cores has the numbers of a whole one."""

import numpy as np
import pytest

from simulators import devices
from support import split_model, toy
from tpu_trainer import InputPipelineConfig, TPUEstimatorSpec, UnsupportedError, UsageError
from tpu_trainer.devices import topology


@pytest.mark.parametrize(
    ("replicas", "batch_ways", "handle_of"),
    [
        (2, 1, split_model.by_the_context),
        (4, 1, split_model.by_an_input),
        (4, 2, split_model.by_placement),
    ],
)
def test_a_split_model_trains_evaluates_and_decodes(tmp_path, replicas, batch_ways, handle_of):
    estimator = split_model.estimator(tmp_path, replicas, batch_ways, handle_of=handle_of)
    split_model.check_results(estimator.train(toy.forever, max_steps=10), steps=10)


@pytest.mark.runs_on("CPU", "GPU")
def test_a_checkpoint_resumes_on_another_mesh(tmp_path):
    split_model.estimator(tmp_path, 2).train(toy.forever, max_steps=4)
    resumed = split_model.estimator(tmp_path, 8, batch_ways=2).train(toy.forever, max_steps=8)
    toy.assert_same_weights(resumed, toy.train_in_a_session(split_model.whole_model, 8))


def test_whole_weights_stay_on_the_host(tmp_path):
    trained = split_model.estimator(tmp_path, 2).train(toy.forever, max_steps=1)
    stored = [key for key in trained._idle_workspaces["train"]._left_over if type(key) is tuple]
    homes = {key[0].name: key[1].name for key in stored if len(key) == 2}
    assert (homes["hidden"], homes["Variable"]) == ("HOST", "DEVICES")


@pytest.mark.parametrize(
    ("handle_of", "error", "message"),
    [
        (lambda s: split_model.by_the_context([*s, s[0]]), UsageError, "2 replicas.*received 3"),
        (
            lambda s: [split_model.by_the_context(s), s[1].handle][1],
            UnsupportedError,
            "replica 1's",
        ),
    ],
)
def test_slices_that_do_not_match_the_replicas_are_refused(tmp_path, handle_of, error, message):
    with pytest.raises(error, match=message):
        split_model.estimator(tmp_path, 2, handle_of=handle_of).train(toy.forever, max_steps=1)


def test_a_contrastive_loss_sees_the_global_batch(tmp_path):
    split_model.check_contrastive(tmp_path, replicas=devices.COUNT or 2)


def partitioning(dims, cores=2):
    return {
        "num_cores_per_replica": cores,
        "input_partition_dims": dims,
        "per_host_input_for_training": InputPipelineConfig.PER_HOST_V2,
    }


def test_a_replica_on_two_cores_has_the_same_numbers_and_batch(tmp_path):
    replicas, seen = devices.COUNT // 2 if devices.KIND == "TPU" else 2, []

    def model_fn(features, labels, mode, params):
        context = params["context"]
        assignment = context.device_assignment
        seen.append((params["batch_size"], assignment.num_cores_per_replica, context.num_cores))
        assert context.device_for_replica(replicas - 1)[1] == 2 * replicas - 2
        return toy.classifier()(features, labels, mode, params)

    estimator = toy.estimator(tmp_path, model_fn, shards=replicas, tpu=partitioning([[1, 2], None]))
    weights = toy.train_in_a_session(toy.classifier(), steps=6)
    toy.assert_same_weights(estimator.train(toy.forever, steps=6), weights)
    logits = [each["logits"] for each in estimator.predict(toy.once)]
    np.testing.assert_allclose(
        logits, np.tanh(toy.X @ weights["hidden"]) @ weights["out"], atol=1e-5
    )
    assert set(seen) == {(16 // replicas, 2, 2 * replicas)}


@pytest.mark.runs_on("TPU")
def test_each_core_gets_its_tile_even_if_they_do_not_divide_the_input(tmp_path):
    replicas = devices.COUNT // 2

    def model_fn(features, mode, params):
        return TPUEstimatorSpec(mode, features * toy.weight("scale", [3]))

    def input_fn(params):
        return toy.once(params).map(lambda features, _: features[:, :3])

    estimator = toy.estimator(tmp_path, model_fn, shards=replicas, tpu=partitioning([[1, 2], None]))
    with devices.tracing() as events:
        predicted = np.array(list(estimator.predict(input_fn)))
    np.testing.assert_allclose(predicted / toy.X[:, :3], [predicted[0] / toy.X[0, :3]] * 64, 1e-5)
    assert {each.detail for each in events if each.what == "tile"} == {f"[{16 // replicas},2]"}


@pytest.mark.runs_on("TPU")
def test_slices_reach_every_core_of_their_replica(tmp_path):
    estimator = split_model.estimator(tmp_path, devices.COUNT // 2, cores=2)
    split_model.check_results(estimator.train(toy.forever, max_steps=10), steps=10)


@pytest.mark.runs_on("CPU")
@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([[1, 4]], r"product must be num_cores_per_replica, 2; received \[1, 4\]"),
        ([None, [1, 2]], r"each axis of labels, of shape \(8,\)"),
        ([{"image": [1, 2]}], r"only the keys of features.*image"),
    ],
)
def test_partitions_that_a_tpu_would_refuse_are_refused_anywhere(tmp_path, dims, message):
    with pytest.raises(UsageError, match=message):
        toy.estimator(tmp_path, shards=2, tpu=partitioning(dims)).train(toy.forever, steps=1)


@pytest.mark.parametrize("hosts", [1, 2, 3])
@pytest.mark.parametrize("cores_per_replica", [1, 2, 8])
def test_an_imagined_tpu_gives_each_replica_cores_of_its_own(hosts, cores_per_replica):
    for replicas in range(hosts, 17, hosts):
        grid = topology.plausible(replicas * cores_per_replica, hosts)
        assignment = topology.assign(grid, cores_per_replica)
        cores = {
            assignment.tpu_device(replica, core)
            for replica in range(replicas)
            for core in range(cores_per_replica)
        }
        assert len(cores) == np.prod(grid.mesh_shape) == replicas * cores_per_replica
        assert assignment.num_replicas == replicas
