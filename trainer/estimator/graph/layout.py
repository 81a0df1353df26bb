"""How one call of `train`, `evaluate` or `predict` is spread over replicas."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_trainer.devices import Placement
from tpu_trainer.devices.workers import ALONE, Workers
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
    input_hosts: int = 1  # How many hosts each read the batches of their own replicas.
    readers: Workers = ALONE  # The processes that each read a share of the data.

    @property
    def replicas(self) -> int:
        return self.placement.replicas

    @property
    def use_tpu(self) -> bool:
        return self.loop_length is not None
