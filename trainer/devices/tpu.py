"""Connects to a TPU."""

import tensorflow as tf

# The one name that TPUClusterResolver resolves without the network.
LOCAL = "local"

# Initialising a TPU wipes its memory, so every estimator in the process shares one strategy.
_strategies: dict[str, tf.distribute.TPUStrategy] = {}


def is_attached() -> bool:
    # tensorflow-tpu lists a TPU_SYSTEM device even on a machine with no chips.
    return bool(tf.config.get_visible_devices("TPU"))


def connect(tpu: tf.distribute.cluster_resolver.ClusterResolver | str) -> tf.distribute.TPUStrategy:
    """Returns the strategy for a resolver, a `grpc://` address or `LOCAL`."""
    resolver = (
        tf.distribute.cluster_resolver.TPUClusterResolver(tpu) if isinstance(tpu, str) else tpu
    )
    address = resolver.master()
    if address not in _strategies:
        if address not in ("", LOCAL):
            tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
        _strategies[address] = tf.distribute.TPUStrategy(resolver)
    return _strategies[address]
