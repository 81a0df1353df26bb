"""Starts `MultiWorkerMirroredStrategy`'s server, once the other workers are there."""

import logging
import socket
import time
from unittest import mock

import tensorflow as tf

from tpu_trainer.common import storage, tf_internals
from tpu_trainer.common.errors import UnreachableError
from tpu_trainer.machine import cluster

HEARTBEAT_SECS = 30  # A worker that is silent for this long is lost.


def join(tasks: cluster.Cluster) -> None:
    if tf_internals.own_task():  # The program's own strategy has.
        return
    # One job for all, since the strategy knows no `master`, and the chief is only the first.
    spec = tf.train.ClusterSpec({"worker": tasks.addresses})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        spec, task_type="worker", task_id=tasks.index, rpc_layer="grpc"
    )
    try:
        _wait_for_the_others(tasks)
        # absl would give a bare root logger a handler, and every line would then show twice.
        quiet = mock.patch.object(logging.root, "handlers", [logging.NullHandler()])
        with tf_internals.eager(), quiet:
            tf_internals.configure_collectives(spec, tasks.index, HEARTBEAT_SECS)
            tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except storage.ERRORS as error:
        raise UnreachableError(
            f"This worker could not join at {tasks.addresses[tasks.index]} "
            f"({storage.reason(error)}). Check that its port is free."
        ) from None


def _wait_for_the_others(tasks: cluster.Cluster) -> None:
    """The strategy would wait for an hour, and hold Python's lock all the while."""
    silent, secs = list(tasks.addresses), cluster.join_secs()
    _, port = _split(silent.pop(tasks.index))
    deadline, is_dual = time.monotonic() + secs, socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if is_dual else socket.AF_INET
    with socket.create_server(("", port), family=family, backlog=4096, dualstack_ipv6=is_dual):
        while silent := [address for address in silent if not _is_listening(address)]:
            if time.monotonic() > deadline:
                raise UnreachableError(
                    f"The workers of TF_CONFIG must all be up within {secs:g} s; "
                    f"{', '.join(silent)} did not answer. Check the addresses, or raise "
                    "TPU_TRAINER_JOIN_TIMEOUT."
                )
            time.sleep(0.2)


def _is_listening(address: str) -> bool:
    try:
        socket.create_connection(_split(address), timeout=1).close()
    except (OSError, UnicodeError):
        return False
    return True


def _split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)
