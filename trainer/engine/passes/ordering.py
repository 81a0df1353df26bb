"""Puts the ops on each variable, table or iterator in a definite order.

A graph leaves that order to chance unless it has control dependencies. Keras 3 adds none, and
relies on ops running as they were written; cutting a step into stages would reorder them further.
"""

import collections
from collections.abc import Iterable, Mapping

import tensorflow as tf

from tpu_trainer.engine.program.model import CONTROL_FLOW, LOOPS, AttrValue, Node, Program, Ref

_READS = frozenset({
    "ReadVariableOp", "_ReadVariablesOp", "ResourceGather", "ResourceGatherNd", "VariableShape",
    "VarIsInitializedOp", "DisableCopyOnRead",
    "LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2",
})  # fmt: skip
_ALIASES = frozenset({"Identity", "IdentityN"})


def writes_input(op: str, attrs: Mapping[str, AttrValue], index: int) -> bool:
    """Whether an op may change the resource that is its input number `index`."""
    if op in _READS or op in _ALIASES:
        return False
    key = "_read_only_resource_inputs"
    return key not in attrs or index not in attrs[key].list.i


def written_resources(program: Program) -> set[Ref]:
    """The arguments that an ordered program may change."""
    return {
        ref
        for node in program.nodes
        for index, ref in enumerate(node.inputs)
        if ref in program.arguments
        and program.arguments[ref].dtype == tf.resource
        and writes_input(node.op, node.attrs, index)
    }


def order(program: Program, first: Iterable[str] = ()) -> None:
    """Sorts the nodes and chains the accesses to each resource, in bodies too.

    Nodes keep their order as far as their edges allow, except that `first` go to the front.
    """
    _sort(program, first)
    _chain_accesses(program)
    # A branch of TF1's own control flow may be dead, and waiting for it would kill the function.
    if not any(node.op in ("Switch", "Enter") for node in program.nodes):
        stateful = [node for node in program.nodes if node.is_stateful]
        implied = {name for node in stateful for name in program.predecessors(node)}
        program.effects += [node.name for node in stateful if node.name not in implied]
    for node in program.nodes:
        if node.op in CONTROL_FLOW:
            for body in node.all_bodies():
                order(body)


def _sort(program: Program, first: Iterable[str]) -> None:
    # Creation order alone will not do: taking a loop's gradient gives the loop newer inputs.
    nodes = {node.name: node for node in program.nodes}
    entered: set[str] = set()
    ordered: dict[str, Node] = {}
    pending = [(name, False) for name in reversed([*first, *nodes]) if name in nodes]
    while pending:
        name, predecessors_done = pending.pop()
        if predecessors_done:
            ordered[name] = nodes[name]
        elif name not in entered:
            entered.add(name)
            pending.append((name, True))
            pending += [(before, False) for before in reversed(program.predecessors(nodes[name]))]
    program.nodes = list(ordered.values())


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
            if node.op in _ALIASES or node.op in LOOPS:
                originals[Ref(node.name, index)] = resource
            if resource in last_write:
                waits.append(last_write[resource])
            if writes_input(node.op, node.attrs, index):
                waits += reads_since.pop(resource, [])
                last_write[resource] = node.name
            else:
                reads_since[resource].append(node.name)
        node.after = [name for name in dict.fromkeys(waits) if name != node.name]
