"""A program for `tpu-trainer run` that looks for a TPU in each of the ways that notebooks do."""

import json

import tensorflow as tf

Resolver = tf.distribute.cluster_resolver.TPUClusterResolver


def strategy_for(resolver):
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


def as_on_colab():
    try:
        resolver = Resolver()
        print("Running on", resolver.cluster_spec().as_dict()["worker"])
    except ValueError:
        resolver = None
    return strategy_for(resolver) if resolver else tf.distribute.get_strategy()


def devices_and_sum_of_ones(strategy):
    with strategy.scope():
        one = tf.Variable(1.0)

    def step():
        return tf.distribute.get_replica_context().all_reduce("SUM", one + 0)

    @tf.function
    def on_every_replica():
        return strategy.run(step)

    total = strategy.experimental_local_results(on_every_replica())[0]
    devices = map(tf.DeviceSpec.from_string, strategy.extended.worker_devices)
    return [[each.device_type for each in devices], float(total)]


WAYS = {
    "under try": as_on_colab,
    "connect": lambda: tf.distribute.TPUStrategy(Resolver.connect()),
    "None": lambda: strategy_for(Resolver(None)),
    "empty": lambda: strategy_for(Resolver(tpu="")),
    "no resolver": lambda: tf.distribute.experimental.TPUStrategy(),
}

if __name__ == "__main__":
    print(json.dumps({name: devices_and_sum_of_ones(make()) for name, make in WAYS.items()}))
