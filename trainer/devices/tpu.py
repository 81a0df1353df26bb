"""Connects to a TPU: this machine's, or one that is named."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeAlias

import tensorflow as tf

from tpu_trainer.bootstrap import runtime
from tpu_trainer.common import storage, tf_internals
from tpu_trainer.common.errors import DevicesLostError, TrainerError, UsageError
from tpu_trainer.devices import cloud
from tpu_trainer.devices.preemption import PreemptionMonitor, Trouble, check_workers
from tpu_trainer.devices.topology import Topology, assign

Resolver: TypeAlias = tf.distribute.cluster_resolver.ClusterResolver


@dataclasses.dataclass
class Connection:
    resolver: Resolver
    topology: Topology
    monitor: PreemptionMonitor | None  # This machine's own chips need none.
    _strategies: dict[int, tf.distribute.TPUStrategy] = dataclasses.field(default_factory=dict)

    def strategy_for(self, cores_per_replica: int) -> tf.distribute.TPUStrategy:
        if cores_per_replica not in self._strategies:
            is_split = cores_per_replica > 1
            self._strategies[cores_per_replica] = tf.distribute.TPUStrategy(
                self.resolver,
                assign(self.topology, cores_per_replica) if is_split else None,
                experimental_spmd_xla_partitioning=is_split,
            )
        return self._strategies[cores_per_replica]


# Initialising a TPU wipes its memory, so every estimator in the process shares one connection.
_connections: dict[str, Connection] = {}


def is_attached() -> bool:
    """Whether this machine has a TPU. Chips that TensorFlow cannot use raise an error."""
    # tensorflow-tpu lists a TPU_SYSTEM device even on a machine with no chips.
    if tf.config.get_visible_devices("TPU"):
        return True
    runtime.check_chips_are_ours()
    found = runtime.chips_to_use()
    if found and (problem := runtime.problem_with(found)):
        raise UsageError(problem)
    return found is not None


def resolve(name: str, zone: str | None = None, project: str | None = None) -> Resolver:
    """A resolver for a named TPU. A missing zone or project is asked of the metadata server."""
    try:
        return cloud.locate(
            name, lambda: tf.distribute.cluster_resolver.TPUClusterResolver(name, zone, project)
        )
    except OSError as error:
        raise UsageError(
            f"TPU {name} needs a zone and a project, and this machine's are unknown ({error}). "
            "Pass --tpu_zone and --gcp_project."
        ) from None


def connect(tpu: Resolver | str) -> Connection:
    """Initialises a TPU, given a resolver, a name, a `grpc://` address or `runtime.LOCAL`."""
    resolver = resolve(tpu) if isinstance(tpu, str) else tpu
    client = tf_internals.cloud_client_of(resolver)
    in_cloud = cloud.CloudTpu(client) if client else None
    address = in_cloud.wait_until_ready(resolver.master) if in_cloud else resolver.master()
    if address not in _connections:
        topology = _start(resolver, address)
        _connections[address] = Connection(resolver, topology, _monitor(resolver, in_cloud))
    return _connections[address]


def _monitor(resolver: Resolver, in_cloud: cloud.CloudTpu | None) -> PreemptionMonitor | None:
    """Checks the workers' ports and, for a named TPU, the Cloud TPU API."""
    checks: list[Callable[[], Trouble | None]] = [in_cloud.check_health] if in_cloud else []
    for addresses in resolver.cluster_spec().as_dict().values():
        checks.append(functools.partial(check_workers, addresses))
    return PreemptionMonitor(checks) if checks else None


def _start(resolver: Resolver, address: str) -> Topology:
    is_remote = address not in ("", runtime.LOCAL)
    if not is_remote:
        is_attached()
    try:
        if is_remote:
            # Files are written and checked from this machine, not from the TPU's.
            tf.config.experimental_connect_to_cluster(resolver, make_master_device_default=False)
            _check_is_the_only_system(address)
        return tf.tpu.experimental.initialize_tpu_system(resolver)
    except (tf.errors.UnavailableError, tf.errors.DeadlineExceededError) as error:
        raise DevicesLostError(
            f"The TPU at {address or 'this machine'} does not answer ({storage.reason(error)}). "
            "Check that it is up, and run the same command again."
        ) from None
    except tf.errors.OpError as error:
        raise TrainerError(
            f"The TPU at {address or 'this machine'} could not be started "
            f"({storage.reason(error)}). It serves one process at a time; `tpu-trainer doctor` "
            "checks the rest."
        ) from None


def _check_is_the_only_system(address: str) -> None:
    """Raises a clear error, where the first step would raise an obscure one."""
    systems = tf.config.list_logical_devices("TPU_SYSTEM")
    if len({tf.DeviceSpec.from_string(each.name).job for each in systems}) > 1:
        raise UsageError(
            f"A process that drives the TPU at {address} must not load a TPU library of its own, "
            "and this one has. Start it with TPU_LOAD_LIBRARY=0."
        )
