"""Marks the nodes of a TPU program that must run on the host (outside compilation).

TensorFlow's default TPU passes move nothing to the host by themselves. They take the nodes that
have a cluster name, and turn each cluster into one round trip to the host.
"""

import itertools
from collections.abc import Callable, Collection, Iterator

import tensorflow as tf

from tpu_trainer.engine.ir.builder import Builder
from tpu_trainer.engine.ir.program import CONTROL_FLOW, AttrValue, Node, Program

MARK = "_xla_outside_compilation"

# Maps a function's name, or None for the graph, to the nodes created under `outside_compilation`.
Requests = Callable[[str | None], Collection[str]]


def mark(program: Program, requests: Requests) -> None:
    """Marks the requested nodes, and all lookups, summaries and prints, in an ordered program."""
    _mark(program, None, requests, itertools.count())


def _mark(program: Program, name: str | None, requests: Requests, scopes: Iterator[int]) -> None:
    on_host, scope = _choose(program, requests(name)), next(scopes)
    _anchor_sources(program, on_host)
    # A cluster is one round trip, so host nodes with TPU work between them need separate clusters.
    exchanges: dict[str, int] = {}
    for node in program.nodes:
        moves = node.name in on_host
        after = [exchanges[n] + (moves and n not in on_host) for n in program.predecessors(node)]
        exchanges[node.name] = max(after, default=0)
        if moves:
            cluster = f"{scope}_{exchanges[node.name]}"
            node.attrs = {**node.attrs, MARK: AttrValue(s=cluster.encode())}
        elif node.op in CONTROL_FLOW:
            for key, bodies in node.bodies.items():
                attr = node.attrs[key]
                for function, body in zip(attr.list.func or [attr.func], bodies, strict=True):
                    _mark(body, function.name, requests, scopes)


def _choose(program: Program, asked: Collection[str]) -> set[str]:
    dtypes, wanted, on_host = program.dtypes(), set(asked), set()
    for node in reversed(program.nodes):
        if (node.name in wanted or _needs_the_host(node)) and _can_move(node):
            on_host.add(node.name)
            # A TPU has no strings, so those that it uses are made on the host too.
            wanted.update(ref.node for ref in node.inputs if dtypes[ref] == tf.string)
    return on_host


def _anchor_sources(program: Program, on_host: set[str]) -> None:
    """Gives input-less host nodes a dependency on the TPU, or they would land outside the loop."""
    sources = [node for node in program.nodes if node.name in on_host and not node.inputs]
    if sources:
        nodes = Builder("outside_compilation_anchor")
        anchor = nodes.add("Identity", nodes.constant(0.0, tf.float32), T=tf.float32)
        program.nodes = nodes.made + program.nodes
        on_host.add(anchor.node)
        for node in sources:
            node.after = [*node.after, anchor.node]


def _needs_the_host(node: Node) -> bool:
    return "Summary" in node.op or node.op.startswith(("LookupTable", "Print"))


def _can_move(node: Node) -> bool:
    """Variable ops stay on the TPU. So do numeric constants, which XLA may need for shapes."""
    if node.op == "Const":
        return node.outputs == [tf.string]
    inner = (each for body in node.all_bodies() for each in body.walk())
    return not any(
        "Variable" in each.op or each.op.startswith("Resource") for each in (node, *inner)
    )
