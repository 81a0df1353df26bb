"""Replaces each cluster with a call to a function that XLA compiles."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.engine.cpu.fusion import clusters
from tpu_trainer.engine.cpu.fusion.dataflow import Dataflow, ShapeOf
from tpu_trainer.engine.cpu.fusion.recompute import recomputable
from tpu_trainer.engine.ir.program import Argument, AttrValue, Node, Program, Ref, make_node

_MUST_COMPILE = {"_XlaMustCompile": AttrValue(b=True)}


@dataclasses.dataclass
class _Outline:
    """A cluster, with all that it computes: its own nodes, and copies of others'."""

    name: str
    own: set[str]
    nodes: list[Node]
    inputs: list[Ref]


def fuse(program: Program, shape_of: ShapeOf, least_saving: int) -> Program:
    """A copy of `program` with its clusters fused, if they save `least_saving` elements in all.

    Nodes are reordered, so its order must already be explicit in its edges.
    """
    flow = Dataflow(program, shape_of)
    chosen = clusters.worth_compiling(flow, clusters.find_clusters(flow))
    if not chosen or sum(clusters.saving(flow, each) for each in chosen) < least_saving:
        return program
    call_of = {node.name: f"{cluster[-1].name}/fused" for cluster in chosen for node in cluster}
    others = [node for node in program.nodes if node.name not in call_of]
    stored = {*program.results, *(ref for node in others for ref in node.inputs)}
    cheap = recomputable(flow, call_of, stored)
    positions = {name: position for position, name in enumerate(flow.nodes)}
    outlines = [_outline(flow, call_of[each[0].name], each, cheap, positions) for each in chosen]
    wanted = stored.union(*(each.inputs for each in outlines))

    def through_calls(names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(call_of.get(name, name) for name in names))

    nodes = [dataclasses.replace(node, after=through_calls(node.after)) for node in others]
    for outline in outlines:
        results = [n.ref for n in outline.nodes if n.name in outline.own and n.ref in wanted]
        call = _call(flow, outline, results)
        # The call starts after all that its nodes waited for, and ends before what waited for them.
        waits = (name for node in outline.nodes for name in flow.producers[node.name])
        call.after = [name for name in through_calls(waits) if name != call.name]
        nodes.append(call)
        for index, ref in enumerate(results):
            nodes.append(
                make_node(ref.node, "Identity", [Ref(call.name, index)], T=flow.dtypes[ref])
            )
    fused = dataclasses.replace(program, nodes=nodes, effects=through_calls(program.effects))
    fused.sort()
    return fused


def _outline(
    flow: Dataflow,
    name: str,
    cluster: clusters.Cluster,
    cheap: Collection[Ref],
    positions: Mapping[str, int],
) -> _Outline:
    own = {node.name for node in cluster}
    inside, pending = set(own), [ref for node in cluster for ref in node.inputs]
    while pending:
        ref = pending.pop()
        if ref in cheap and ref.node not in inside:
            inside.add(ref.node)
            pending += flow.nodes[ref.node].inputs
    nodes = [flow.nodes[each] for each in sorted(inside, key=positions.__getitem__)]
    operands = dict.fromkeys(ref for node in nodes for ref in node.inputs)
    inputs = [ref for ref in operands if ref.node not in inside and ref not in flow.literals]
    return _Outline(name, own, nodes, inputs)


def _call(flow: Dataflow, outline: _Outline, results: list[Ref]) -> Node:
    device = outline.nodes[-1].device
    if not results:  # It was there only to be waited for, or others now compute it for themselves.
        return make_node(outline.name, "NoOp")
    call = make_node(
        outline.name, "PartitionedCall", outline.inputs,
        Tin=[flow.dtypes[ref] for ref in outline.inputs],
        Tout=[flow.dtypes[ref] for ref in results],
        f=AttrValue(func=tf.compat.v1.NameAttrList()), **_MUST_COMPILE,
    )  # fmt: skip
    return dataclasses.replace(call, bodies={"f": [_body(flow, outline, results)]}, device=device)


def _body(flow: Dataflow, outline: _Outline, results: list[Ref]) -> Program:
    """Names are by position and shapes are left out, so that equal clusters are one function."""
    renamed = {ref: Ref(f"<{index}>") for index, ref in enumerate(outline.inputs)}
    arguments = {new: Argument(flow.dtypes[ref]) for ref, new in renamed.items()}
    nodes: list[Node] = []

    def add(node: Node) -> None:
        name = f"{node.op}_{len(nodes)}"
        attrs = {key: value for key, value in node.attrs.items() if not key.startswith("_")}
        nodes.append(
            Node(name, node.op, [renamed[ref] for ref in node.inputs], node.outputs, attrs)
        )
        renamed[node.ref] = Ref(name)

    for node in outline.nodes:
        for ref in node.inputs:
            if ref not in renamed:
                add(flow.literals[ref])
        add(node)
    header = tf_internals.FunctionDef(attr=_MUST_COMPILE | {"_noinline": AttrValue(b=True)})
    return Program(arguments, nodes, [renamed[ref] for ref in results], [], header)
