"""`params["context"]`: where `model_fn` or this call of `input_fn` stands among the rest."""

from tpu_trainer.estimator.graph.layout import Layout


class TPUContext:
    """`invocation` is for `input_fn` only: which of how many calls this is."""

    device_assignment = None

    def __init__(self, layout: Layout, invocation: tuple[int, int] | None = None) -> None:
        self._hosts = layout.placement.hosts
        self._invocation = invocation
        processes = layout.readers.count if invocation else layout.placement.workers.count
        self.num_replicas = layout.placement.local_replicas * processes
        self.num_hosts = (layout.input_hosts if invocation else len(self._hosts)) * processes
        self.num_of_replicas_per_host = self.num_replicas // self.num_hosts
        # Whether the input runs on another machine, which has neither our files nor our Python.
        self.is_remote = layout.placement.is_remote
        # An input_fn that asks which call it is takes its own share of the data.
        self.was_asked = False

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

    def tpu_host_placement_function(
        self, host_id: int | None = None, *, core_id: int | None = None
    ) -> str:
        if host_id is None:
            host_id = (core_id or 0) // self.num_of_replicas_per_host
        return self._hosts[host_id % len(self._hosts)]
