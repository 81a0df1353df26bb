"""A pod's hosts are real TensorFlow servers. Their cores are simulated, or else their CPUs."""

import functools
import os
import re
from unittest import mock

import pytest
import tensorflow as tf
from tensorflow.python.distribute import mirrored_strategy

from simulators import devices
from support import collectives, split_model, toy, trainers
from tpu_trainer.devices import topology, tpu

CORES = 2 * (devices.COUNT or 1)  # Of two hosts.


def serve(addresses, *indices):
    threads = tf.compat.v1.ConfigProto(inter_op_parallelism_threads=8)  # A real host has far more.
    servers = [
        tf.distribute.Server({"worker": addresses}, "worker", index, config=threads)
        for index in indices
    ]
    servers[0].join()


def on_simulated_cores(function, *arguments):
    os.environ["TPU_LOAD_LIBRARY"] = "0"
    function(*arguments)


def on_the_hosts_cpus(function, master, *arguments):
    hosts = range(master.count("grpc://"))

    def start(resolver, address):
        tf.config.experimental_connect_to_cluster(resolver, make_master_device_default=False)
        return topology.plausible(len(hosts), len(hosts))

    @functools.cache
    def strategy():
        cores = [f"/job:worker/replica:0/task:{task}/device:CPU:0" for task in hosts]
        with mock.patch.object(mirrored_strategy, "_is_device_list_single_worker"):
            return tf.distribute.MirroredStrategy(cores, tf.distribute.ReductionToOneDevice())

    tpu._start, tpu.Connection.strategy_for = start, lambda *_: strategy()
    function(master, *arguments)


def shared_out(params):
    context = params["context"]
    return toy.once(params).shard(context.num_hosts, context.current_host).repeat()


def tour(master, folder):
    for input_fn in (shared_out, toy.forever):
        estimator = toy.estimator(
            folder / input_fn.__name__, shards=CORES, config={"master": master}
        )
        estimator.train(input_fn, max_steps=4).train(input_fn, max_steps=12)
    loss, predictions = estimator.evaluate(toy.once)["loss"], list(estimator.predict(toy.once))
    print("scored", loss, len(predictions), flush=True)


def split_models(master, folder):
    config = {"master": master}
    collectives.compare_with_numpy(folder / "collectives", 0, CORES, config=config)
    for cores in (1, 2):
        estimator = split_model.estimator(folder / str(cores), CORES // cores, 1, cores, config)
        split_model.check_results(estimator.train(toy.forever, max_steps=10), steps=10)


def check_tour(output, folder, reference):
    alone = toy.estimator(reference)
    for name in ("shared_out", "forever"):
        toy.assert_same_weights(toy.estimator(folder / name), alone)
    before, _, after = output.partition("shared_out/model.ckpt-12")
    assert "one reads for them all" in after and "one reads for them all" not in before
    loss, predictions = re.search(r"scored (\S+) (\d+)", output).groups()
    assert (float(loss), predictions) == (pytest.approx(alone.evaluate(toy.once)["loss"]), "64")


def train(master, folder, input_fn, max_steps):
    trainers.train(folder, input_fn, max_steps, CORES, master=master)


def tour_and_train_for_ever(master, folder):
    tour(master, folder)
    train(master, folder / "endless", shared_out, 10**9)
