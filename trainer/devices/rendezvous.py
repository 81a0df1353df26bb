"""Starts `MultiWorkerMirroredStrategy`'s server, once the other workers are reachable."""

import contextlib
import logging
import socket
import time
from collections.abc import Iterator

import tensorflow as tf

from tpu_trainer.bootstrap import cluster, options
from tpu_trainer.common import storage, tf_internals
from tpu_trainer.common.errors import UnreachableError

HEARTBEAT_SECS = 30  # A worker that is silent for this long is lost.


def join(tasks: cluster.Cluster) -> None:
    if tf_internals.own_task():  # The program's own strategy has already joined.
        return
    # All tasks go in one job: the strategy does not know `master`, and the chief is simply task 0.
    spec = tf.train.ClusterSpec({"worker": tasks.addresses})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        spec, task_type="worker", task_id=tasks.index, rpc_layer="grpc"
    )
    try:
        _wait_for_the_others(tasks)
        with tf_internals.eager(), _root_logger_left_alone():
            tf_internals.configure_collectives(spec, tasks.index, HEARTBEAT_SECS)
            tf.distribute.MultiWorkerMirroredStrategy(resolver)
    except storage.ERRORS as error:
        raise UnreachableError(
            f"This worker could not join at {tasks.addresses[tasks.index]} "
            f"({storage.reason(error)}). Check that its port is free."
        ) from None


@contextlib.contextmanager
def _root_logger_left_alone() -> Iterator[None]:
    """absl adds a handler to a root logger that has none, and every line would then print twice."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)


def _wait_for_the_others(tasks: cluster.Cluster) -> None:
    """Waits with a timeout. The strategy would wait for an hour, holding the GIL."""
    silent, secs = list(tasks.addresses), options.current().join_timeout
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
