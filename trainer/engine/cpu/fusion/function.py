"""Writes a cluster as a function that XLA must compile."""

import dataclasses

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.engine.cpu.fusion.dataflow import Dataflow
from tpu_trainer.engine.ir.program import Argument, AttrValue, Node, Program, Ref, make_node

_MUST_COMPILE = {"_XlaMustCompile": AttrValue(b=True)}


def compiled_call(flow: Dataflow, name: str, nodes: list[Node], results: list[Ref]) -> Node:
    """Names are by position and shapes are left out, so that equal clusters are one function."""
    if not results:  # It was there only to be waited for, or others now compute it for themselves.
        return make_node(name, "NoOp")
    constants, inside = _constants(flow, nodes), {node.ref for node in nodes}
    inputs: dict[Ref, Ref] = {}  # Each tensor outside, and its argument.
    renamed: dict[Ref, Ref] = {}
    body: list[Node] = []

    def operand(node: Node, index: int) -> Ref:
        ref = node.inputs[index]
        if ref in inside:
            return renamed[ref]
        if (node.name, index) in constants:
            return add(flow.literals[ref])
        return inputs.setdefault(ref, Ref(f"<{len(inputs)}>"))

    def add(node: Node) -> Ref:
        operands = [operand(node, index) for index in range(len(node.inputs))]
        attrs = {key: value for key, value in node.attrs.items() if not key.startswith("_")}
        body.append(Node(f"{node.op}_{len(body)}", node.op, operands, node.outputs, attrs))
        return body[-1].ref

    for node in nodes:
        renamed[node.ref] = add(node)
    arguments = {argument: Argument(flow.dtypes[ref]) for ref, argument in inputs.items()}
    header = tf_internals.FunctionDef(attr=_MUST_COMPILE | {"_noinline": AttrValue(b=True)})
    function = Program(arguments, body, [renamed[ref] for ref in results], [], header)
    call = make_node(
        name, "PartitionedCall", inputs, Tin=[flow.dtypes[ref] for ref in inputs],
        Tout=[flow.dtypes[ref] for ref in results],
        f=AttrValue(func=tf.compat.v1.NameAttrList()), **_MUST_COMPILE,
    )  # fmt: skip
    return dataclasses.replace(call, bodies={"f": [function]}, device=nodes[-1].device)


def _constants(flow: Dataflow, nodes: list[Node]) -> set[tuple[str, int]]:
    """The operands, by node and position, whose value XLA may know: shapes, axes and exponents.

    Other floats are arguments. XLA would turn `(1 - p) + 1e-8` into `(1 + 1e-8) - p`, and lose the
    epsilon that keeps a logarithm finite.
    """
    exponents: set[Ref] = set()
    found = set()
    for node in reversed(nodes):
        for index, ref in enumerate(node.inputs):
            is_exponent = node.ref in exponents or (node.op == "Pow" and index == 1)
            if is_exponent and flow.size(ref) == 1:
                exponents.add(ref)
            if ref in flow.literals and (is_exponent or flow.dtypes[ref] != tf.float32):
                found.add((node.name, index))
    return found
