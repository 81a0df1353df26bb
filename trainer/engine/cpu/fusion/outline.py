"""Replaces each cluster with a call to a function that XLA compiles."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

import tensorflow as tf

from tpu_trainer.engine.cpu.fusion import clusters
from tpu_trainer.engine.cpu.fusion.dataflow import Dataflow, ShapeOf
from tpu_trainer.engine.cpu.fusion.function import compiled_call
from tpu_trainer.engine.cpu.fusion.recompute import recomputable
from tpu_trainer.engine.ir.program import Node, Program, Ref, make_node


def fuse(
    program: Program,
    shape_of: ShapeOf,
    least_saving: int,
    essential: Collection[str],
    handed_on: Collection[Ref],
) -> Program:
    """A copy of `program` with its clusters fused, if they save `least_saving` elements in all.

    Nodes are reordered, so its order must already be explicit in its edges.

    XLA's rounding depends on what a function returns, and training must not depend on which steps
    take summaries. So only the `essential` nodes and the results that are `handed_on` to such nodes
    shape the clusters. Whatever else reads inside one gets an unfused copy.
    """
    core = _ancestors(program, essential)
    flow = Dataflow(core, shape_of)
    chosen = clusters.worth_compiling(flow, clusters.find_clusters(flow))
    if not chosen or sum(clusters.saving(flow, each) for each in chosen) < least_saving:
        return program
    call_of = {node.name: f"{cluster[-1].name}/fused" for cluster in chosen for node in cluster}
    stored = {*handed_on, *(r for n in core.nodes if n.name not in call_of for r in n.inputs)}
    cheap = recomputable(flow, call_of, stored)
    positions = {name: position for position, name in enumerate(flow.nodes)}
    computed = [_with_recomputed(flow, cluster, cheap, positions) for cluster in chosen]
    wanted = stored.union(*map(_operands_from_outside, computed))

    def through_calls(names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(call_of.get(name, name) for name in names))

    unfused = _unfused(program, call_of, wanted)
    nodes = [dataclasses.replace(node, after=through_calls(node.after)) for node in unfused]
    # A literal's control inputs may be inside the cluster that takes it. The call waits instead.
    copies = {
        ref: dataclasses.replace(node, name=f"{node.name}/at_once", after=[])
        for ref, node in flow.literals.items()
        if node.after and ref in wanted
    }
    nodes += copies.values()
    for cluster, members in zip(chosen, computed, strict=True):
        results = [node.ref for node in cluster if node.ref in wanted]
        call = compiled_call(flow, call_of[cluster[0].name], members, results)
        call.inputs = [copies[ref].ref if ref in copies else ref for ref in call.inputs]
        # The call starts after all that its nodes waited for, and ends before what waited for them.
        waits = (name for node in members for name in flow.producers[node.name])
        call.after = [name for name in through_calls(waits) if name != call.name]
        nodes.append(call)
        for index, ref in enumerate(results):
            nodes.append(_named(ref, Ref(call.name, index), flow.dtypes[ref]))
    fused = dataclasses.replace(program, nodes=nodes, effects=through_calls(program.effects))
    fused.sort()
    return fused


def _ancestors(program: Program, names: Collection[str]) -> Program:
    kept = {node.name for node in program.nodes if node.name in names}
    for node in reversed(program.nodes):
        if node.name in kept:
            kept.update(program.predecessors(node))
    return dataclasses.replace(program, nodes=[n for n in program.nodes if n.name in kept])


def _with_recomputed(
    flow: Dataflow, cluster: clusters.Cluster, cheap: Collection[Ref], positions: Mapping[str, int]
) -> list[Node]:
    inside = {node.name for node in cluster}
    pending = [ref for node in cluster for ref in node.inputs]
    while pending:
        ref = pending.pop()
        if ref in cheap and ref.node not in inside:
            inside.add(ref.node)
            pending += flow.nodes[ref.node].inputs
    return [flow.nodes[name] for name in sorted(inside, key=positions.__getitem__)]


def _operands_from_outside(nodes: list[Node]) -> set[Ref]:
    return {ref for node in nodes for ref in node.inputs} - {node.ref for node in nodes}


def _unfused(program: Program, fused: Collection[str], returned: Collection[Ref]) -> list[Node]:
    """The nodes that run as they are: the others, and the fused ones that those still need."""
    kept, needed = [], set(program.results)
    for node in reversed(program.nodes):
        if node.name not in fused or (node.ref in needed and node.ref not in returned):
            kept.append(node)
            needed.update(node.inputs)
    return kept[::-1]


def _named(name: Ref, value: Ref, dtype: tf.DType) -> Node:
    return make_node(name.node, "Identity", [value], T=dtype)
