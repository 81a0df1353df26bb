"""Static information about a program's tensors: shapes, constant values and known zeros."""

from typing import Any

import numpy as np
import tensorflow as tf

from tpu_trainer.engine.ir.graph_reader import shape_in
from tpu_trainer.engine.ir.program import Node, Program, Ref, Shape


class UnknownError(LookupError):
    """A shape or value is not known statically, so the op that needs it is left unchanged."""


class Facts:
    def __init__(self, program: Program, graph: tf.Graph) -> None:
        """`program` was read from `graph`, and no pass has changed it yet."""
        self._graph = graph
        # A fed tensor can have any value, so the op that would have produced it is ignored.
        self._makers = {
            node.ref: node for node in program.nodes if node.ref not in program.arguments
        }

    def maker(self, ref: Ref) -> Node | None:
        """The node that produces `ref`, or None for an argument."""
        return self._makers.get(ref)

    def shape(self, ref: Ref) -> Shape:
        shape = shape_in(self._graph, ref)
        if not shape.num_elements():
            raise UnknownError(ref)
        return tuple(shape.as_list())

    def value(self, ref: Ref) -> np.ndarray[Any, Any]:
        node = self.maker(ref)
        if node and node.op == "Const":
            return np.asarray(tf.make_ndarray(node.attrs["value"].tensor))
        if node and node.op == "InvertPermutation":
            return np.argsort(self.value(node.inputs[0]))
        raise UnknownError(ref)

    def is_zero(self, ref: Ref) -> bool:
        node = self.maker(ref)
        if node is None or not node.outputs[0].is_floating:
            return False
        if node.op == "Fill":
            return self.is_zero(node.inputs[1])
        return node.op == "ZerosLike" or (node.op == "Const" and not self.value(ref).any())
