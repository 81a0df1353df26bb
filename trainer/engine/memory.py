"""Says, before a job on the CPU takes its memory, that it will not fit.

The kernel would otherwise kill the process, with no message. A GPU or a TPU raises an error.
"""

import collections
import contextlib
import math
import pathlib
from collections.abc import Collection, Iterable

import psutil
import tensorflow as tf

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.engine.ir.graph_reader import shape_in, variable_spec
from tpu_trainer.engine.ir.program import Program, Ref, VariableSpec
from tpu_trainer.engine.state import State
from tpu_trainer.engine.workspace import Home

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
# Their output is their input's memory.
_VIEWS = frozenset({
    "ExpandDims", "Identity", "IdentityN", "ReadVariableOp", "Reshape", "Squeeze", "StopGradient",
})  # fmt: skip


def check_variables(state: State) -> None:
    """Raises if the variables alone cannot fit, even if the replicas share them all."""
    if state.placement.kind == "CPU":
        _check(state, _variable_bytes(state, ()), "Use a smaller model, or a larger machine.")


def check_step(state: State, model: Program, separate: Collection[VariableSpec]) -> None:
    """Raises if `separate`'s copies cannot fit, and warns if the step's tensors may not."""
    if state.placement.kind != "CPU":
        return
    held = _variable_bytes(state, separate)
    _check(state, held, "Each replica needs its own copy of some of them, so lower num_shards.")
    working = _peak_bytes(model, state.trace.graph) * len(state.placement.devices)
    if held + working > limit_bytes():
        logger.warning(
            "This job will probably run out of memory: its variables take %s and a step about %s "
            "more, and this machine has %s. Lower the batch size, or with use_tpu=True raise "
            "num_shards: replicas take turns, so a step then needs less at once.",
            *map(_gigabytes, (held, working, limit_bytes())),
        )


def limit_bytes() -> int:
    """The machine's memory and swap, or its container's limit."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No container, or no limit.
            limits.append(int(pathlib.Path(path).read_text()))
    return int(min(limits))


def _check(state: State, needed: int, remedy: str) -> None:
    if needed > limit_bytes():
        raise UsageError(
            f"The variables must fit in this machine's {_gigabytes(limit_bytes())}; for "
            f"{state.placement.describe()} they need {_gigabytes(needed)}. {remedy}"
        )


def _variable_bytes(state: State, separate: Collection[VariableSpec]) -> int:
    placement, total = state.placement, 0
    handles = (op for op in state.trace.graph.get_operations() if op.type == "VarHandleOp")
    for spec in set(map(variable_spec, handles)):
        if state.home_of(spec) is Home.HOST or spec.name in state.trace.per_replica.owners:
            copies = 1
        else:
            # On a CPU, devices' copies of a variable that is never written are one buffer.
            copies = placement.local_replicas if spec in separate else 1
        total += copies * _size(spec.shape or (), spec.dtype)
    return total


def _peak_bytes(program: Program, graph: tf.Graph) -> int:
    """The most that its tensors take at once, in program order. Unknown sizes count as nothing."""
    uses = collections.Counter(ref for node in program.nodes for ref in node.inputs)
    sizes: dict[Ref, int] = {}
    alive = peak = 0
    for node in program.nodes:
        for index, dtype in enumerate(node.outputs):
            ref = Ref(node.name, index)
            if node.op in _VIEWS:  # It takes over its input's bytes.
                sizes[ref] = sizes.pop(node.inputs[index], 0)
            elif uses[ref] and (shape := shape_in(graph, ref)).rank is not None:
                sizes[ref] = _size(shape.as_list(), dtype)
                alive += sizes[ref]
        peak = max(peak, alive)
        for ref in node.inputs:
            uses[ref] -= 1
            alive -= 0 if uses[ref] else sizes.pop(ref, 0)
    return peak


def _size(shape: Iterable[int | None], dtype: tf.DType) -> int:
    is_plain = dtype.is_numeric or dtype.is_bool
    return math.prod(size or 0 for size in shape) * int(dtype.size) if is_plain else 0


def _gigabytes(count: int) -> str:
    return f"{count / 1e9:,.1f} GB"
