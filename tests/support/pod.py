"""Real TensorFlow servers stand in for a pod's hosts, and their CPUs for its cores."""

from unittest import mock

import tensorflow as tf
from tensorflow.python.distribute import mirrored_strategy

from support import toy
from tpu_trainer.devices import tpu


def serve(addresses, index):
    tf.distribute.Server({"worker": addresses}, "worker", index).join()


def shared_out(params):
    context = params["context"]
    return toy.once(params).shard(context.num_hosts, context.current_host).repeat()


def coordinate(addresses, folder):
    def start(resolver, address):
        tf.config.experimental_connect_to_cluster(resolver, make_master_device_default=False)
        cores = [
            f"/job:worker/replica:0/task:{task}/device:CPU:0" for task in range(len(addresses))
        ]
        with mock.patch.object(mirrored_strategy, "_is_device_list_single_worker"):
            return tf.distribute.MirroredStrategy(cores, tf.distribute.ReductionToOneDevice())

    tpu._start = start
    config = {"master": ",".join(f"grpc://{each}" for each in addresses)}
    for input_fn in (shared_out, toy.forever):
        estimator = toy.estimator(folder / input_fn.__name__, shards=2, config=config)
        estimator.train(input_fn, max_steps=4).train(input_fn, max_steps=12)
    print(
        "scored",
        estimator.evaluate(toy.once)["loss"],
        len(list(estimator.predict(toy.once))),
        flush=True,
    )
    toy.estimator(folder / "endless", shards=2, config=config).train(shared_out)
