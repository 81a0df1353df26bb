"""Stops two of Grappler's rewrites that slow a step down. Neither has a switch of its own.

It fuses a matmul with the bias add after it, and oneDNN's fused kernel reorders all of the weights
at every call. That takes from a tenth to half of its time.

It turns the gather of `embedding_lookup_sparse` into a read of the whole table. Once a variable has
had a sparse update, every such read is a copy.
"""

import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from tpu_trainer.engine.ir.program import AttrValue, Node, Program, make_node

# Each op that Grappler would merge into its consumer, and the consumers for which it would.
_KEPT_APART = {
    "MatMul": ("BiasAdd", "Add", "AddV2"),
    "ResourceGather": ("SparseSegmentSum", "SparseSegmentMean", "SparseSegmentSqrtN"),
}
_ANY_SHAPE = AttrValue(shape=tf.TensorShape(None).as_proto())


def insert(program: Program) -> None:
    """Puts a barrier after each of those ops. Bodies are left alone."""
    program.replace_nodes(set(_at_risk(program)), _behind_a_barrier)


def _at_risk(program: Program) -> Iterator[str]:
    makers: dict[str, Node] = {}
    for node in program.nodes:
        operands = [makers[ref.node] for ref in node.inputs if ref.node in makers]
        if node.op in _KEPT_APART:
            makers[node.name] = node
        elif node.op == "Identity" and operands:  # Grappler sees through it.
            makers[node.name] = operands[0]
        yield from (each.name for each in operands if node.op in _KEPT_APART[each.op])


def _behind_a_barrier(node: Node) -> list[Node]:
    apart = dataclasses.replace(node, name=f"{node.name}/apart")
    # Grappler would remove an Identity, but keeps an EnsureShape.
    barrier = make_node(node.name, "EnsureShape", [apart.ref], T=node.outputs[0], shape=_ANY_SHAPE)
    return [apart, barrier]
