"""Splits a step into stages at its collectives, which only a TPU can run inside a function.

A conditional, a loop or a call that holds a collective is taken out whole, as a `Block` whose
bodies are split in the same way. All replicas then go through it together.
"""

import dataclasses
from collections.abc import Callable, Mapping

import tensorflow as tf

from tpu_trainer.common.errors import UnsupportedError
from tpu_trainer.engine.ir.collectives import OPS, Collective, holds_collective
from tpu_trainer.engine.ir.function_writer import Lifted
from tpu_trainer.engine.ir.program import CONTROL_FLOW, Argument, Node, Program, Ref

# A stage's parts, in the order in which they run.
_ONCE, _EACH, _TOGETHER = _PARTS = range(3)


@dataclasses.dataclass(frozen=True)
class Block:
    """A control-flow node with a collective inside."""

    name: str
    op: str
    inputs: tuple[Ref, ...]
    output_dtypes: tuple[tf.DType, ...]
    bodies: tuple["Schedule", ...]  # As `Node.all_bodies`: else and then, or body and condition.
    first_collective: str  # For messages: a TF1 cond has no name of its own.


@dataclasses.dataclass(frozen=True)
class Stage:
    """A piece of the step. Its parts run in this order."""

    once: Lifted | None  # What is the same for all the replicas of a device.
    each: Lifted | None  # What each replica computes for itself.
    collectives: tuple[Collective, ...] = ()
    blocks: tuple[Block, ...] = ()


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A program as stages. Running them in sequence keeps its control dependencies."""

    arguments: tuple[Ref, ...]
    stages: tuple[Stage, ...]
    results: tuple[Ref, ...]


Lift = Callable[[Program], Lifted]


def whole(program: Program, lift: Lift) -> Schedule:
    """`program` as one function."""
    return Schedule(tuple(program.arguments), (Stage(None, lift(program)),), tuple(program.results))


def split(program: Program, collectives: Mapping[int, Collective], lift: Lift) -> Schedule:
    """Splits an ordered program. `collectives` comes from `read_collectives`."""
    turns = _turns(program)
    stage_count = max(turns.values(), default=0) // len(_PARTS) + 1
    members: list[list[Node]] = [[] for _ in range(stage_count * len(_PARTS))]
    for node in program.nodes:
        members[turns[node.name]].append(node)
    functions = [lift(each) if each else None for each in _connect(program, members)]

    def block_of(node: Node) -> Block:
        if node.op not in CONTROL_FLOW:
            raise UnsupportedError(
                f"Off a TPU a collective may be in a conditional, a loop or a function call; "
                f"{node.name!r}, a {node.op}, holds one. Move it out."
            )
        bodies = tuple(split(body, collectives, lift) for body in node.all_bodies())
        held = next(n.name for body in node.all_bodies() for n in body.walk() if n.op in OPS)
        return Block(node.name, node.op, tuple(node.inputs), tuple(node.outputs), bodies, held)

    stages = [
        Stage(
            functions[first + _ONCE],
            functions[first + _EACH],
            tuple(collectives[id(n)] for n in members[first + _TOGETHER] if n.op in OPS),
            tuple(block_of(n) for n in members[first + _TOGETHER] if n.op not in OPS),
        )
        for first in range(0, len(members), len(_PARTS))
    ]
    return Schedule(tuple(program.arguments), tuple(stages), tuple(program.results))


def _turns(program: Program) -> dict[str, int]:
    """When each node runs, counted in parts of stages: as early as it can, but see below."""
    turns: dict[str, int] = {}
    for node in program.nodes:
        earlier = [turns.get(name, 0) for name in program.predecessors(node)]
        # Two collectives of one stage run at once, so neither may wait for the other.
        ready = max((turn + (turn % len(_PARTS) == _TOGETHER) for turn in earlier), default=0)
        # A constant that only waits for a replica's op, as a gated gradient's do, is not worth a
        # new stage: every replica's activations would be alive at its start.
        is_worth_a_stage = ready % len(_PARTS) != _EACH or node.is_stateful or node.bodies
        runs_once = node.runs_once and is_worth_a_stage
        part = _TOGETHER if holds_collective(node) else _ONCE if runs_once else _EACH
        turns[node.name] = ready + (part - ready) % len(_PARTS)

    # What runs once waits until it is needed. An optimizer's arithmetic on its slots would
    # otherwise hold their size in memory throughout the step.
    needed_by: dict[str, int] = {}
    for node in reversed(program.nodes):
        if turns[node.name] % len(_PARTS) == _ONCE and node.name in needed_by:
            turns[node.name] = needed_by[node.name] - needed_by[node.name] % len(_PARTS)
        for name in program.predecessors(node):
            needed_by[name] = min(needed_by.get(name, turns[node.name]), turns[node.name])
    return turns


def _connect(program: Program, members: list[list[Node]]) -> list[Program | None]:
    """Makes a program of each turn's nodes, which returns what later turns need."""
    dtypes = program.dtypes()
    constants = {
        n.ref: n for n in program.nodes if n.op == "Const" and n.ref not in program.arguments
    }
    wanted_later = dict.fromkeys(program.results)
    awaited = set(program.effects)
    programs: list[Program | None] = []
    for turn, own in reversed(list(enumerate(members))):
        names = {node.name for node in own}
        outside = dict.fromkeys(
            ref for node in own for ref in node.inputs
            if ref in program.arguments or ref.node not in names
        )  # fmt: skip
        results = [
            ref for ref in wanted_later if ref.node in names and ref not in program.arguments
        ]
        must_run = [node.name for node in own if node.name in awaited or node.is_stateful]
        awaited.update(name for node in own for name in node.after)
        if turn % len(_PARTS) == _TOGETHER:
            wanted_later |= dict.fromkeys(n.inputs[0] for n in own if n.op in OPS)
            wanted_later |= dict.fromkeys(r for n in own if n.op not in OPS for r in n.inputs)
        if turn % len(_PARTS) == _TOGETHER or not (results or must_run):
            programs.append(None)
            continue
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
        programs.append(Program(arguments, copies + trimmed, results, must_run))
        wanted_later |= dict.fromkeys(arguments)
    return programs[::-1]
