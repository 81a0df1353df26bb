"""Builds `If` and `While` nodes from programs."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tpu_trainer.engine.ir.program import AttrValue, Node, Program, Ref, make_node
from tpu_trainer.engine.ir.resource_access import READ_ONLY_INPUTS, written_resources


def make_if(name: str, condition: Ref, then: Program, otherwise: Program) -> Node:
    """Each argument of the branches is bound to the outer tensor of the same name."""
    dtypes = then.dtypes()
    node = make_node(
        name, "If", [condition, *then.arguments], Tcond=tf.bool,
        Tin=[each.dtype for each in then.arguments.values()],
        Tout=[dtypes[ref] for ref in then.results],
    )  # fmt: skip
    return _with_bodies(node, {"then_branch": then, "else_branch": otherwise})


def make_while(name: str, inputs: Sequence[Ref], cond: Program, body: Program) -> Node:
    node = make_node(name, "While", inputs, T=[each.dtype for each in body.arguments.values()])
    return _with_bodies(node, {"cond": cond, "body": body})


def _with_bodies(node: Node, bodies: Mapping[str, Program]) -> Node:
    node.bodies = {key: [body] for key, body in bodies.items()}
    node.attrs |= {key: AttrValue(func=tf.compat.v1.NameAttrList()) for key in bodies}
    node.attrs["_lower_using_switch_merge"] = AttrValue(b=True)
    written = set().union(*map(written_resources, bodies.values()))
    arguments = next(iter(bodies.values())).arguments
    read_only = [
        index
        for index, (ref, each) in enumerate(arguments.items(), len(node.inputs) - len(arguments))
        if each.dtype == tf.resource and ref not in written
    ]
    node.attrs[READ_ONLY_INPUTS] = AttrValue(list=AttrValue.ListValue(i=read_only))
    return node
