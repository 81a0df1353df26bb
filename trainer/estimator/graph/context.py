"""`params["context"]`: the replicas, their cores and hosts, and what a call of `input_fn` feeds."""

from collections.abc import Callable

import tensorflow as tf

from tpu_trainer.estimator.graph.replication import Replication


class TPUContext:
    """`invocation` is set for `input_fn` only: this call's index, and the number of calls."""

    def __init__(self, replication: Replication, invocation: tuple[int, int] | None = None) -> None:
        self._placement = placement = replication.placement
        self._hosts = placement.hosts
        self._invocation = invocation
        processes = replication.readers.count if invocation else placement.workers.count
        self.num_replicas = placement.local_replicas * processes
        self.num_hosts = (replication.input_hosts if invocation else len(self._hosts)) * processes
        self.num_of_replicas_per_host = self.num_replicas // self.num_hosts
        self.num_cores = self.num_replicas * placement.cores_per_replica
        self.num_of_cores_per_host = self.num_cores // self.num_hosts
        # Whether the input runs on another machine, which has neither our files nor our Python.
        self.is_remote = placement.is_remote
        # An input_fn that asks for its index is taken to shard the data itself.
        self.was_asked = False

    @property
    def device_assignment(self) -> tf.tpu.experimental.DeviceAssignment:
        """Each replica's cores, and their `topology`. Off a TPU, those of an imagined one."""
        return self._placement.device_assignment

    @property
    def current_host(self) -> int:
        _, index, count, _ = self.current_input_fn_deployment()
        return index * self.num_hosts // count

    def current_input_fn_deployment(self) -> tuple[str, int, int, int]:
        """The device, this call's index, the number of calls, and the replicas that it feeds."""
        if self._invocation is None:
            raise RuntimeError("Only the context given to input_fn knows about input deployment.")
        self.was_asked = True
        index, count = self._invocation
        device = self.tpu_host_placement_function(host_id=index * self.num_hosts // count)
        return device, index, count, self.num_replicas // count

    def device_for_replica(self, replica_id: int) -> tuple[str, int]:
        """The replica's host, and the number of its first core on that host."""
        host = self.tpu_host_placement_function(replica_id=replica_id)
        return host, int(self.device_assignment.tpu_ordinal(replica_id))

    def tpu_host_placement_function(
        self,
        host_id: int | None = None,
        *,
        core_id: int | None = None,
        replica_id: int | None = None,
    ) -> str:
        """The CPU of a host, or of the host that has a core or a replica."""
        if replica_id is not None:
            host_id = replica_id // self.num_of_replicas_per_host
        if host_id is None:
            host_id = (core_id or 0) // self.num_of_cores_per_host
        return self._hosts[host_id % len(self._hosts)]

    def tpu_device_placement_function(self, replica_id: int) -> str:
        """A replica's first core."""
        return str(self.device_assignment.tpu_device(replica_id))

    def tpu_ordinal_function(self, host_id: int) -> Callable[[int], int]:
        """Maps the index of a replica within that host to the number of its first core."""
        first = host_id * self.num_of_replicas_per_host
        return lambda index: int(self.device_assignment.tpu_ordinal(first + index))
