"""How one call of `train`, `evaluate` or `predict` is spread over replicas."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_trainer.devices import Placement
from tpu_trainer.estimator.tpu_config import LoopLength


class Feeding(enum.Enum):
    """How the replicas get their batches."""

    WHOLE = enum.auto()  # One replica reads the input itself.
    SPLIT = enum.auto()  # One batch is cut into a piece for each.
    IN_TURN = enum.auto()  # They take consecutive batches.
    OWN_INPUT = enum.auto()  # `input_fn` is called once for each.
    BROADCAST = enum.auto()  # All get the same batch.


@dataclasses.dataclass(frozen=True)
class Layout:
    placement: Placement
    feeding: Feeding = Feeding.WHOLE
    # Set under the TPU's rules, which hold with `use_tpu=True` on any device.
    loop_length: LoopLength | None = None
    global_batch_size: int | None = None
    # What to add to `params`.
    input_params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    model_params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    batch_axis: Sequence[int] | None = None
    host_call_every_n_steps: int = 1

    @property
    def replicas(self) -> int:
        return self.placement.replicas

    @property
    def use_tpu(self) -> bool:
        return self.loop_length is not None


@dataclasses.dataclass(frozen=True)
class TPUContext:
    """`params["context"]`. All input is read on one host."""

    num_replicas: int
    host_device: str
    # For `input_fn` only: which of how many calls this is.
    invocation: tuple[int, int] | None = None
    num_hosts: int = 1
    device_assignment: None = None

    @property
    def num_of_replicas_per_host(self) -> int:
        return self.num_replicas

    @property
    def current_host(self) -> int:
        self.current_input_fn_deployment()
        return 0

    def current_input_fn_deployment(self) -> tuple[str, int, int, int]:
        """The device, this call's index, the number of calls, and the replicas that it feeds."""
        if self.invocation is None:
            raise RuntimeError("Only the context given to input_fn knows about input deployment.")
        index, count = self.invocation
        return self.host_device, index, count, self.num_replicas // count

    def tpu_host_placement_function(self, host_id: int) -> str:
        return self.host_device
