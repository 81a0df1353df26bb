"""Stops TensorFlow from fusing a small-batch matmul with its bias add.

The fused oneDNN kernel first reorders all of the weights. With few rows, that takes longer than the
matmul itself.
"""

import dataclasses
from collections.abc import Collection

import tensorflow as tf

from tpu_trainer.engine.ir.program import AttrValue, Node, Program, make_node

_MOST_ROWS = 64
_ANY_SHAPE = AttrValue(shape=tf.TensorShape(None).as_proto())


def is_short_and_biased(op: tf.Operation) -> bool:
    """Whether `op` is a matmul with few rows whose result is added to something."""
    if op.type != "MatMul" or (op.outputs[0].shape.as_list()[0] or _MOST_ROWS + 1) > _MOST_ROWS:
        return False
    return any(user.type in ("BiasAdd", "Add", "AddV2") for user in op.outputs[0].consumers())


def keep_apart(program: Program, names: Collection[str]) -> None:
    program.replace_nodes(names, _behind_a_barrier)


def _behind_a_barrier(node: Node) -> list[Node]:
    matmul = dataclasses.replace(node, name=f"{node.name}/matmul")
    # Grappler would remove an Identity, but keeps an EnsureShape.
    barrier = make_node(node.name, "EnsureShape", [matmul.ref], T=node.outputs[0], shape=_ANY_SHAPE)
    return [matmul, barrier]
