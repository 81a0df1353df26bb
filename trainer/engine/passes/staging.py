"""Cuts a step at its cross-replica sums, which only a TPU can run in the middle of a function."""

import dataclasses

import tensorflow as tf

from tpu_trainer.common.errors import UnsupportedError
from tpu_trainer.engine.program.model import Argument, Node, Program, Ref

SUM = "CrossReplicaSum"


@dataclasses.dataclass(frozen=True)
class Sum:
    value: Ref
    total: Ref
    groups: tuple[tuple[int, ...], ...]  # The replicas that add their values together.


@dataclasses.dataclass
class Stage:
    """A piece of the step, and the sums to do once every replica has run it."""

    program: Program
    sums: list[Sum]


def has_sums(program: Program) -> bool:
    return any(node.op == SUM for node in program.walk())


def drop_sums(program: Program) -> None:
    """For a single replica, whose every sum is its own value."""
    for node in program.walk():
        if node.op == SUM:
            node.op, node.inputs = "Identity", node.inputs[:1]


def cut(program: Program) -> list[Stage]:
    """Cuts an ordered program with no sums in its bodies. Each node runs as early as it can.

    Stages must run one after the other, which is what keeps the control edges between them.
    """
    nodes = {node.name: node for node in program.nodes}
    level: dict[str, int] = {}
    for node in program.nodes:
        ready = max((level.get(name, 0) for name in program.predecessors(node)), default=0)
        level[node.name] = ready + (node.op == SUM)

    count = max(level.values(), default=0) + 1
    members: list[list[Node]] = [[] for _ in range(count)]
    sums: list[list[Sum]] = [[] for _ in range(count)]
    for node in program.nodes:
        if node.op == SUM:
            groups = _groups(node, nodes)
            sums[level[node.name] - 1].append(Sum(node.inputs[0], node.ref, groups))
        else:
            members[level[node.name]].append(node)

    programs = _connect(program, members, [each.value for stage in sums for each in stage])
    return [Stage(*pair) for pair in zip(programs, sums, strict=True)]


def _connect(program: Program, members: list[list[Node]], summed: list[Ref]) -> list[Program]:
    """Makes a program of each stage's nodes, returning what later stages and sums will need."""
    dtypes = program.dtypes()
    constants = {
        n.ref: n for n in program.nodes if n.op == "Const" and n.ref not in program.arguments
    }
    effects = set(program.effects)
    wanted_later = dict.fromkeys([*program.results, *summed])
    awaited_later: set[str] = set()
    programs = []
    for own in reversed(members):
        names = {node.name for node in own}
        outside = dict.fromkeys(
            ref for node in own for ref in node.inputs
            if ref in program.arguments or ref.node not in names
        )  # fmt: skip
        # A constant is copied, not passed, so that it remains one for shape inference.
        copies = [
            dataclasses.replace(constants[ref], after=[]) for ref in outside if ref in constants
        ]
        arguments = {
            ref: program.arguments.get(ref, Argument(dtypes[ref]))
            for ref in outside
            if ref not in constants
        }
        trimmed = [
            dataclasses.replace(node, after=[name for name in node.after if name in names])
            for node in own
        ]
        results = [
            ref for ref in wanted_later if ref.node in names and ref not in program.arguments
        ]
        must_run = [
            node.name
            for node in own
            if node.name in effects or node.name in awaited_later or node.is_stateful
        ]
        programs.append(Program(arguments, copies + trimmed, results, must_run))
        wanted_later |= dict.fromkeys(arguments)
        awaited_later.update(name for node in own for name in node.after)
    return programs[::-1]


def _groups(node: Node, nodes: dict[str, Node]) -> tuple[tuple[int, ...], ...]:
    source = nodes.get(node.inputs[1].node)
    if source is None or source.op != "Const":
        raise UnsupportedError(
            f"The group_assignment of {node.name!r} must be a constant; received a computed "
            "tensor. Pass a list of lists of replica numbers."
        )
    return tuple(map(tuple, tf.make_ndarray(source.attrs["value"].tensor).tolist()))
