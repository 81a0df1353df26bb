"""Decides whether device steps can overlap with host work without changing the results."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tpu_trainer.engine.ir import resource_access
from tpu_trainer.engine.ir.program import BRANCHES, CALLS, Node, Program, Ref


@dataclasses.dataclass(frozen=True)
class Overlap:
    stride: int  # The most that one run adds to the global step.
    lags_host: bool  # Whether the host's part of a step may run during the next step.


def find_overlap(
    global_step: tf.Variable, before: Program | None, model: Program, after: Program | None
) -> Overlap | None:
    """Takes a step's input, model and host programs. Returns None if they must run serially."""
    step = Ref.of(global_step.handle)
    stride = stride_of(model, step)
    host_writes = resource_access.written_resources(after) if after else set()
    if stride is None or step in host_writes or host_writes & model.variables().keys():
        return None
    if _conflict(before, model) or _conflict(before, after):
        return None
    if _a_dataset_reads_a_variable(global_step.graph):
        return None
    return Overlap(stride, lags_host=not _conflict(model, after))


def _conflict(first: Program | None, second: Program | None) -> bool:
    """Whether one writes a variable or a table that the other uses."""
    if first is None or second is None:
        return False
    return bool(
        resource_access.written_resources(first) & second.arguments.keys()
        or resource_access.written_resources(second) & first.arguments.keys()
    )


def _a_dataset_reads_a_variable(graph: tf.Graph) -> bool:
    datasets = (op for op in graph.get_operations() if "Dataset" in op.type)
    return any(tensor.op.type == "VarHandleOp" for op in datasets for tensor in op.inputs)


# How far a program can move a counter


@dataclasses.dataclass(frozen=True)
class _Ahead:
    """A value that is at most the counter's initial value plus `by`."""

    by: int


class _TheCounter:
    """Stands for the counter's resource handle."""


# A tensor's abstract value. An `int` is a constant, and None is unknown.
_Known = _Ahead | _TheCounter | int | None


def stride_of(program: Program, counter: Ref) -> int | None:
    """An upper bound on what an ordered program adds to `counter`, or None if there is none."""
    arguments = [_TheCounter() if ref == counter else None for ref in program.arguments]
    stride, _ = _interpret(program, arguments, 0)
    return stride if stride is None else max(stride, 0)


def _interpret(
    program: Program, arguments: Sequence[_Known], ahead: int | None
) -> tuple[int | None, list[_Known]]:
    """Returns how far ahead the counter may be afterwards, and what is known of the results."""
    known = dict(zip(program.arguments, arguments, strict=True))
    for node in program.nodes:
        inputs = [known.get(ref) for ref in node.inputs]
        outputs: list[_Known] = []
        if node.op in BRANCHES or node.op in CALLS:
            operands = inputs[1:] if node.op in BRANCHES else inputs
            ends = [_interpret(body, operands, ahead) for body in node.all_bodies()]
            aheads = [each for each, _ in ends if each is not None]
            ahead = max(aheads) if len(aheads) == len(ends) else None
            outputs = list(map(_either, zip(*(results for _, results in ends), strict=True)))
        elif node.op == "ReadVariableOp" and isinstance(inputs[0], _TheCounter):
            outputs = [None if ahead is None else _Ahead(ahead)]
        elif _writes_the_counter(node, inputs):
            ahead = _after_write(node.op, inputs[-1], ahead)
        else:
            outputs = [_result_of(node, inputs)]
        for index, value in enumerate(outputs):
            known.setdefault(Ref(node.name, index), value)  # An argument hides a node's output.
    return ahead, [known.get(ref) for ref in program.results]


def _writes_the_counter(node: Node, inputs: Sequence[_Known]) -> bool:
    return any(
        isinstance(each, _TheCounter) and resource_access.writes_input(node.op, node.attrs, index)
        for index, each in enumerate(inputs)
    )


def _after_write(op: str, value: _Known, ahead: int | None) -> int | None:
    if op == "AssignAddVariableOp" and isinstance(value, int) and ahead is not None:
        return ahead + value
    return value.by if op == "AssignVariableOp" and isinstance(value, _Ahead) else None


def _result_of(node: Node, inputs: Sequence[_Known]) -> _Known:
    if node.outputs == [tf.resource]:
        return inputs[0] if node.op == "Identity" else None
    if node.outputs not in ([tf.int32], [tf.int64]):
        return None
    if node.op == "Const":
        tensor = node.attrs["value"].tensor
        return None if tensor.tensor_shape.dim else int(tf.make_ndarray(tensor))
    if node.op in ("Identity", "Cast"):
        return inputs[0]
    if node.op in ("Select", "SelectV2"):
        return _either(inputs[1:])
    if node.op in ("Add", "AddV2"):
        for base, term in (inputs, inputs[::-1]):
            if isinstance(base, _Ahead) and isinstance(term, int):
                return _Ahead(base.by + term)
    return None


def _either(values: Sequence[_Known]) -> _Known:
    aheads = [each.by for each in values if isinstance(each, _Ahead)]
    if len(aheads) == len(values):
        return _Ahead(max(aheads))
    return next((each for each in values if isinstance(each, _TheCounter)), None)
