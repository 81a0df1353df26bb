"""A program as fusion sees it: which nodes XLA may take, and what each node waits for."""

import collections
import math
from collections.abc import Callable, Iterator

import tensorflow as tf

from tpu_trainer.engine.ir.program import Node, Program, Ref, Shape

ShapeOf = Callable[[Ref], Shape | None]  # None unless it is static.

VIEWS = frozenset({"ExpandDims", "Identity", "Reshape", "Squeeze", "StopGradient"})
# `Maximum` and `Minimum` are left out, because XLA's would hide a NaN in their second operand. So
# would `Relu6`, in TensorFlow 2.20.
ELEMENTWISE = VIEWS | {
    "Abs", "Add", "AddN", "AddV2", "BiasAdd", "Cast", "Div", "DivNoNan", "Elu", "EluGrad", "Equal",
    "Erf", "Exp", "Floor", "Greater", "GreaterEqual", "LeakyRelu", "LeakyReluGrad", "Less",
    "LessEqual", "Log", "Log1p", "LogicalAnd", "LogicalNot", "LogicalOr", "Mul", "Neg", "NotEqual",
    "Pow", "RealDiv", "Reciprocal", "Relu", "Relu6Grad", "ReluGrad", "Rsqrt", "RsqrtGrad",
    "Select", "SelectV2", "Sigmoid", "SigmoidGrad", "Softplus", "Sqrt", "SqrtGrad", "Square",
    "SquaredDifference", "Sub", "Tanh", "TanhGrad",
}  # fmt: skip
_FUSIBLE = ELEMENTWISE | {
    "BiasAddGrad", "BroadcastTo", "Fill", "Mean", "OnesLike", "Softmax", "Sum", "Tile", "Transpose",
    "ZerosLike",
}  # fmt: skip
# Other floats are left out, because XLA may skip the rounding of a cast to a narrower one.
_RESULT_TYPES = (tf.float32, tf.bool)
_OPERAND_TYPES = (*_RESULT_TYPES, tf.int32, tf.int64)
_ONLY_WITH = {"incompatible_shape_error": True, "Truncate": False}  # XLA refuses the other value.
_MOST_LITERAL_ELEMENTS = 16
_MOST_GATED = 4


class Dataflow:
    """Small constants, or literals, are copied to where they are needed, and are not nodes here.

    Nor is the `NoOp` by which an optimizer gates each op's gradients. What waited for either
    waits for their control inputs instead.
    """

    def __init__(self, program: Program, shape_of: ShapeOf) -> None:
        """`program` is sorted."""
        self.shape_of = shape_of
        self.dtypes = program.dtypes()
        self.literals: dict[Ref, Node] = {}
        self.nodes: dict[str, Node] = {}
        self.fusible: set[str] = set()
        self.producers: dict[str, list[str]] = {}  # By data and control edges alike.
        self.consumers: dict[str, list[str]] = collections.defaultdict(list)
        self._bypassed: dict[str, list[str]] = {}
        for node in program.nodes:
            producers = list(dict.fromkeys(self._around_bypassed(program.predecessors(node))))
            if _is_a_literal(node):
                self.literals[node.ref], self._bypassed[node.name] = node, producers
            elif node.op == "NoOp" and len(producers) <= _MOST_GATED:
                self._bypassed[node.name] = producers
            else:
                self._add(node, producers)

    def size(self, ref: Ref) -> int:
        """The elements of a fusible node's operand or result."""
        return math.prod(self.shape_of(ref) or ())

    def _add(self, node: Node, producers: list[str]) -> None:
        self.nodes[node.name], self.producers[node.name] = node, producers
        for name in producers:
            self.consumers[name].append(node.name)
        if self._is_fusible(node):
            self.fusible.add(node.name)

    def _around_bypassed(self, names: list[str]) -> Iterator[str]:
        for name in names:
            yield from self._bypassed.get(name, (name,))

    def _is_fusible(self, node: Node) -> bool:
        """Shapes must be static, or each new one would recompile."""
        if node.op not in _FUSIBLE or node.outputs[0] not in _RESULT_TYPES:
            return False
        return (
            all(
                node.attrs[key].b == value for key, value in _ONLY_WITH.items() if key in node.attrs
            )
            and all(self.dtypes[ref] in _OPERAND_TYPES for ref in node.inputs)
            and all(self.shape_of(ref) is not None for ref in (node.ref, *node.inputs))
        )


def _is_a_literal(node: Node) -> bool:
    if node.op != "Const":
        return False
    dims = node.attrs["value"].tensor.tensor_shape.dim
    return math.prod(dim.size for dim in dims) <= _MOST_LITERAL_ELEMENTS
