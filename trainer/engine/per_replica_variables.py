"""Variables that differ by replica, such as the slices into which Mesh TensorFlow cuts a weight.

The graph has a variable for each replica's slice. The step uses the first one's handle, which on
each replica stands for that replica's own. Hooks and savers use each slice by its own name.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.common.log import some_of
from tpu_trainer.devices import Placement
from tpu_trainer.engine.ir.graph_reader import source_of, variable_spec
from tpu_trainer.engine.ir.program import VariableSpec


class PerReplicaVariables:
    def __init__(self) -> None:
        self.slices: dict[str, tuple[VariableSpec, ...]] = {}  # By the name of the first.
        self.owners: dict[str, tuple[VariableSpec, int]] = {}  # Each slice's first, and replica.
        self.masters: set[str] = set()  # Variables beside them that the step does not use.

    def add(self, variables: Sequence[Any], replicas: int) -> tf.Tensor:
        """Takes a variable or a handle for each replica. Returns the handle for the step."""
        handles = [getattr(each, "handle", each) for each in variables]
        specs = tuple(variable_spec(source_of(handle)) for handle in handles)
        if self.slices.get(specs[0].name) == specs or len(set(specs)) == 1:
            return handles[0]
        is_new = len({spec.name for spec in specs} - self.owners.keys()) == len(specs)
        if len(specs) != replicas or len({(s.dtype, s.shape) for s in specs}) > 1 or not is_new:
            received = some_of([f"{spec.name} {spec.shape}" for spec in specs], 4)
            raise UsageError(
                f"A per-replica variable needs a slice of its own for each of the {replicas} "
                f"replicas, all of one shape and dtype; received {len(specs)}: {received}. Set "
                "num_shards to the size of the mesh."
            )
        self.slices[specs[0].name] = specs
        self.owners |= {spec.name: (specs[0], replica) for replica, spec in enumerate(specs)}
        return handles[0]

    def add_from(self, ops: Iterable[tf.Operation], placement: Placement) -> None:
        """Adds those that `ops` make in other ways than by asking the TPU's context.

        That context cannot be seen from the body of a TF2 loop. But slices are also placed on
        their replicas' cores, so the nth variables on those cores belong together.
        """
        placed = collections.defaultdict(list)
        for op in ops:
            if op.type == "TPUReplicatedInput" and op.outputs[0].dtype == tf.resource:
                self.add(op.inputs, placement.replicas)
            elif op.type == "VarHandleOp" and "TPU" in op.device:
                placed[_core(op.device)].append(op.outputs[0])
        if not placed:
            return
        assignment = placement.device_assignment
        by_replica = [
            [each for each in placed[_core(assignment.tpu_device(n))] if not self._knows(each)]
            for n in range(placement.replicas)
        ]
        if not any(by_replica[1:]):
            return
        if len(set(map(len, by_replica))) > 1:
            raise UnsupportedError(
                "Variables that are placed on the cores of several replicas must be slices, with "
                f"as many on each core; the cores have {list(map(len, by_replica))}, and the "
                f"last on the fullest is {max(by_replica, key=len)[-1].op.name}. Give other "
                "variables no TPU device, and make an optimizer's slots as slices too."
            )
        for handles in zip(*by_replica, strict=True):
            self.add(handles, placement.replicas)

    def check_usable_in_a_step(self, specs: Iterable[VariableSpec]) -> None:
        for spec in specs:
            if replica := self.owners.get(spec.name, (spec, 0))[1]:
                raise UnsupportedError(
                    f"A step can use only each replica's own slice of a variable; it uses "
                    f"{spec.name}, which is replica {replica}'s. Send it by a collective."
                )

    def _knows(self, handle: tf.Tensor) -> bool:
        return variable_spec(handle.op).name in self.owners


def _core(device: str) -> tuple[int, str | None, int]:
    spec = tf.DeviceSpec.from_string(device)
    return spec.task or 0, spec.device_type, spec.device_index or 0
