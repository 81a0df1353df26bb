"""Adds control dependencies, so that the ops on each variable, table or iterator have one order.

A graph leaves that order undefined. Keras 3 adds no control dependencies and relies on program
order, and splitting a step into stages would reorder the ops further.
"""

import collections
from collections.abc import Iterable

import tensorflow as tf

from tpu_trainer.engine.ir.program import CONTROL_FLOW, LOOPS, Program, Ref
from tpu_trainer.engine.ir.resource_access import ALIASES, writes_input


def order(program: Program, first: Iterable[str] = ()) -> None:
    """Sorts the nodes and chains the accesses to each resource, in bodies too.

    Nodes keep their order as far as their edges allow, except that `first` go to the front.
    """
    program.sort(first)
    _chain_accesses(program)
    stateful = [node for node in program.nodes if node.is_stateful]
    implied = {name for node in stateful for name in program.predecessors(node)}
    program.effects += [node.name for node in stateful if node.name not in implied]
    for node in program.nodes:
        if node.op in CONTROL_FLOW:
            for body in node.all_bodies():
                order(body)


def _chain_accesses(program: Program) -> None:
    dtypes = program.dtypes()
    originals: dict[Ref, Ref] = {}
    last_write: dict[Ref, str] = {}
    reads_since: dict[Ref, list[str]] = collections.defaultdict(list)
    for node in program.nodes:
        waits = list(node.after)
        for index, ref in enumerate(node.inputs):
            if dtypes[ref] != tf.resource:
                continue
            resource = node.inputs[index] = originals.get(ref, ref)
            if resource != ref:
                waits.append(ref.node)
            if node.op in ALIASES or node.op in LOOPS:
                originals[Ref(node.name, index)] = resource
            if resource in last_write:
                waits.append(last_write[resource])
            if writes_input(node.op, node.attrs, index):
                waits += reads_since.pop(resource, [])
                last_write[resource] = node.name
            else:
                reads_since[resource].append(node.name)
        node.after = [name for name in dict.fromkeys(waits) if name != node.name]
