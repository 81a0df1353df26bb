"""Which devices run a job, and how many replicas each of them holds."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence

import tensorflow as tf

from tpu_trainer.bootstrap import runtime
from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.devices import allocator, precision, topology, tpu
from tpu_trainer.devices.preemption import PreemptionMonitor
from tpu_trainer.devices.workers import ALONE, Workers


@dataclasses.dataclass(frozen=True)
class Placement:
    """A `tf.distribute` strategy, with one or more of our replicas on each of its devices.

    TensorFlow fixes its logical devices when it starts, which is usually before we are called.
    Letting replicas share a device makes `num_shards=8` mean eight replicas on any machine.
    """

    strategy: tf.distribute.Strategy
    replicas_per_device: int = 1
    monitor: PreemptionMonitor | None = None
    workers: Workers = ALONE  # Every worker has the same devices and replicas.
    cores_per_replica: int = 1  # Off a TPU it shows only in `device_assignment`.
    tpu_topology: topology.Topology | None = None

    @property
    def devices(self) -> tuple[str, ...]:
        return tuple(self.strategy.extended.worker_devices)

    @property
    def local_replicas(self) -> int:
        return len(self.devices) * self.replicas_per_device

    @property
    def replicas(self) -> int:
        return self.local_replicas * self.workers.count

    @property
    def first_replica(self) -> int:
        """The number, among all the workers' replicas, of this process's first."""
        return self.workers.index * self.local_replicas

    @functools.cached_property
    def device_assignment(self) -> topology.DeviceAssignment:
        """Each replica's cores: a TPU's real ones, and elsewhere those of an imagined TPU."""
        cores, hosts = self.replicas * self.cores_per_replica, len(self.hosts) * self.workers.count
        grid = self.tpu_topology or topology.plausible(cores, hosts)
        return topology.assign(grid, self.cores_per_replica)

    @functools.cached_property
    def kind(self) -> str:
        """The device type: "TPU", "GPU" or "CPU"."""
        return str(tf.DeviceSpec.from_string(self.devices[0]).device_type)

    @property
    def is_tpu(self) -> bool:
        return self.kind == "TPU"

    @functools.cached_property
    def hosts(self) -> tuple[str, ...]:
        """Each machine's CPU. A pod has several, which split the replicas equally, in order."""
        specs = map(tf.DeviceSpec.from_string, self.devices)
        cpus = (spec.replace(device_type="CPU", device_index=0).to_string() for spec in specs)
        return tuple(dict.fromkeys(cpus))

    @property
    def host(self) -> str:
        """The CPU that runs whatever an accelerator cannot."""
        return self.hosts[0]

    def device_of(self, replica: int) -> str:
        """The device of a replica, numbered within this process."""
        return self.devices[replica // self.replicas_per_device]

    def host_of(self, replica: int) -> str:
        return self.hosts[replica * len(self.hosts) // self.local_replicas]

    @functools.cached_property
    def is_remote(self) -> bool:
        """Whether the hosts are other machines, which have neither our files nor our Python."""
        job = tf.DeviceSpec.from_string(self.host).job
        return job not in (None, "localhost") and not tf_internals.own_task()

    def watching(self) -> contextlib.AbstractContextManager[None]:
        """Polls for a preemption during the block, so that `raise_if_lost` can report it."""
        return self.monitor.watching() if self.monitor else contextlib.nullcontext()

    def raise_if_lost(self) -> None:
        if self.monitor:
            self.monitor.raise_if_lost()

    def describe(self) -> str:
        def counted(count: int, noun: str) -> str:
            return f"1 {noun}" if count == 1 else f"{count} {noun}s"

        unit = "TPU core" if self.is_tpu else self.kind
        units = len(self.devices) * (self.cores_per_replica if self.is_tpu else 1)
        text = f"{counted(self.local_replicas, 'replica')} on {counted(units, unit)}"
        if self.workers.count > 1:
            return f"{text} of each of {self.workers.count} workers"
        return f"{text} of {len(self.hosts)} hosts" if len(self.hosts) > 1 else text


def best_local_device() -> Placement:
    """One replica, on the first GPU or else the CPU."""
    return _spread(_local_devices(), 1)


def on_workers(workers: Workers, num_shards: int | None) -> Placement:
    """Splits the replicas equally among the workers, on their GPUs or else their CPUs."""
    if (num_shards or 0) % workers.count:
        raise UsageError(
            f"num_shards must be divisible by the {workers.count} workers; received {num_shards}. "
            "Leave it unset for one replica a device."
        )
    devices = _local_devices()
    per_worker = num_shards // workers.count if num_shards else len(devices)
    return dataclasses.replace(_spread(devices, per_worker), workers=workers)


def tpu_or_fallback(
    named_tpu: tf.distribute.cluster_resolver.ClusterResolver | str | None,
    num_shards: int | None,
    may_use_local_tpu: bool = True,
    cores_per_replica: int = 1,
) -> Placement:
    """The named TPU; without a name, the local TPU, else all GPUs, else the CPU."""
    with tf_internals.eager():
        if not named_tpu and not (may_use_local_tpu and tpu.is_attached()):
            devices = _local_devices()
            placement = _spread(devices, num_shards or len(devices))
            return dataclasses.replace(placement, cores_per_replica=cores_per_replica)
        connection = tpu.connect(named_tpu or runtime.LOCAL)
        placement = Placement(
            connection.strategy_for(cores_per_replica),
            monitor=connection.monitor,
            cores_per_replica=cores_per_replica,
            tpu_topology=connection.topology,
        )
    return with_shards(placement, num_shards)


def with_shards(placement: Placement, num_shards: int | None) -> Placement:
    """Checks `num_shards` against a TPU, whose replicas have cores of their own."""
    if num_shards not in (None, placement.replicas):
        each = placement.cores_per_replica
        divided = f" divided by num_cores_per_replica={each}" if each > 1 else ""
        raise UsageError(
            f"num_shards must equal the TPU's {placement.replicas * each} cores{divided}; "
            f"received {num_shards}. Leave it unset to use them all."
        )
    return placement


def from_strategy(strategy: tf.distribute.Strategy) -> Placement:
    """One replica on each device of a program's `train_distribute`."""
    if isinstance(strategy, tf.distribute.TPUStrategy):
        return Placement(strategy)
    name = type(strategy).__name__
    # With TensorFlow 1's ParameterServerStrategy the workers all-reduce, as they do without it.
    kinds = ("Mirrored", "OneDevice", "CollectiveAllReduce", "ParameterServerStrategyV1")
    if not any(kind in name for kind in kinds):
        raise UnsupportedError(
            f"train_distribute must keep every variable on every replica; received a {name}. "
            "Use MirroredStrategy, MultiWorkerMirroredStrategy, OneDeviceStrategy or TPUStrategy."
        )
    # The program's own object may have been made for graph mode, so only its devices are used.
    specs = map(tf.DeviceSpec.from_string, strategy.extended.worker_devices)
    devices = [
        f"{tf_internals.own_task()}device:{spec.device_type}:{spec.device_index or 0}"
        for spec in specs
    ]
    return _spread(devices, len(devices))


def _local_devices() -> list[str]:
    with tf_internals.eager():
        found = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return [device.name for device in found if device.name.startswith(tf_internals.own_task())]


def _spread(devices: Sequence[str], replicas: int) -> Placement:
    """Places the replicas on the largest number of devices that divides them equally."""
    allocator.keep_freed_memory()
    precision.use_bfloat16_if_wanted()
    count = max(n for n in range(1, len(devices) + 1) if replicas % n == 0)
    with tf_internals.eager():
        if count == 1:
            return Placement(tf.distribute.OneDeviceStrategy(devices[0]), replicas)
        strategy = tf.distribute.MirroredStrategy(devices[:count], _all_reduce_for(devices[0]))
        return Placement(strategy, replicas // count)


def _all_reduce_for(device: str) -> tf.distribute.CrossDeviceOps:
    # The default, collective ops, allows one size of group in a process, and after any error
    # in any step refuses to run again until the process restarts.
    is_gpu = tf.DeviceSpec.from_string(device).device_type == "GPU"
    are_physical = len(tf.config.list_logical_devices("GPU")) == len(
        tf.config.get_visible_devices("GPU")
    )
    return (
        tf.distribute.NcclAllReduce()
        if is_gpu and are_physical
        else tf.distribute.ReductionToOneDevice()
    )
