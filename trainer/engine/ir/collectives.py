"""The ops by which replicas exchange tensors, and what each of them asks for."""

import dataclasses
from collections.abc import Mapping
from typing import TypeGuard

import tensorflow as tf

from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.engine.ir import function_writer
from tpu_trainer.engine.ir.program import BRANCHES, CONTROL_FLOW, LOOPS, Node, Program, Ref

SUM = "CrossReplicaSum"
ALL_REDUCE = "XlaAllReduce"
REDUCE_SCATTER = "XlaReduceScatter"
ALL_TO_ALL = "AllToAll"
PERMUTE = "CollectivePermute"
OPS = frozenset({SUM, ALL_REDUCE, REDUCE_SCATTER, ALL_TO_ALL, PERMUTE})


@dataclasses.dataclass(frozen=True)
class Collective:
    """One such op. Each replica contributes its `value`, and receives its `result`."""

    op: str
    value: Ref
    result: Ref
    # The replicas that exchange with each other, in order. For a permute, (source, target) pairs.
    groups: tuple[tuple[int, ...], ...]
    reduction: str = "Add"  # Or "Mean", "Mul", "Min" or "Max".
    split_axis: int | None = None  # Of an all-to-all or a reduce-scatter.
    concat_axis: int | None = None  # Of an all-to-all.

    @property
    def is_the_same_for_all(self) -> bool:
        """Whether every replica receives the same result."""
        return self.op in (SUM, ALL_REDUCE) and len(self.groups) == 1


def holds_collective(node: Node) -> bool:
    """Whether `node` is a collective, or has one in its bodies."""
    return node.op in OPS or any(map(has_collectives, node.all_bodies()))


def has_collectives(program: Program) -> bool:
    return any(node.op in OPS for node in program.walk())


def drop_all_reduces(program: Program) -> None:
    """Turns all-reduces into identities, for a single replica."""
    for node in program.walk():
        if node.op in (SUM, ALL_REDUCE):
            node.op, node.inputs, node.attrs = "Identity", node.inputs[:1], {"T": node.attrs["T"]}


def read_collectives(program: Program, replicas: int) -> dict[int, Collective]:
    """Reads and checks every collective, those in bodies included. Keyed by `id` of its node."""
    return _read_all(_Constants(program, {}), replicas)


class _Constants:
    """Evaluates a program's tensors that depend on constants alone."""

    def __init__(self, program: Program, operands: Mapping[Ref, tuple["_Constants", Ref]]) -> None:
        self.program = program
        self._operands = operands  # For a body's arguments, the tensors that its caller passes.
        self._nodes = {node.name: node for node in program.nodes}

    def inside(self, node: Node, body: Program) -> "_Constants":
        passed = node.inputs[1:] if node.op in BRANCHES else node.inputs
        operands = [(self, ref) for ref in passed]
        kept = _unchanged_by(node.bodies["body"][0]) if node.op in LOOPS else range(len(passed))
        arguments = list(body.arguments)
        return _Constants(body, {arguments[index]: operands[index] for index in kept})

    def value_of(self, ref: Ref) -> tf.Tensor | None:
        if ref in self.program.arguments:
            caller, operand = self._operands.get(ref, (None, ref))
            return caller and caller.value_of(operand)
        node = self._nodes[ref.node]
        if node.op == "Const":
            return tf.constant(tf.make_ndarray(node.attrs["value"].tensor))
        if node.is_stateful or node.op in OPS | CONTROL_FLOW:
            return None
        inputs = {each: self.value_of(each) for each in node.inputs}
        if any(value is None for value in inputs.values()):
            return None
        return function_writer.evaluate(node, inputs)[ref.output]


def _unchanged_by(loop_body: Program) -> list[int]:
    """The positions of the loop variables that keep their first value."""
    copies = {node.ref: node.inputs[0] for node in loop_body.nodes if node.op == "Identity"}
    unchanged = []
    for index, (argument, result) in enumerate(
        zip(loop_body.arguments, loop_body.results, strict=True)
    ):
        while result != argument and result in copies:
            result = copies[result]
        if result == argument:
            unchanged.append(index)
    return unchanged


def _read_all(constants: _Constants, replicas: int) -> dict[int, Collective]:
    found = {}
    for node in constants.program.nodes:
        if node.op in OPS:
            found[id(node)] = _read(node, constants, replicas)
        elif node.op in CONTROL_FLOW and holds_collective(node):
            for body in node.all_bodies():
                found |= _read_all(constants.inside(node, body), replicas)
    return found


def _read(node: Node, constants: _Constants, replicas: int) -> Collective:
    value, *operands = node.inputs
    known = [constants.value_of(ref) for ref in operands]
    settings = [each.numpy().tolist() for each in known if each is not None]
    if len(settings) < len(operands):
        raise UnsupportedError(
            f"The replicas and the axis of a collective must be constants; {node.name!r} "
            f"({node.op}) received a tensor that is computed as the step runs. Pass lists of "
            "replica numbers."
        )
    rows = settings[0]
    if node.op == PERMUTE:
        _check_pairs(node, rows, replicas)
        return Collective(node.op, value, node.ref, tuple(map(tuple, rows)))
    groups = _checked_groups(node, rows, replicas)
    collective = Collective(node.op, value, node.ref, groups)
    if node.op == ALL_TO_ALL:
        if (count := node.attrs["split_count"].i) != len(groups[0]):
            raise UsageError(
                f"The split_count of {node.name!r} must be the size of a group, "
                f"{len(groups[0])}; received {count}."
            )
        split, concat = (node.attrs[key].i for key in ("split_dimension", "concat_dimension"))
        return dataclasses.replace(collective, split_axis=split, concat_axis=concat)
    if node.op == SUM:
        return collective
    axis = settings[1] if node.op == REDUCE_SCATTER else None
    reduction = node.attrs["reduce_op"].s.decode()
    return dataclasses.replace(collective, reduction=reduction, split_axis=axis)


def _checked_groups(node: Node, rows: object, replicas: int) -> tuple[tuple[int, ...], ...]:
    everyone = list(range(replicas))
    if rows in ([], [[]]):  # To XLA, no groups means one of all.
        return (tuple(everyone),)
    if not _is_a_matrix(rows) or sorted(each for row in rows for each in row) != everyone:
        raise UsageError(
            f"The group_assignment of {node.name!r} must be lists that name each of the "
            f"{replicas} replicas once; received {rows}. Change it, or num_shards."
        )
    return tuple(map(tuple, rows))


def _check_pairs(node: Node, pairs: object, replicas: int) -> None:
    is_valid = _is_a_matrix(pairs) and all(len(pair) == 2 for pair in pairs)
    if not is_valid or not all(
        len(set(column)) == len(column) and set(column) <= set(range(replicas))
        for column in zip(*pairs, strict=True)  # type: ignore[misc]
    ):
        raise UsageError(
            f"The source_target_pairs of {node.name!r} may name each of the {replicas} replicas "
            f"at most once as a source, and once as a target; received {pairs}. Change them, or "
            "num_shards."
        )


def _is_a_matrix(rows: object) -> TypeGuard[list[list[int]]]:
    return isinstance(rows, list) and all(isinstance(row, list) for row in rows)
