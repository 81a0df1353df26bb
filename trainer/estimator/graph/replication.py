"""How one call of `train`, `evaluate` or `predict` is spread over replicas."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from typing import Any

from tpu_trainer.devices import ALONE, Placement, Workers
from tpu_trainer.estimator.tpu_config import LoopLength


class InputMode(enum.Enum):
    """How the replicas get their batches."""

    WHOLE = enum.auto()  # One replica reads the input itself.
    SPLIT = enum.auto()  # One batch is cut into a piece for each.
    IN_TURN = enum.auto()  # They take consecutive batches.
    OWN_INPUT = enum.auto()  # `input_fn` is called once for each.
    BROADCAST = enum.auto()  # All get the same batch.


@dataclasses.dataclass(frozen=True)
class Replication:
    placement: Placement
    input_mode: InputMode = InputMode.WHOLE
    # Set under the TPU's rules, which hold with `use_tpu=True` on any device.
    loop_length: LoopLength | None = None
    global_batch_size: int | None = None
    # What to add to `params`.
    input_params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    model_params: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    batch_axis: Sequence[int] | None = None
    partition_dims: Sequence[Any] | None = None  # `TPUConfig.input_partition_dims`.
    host_call_every_n_steps: int = 1
    input_hosts: int = 1  # How many hosts each read the batches of their own replicas.
    readers: Workers = ALONE  # The processes that each read a shard of the data.
    # Whether evaluation leaves out a last step for which only some replicas have a batch.
    full_steps_only: bool = False
    # These are for recipes. A program's own estimator does as the original did.
    fits_batches: bool = False  # Whether the input's batches may be of any size.
    continues_input: bool = False  # Whether the next call of `train` goes on where this one ends.
    logs_learning_rate: bool = False

    @property
    def replicas(self) -> int:
        return self.placement.replicas

    @property
    def use_tpu(self) -> bool:
        return self.loop_length is not None
