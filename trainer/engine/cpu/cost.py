"""Estimates a step's FLOPs from the static shapes in its graph."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.engine.ir.program import CONTROL_FLOW, LOOPS, MATMULS

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
# No shape says how often a loop goes round, or what Python does.
_UNBOUNDED = LOOPS | {"LoopCond", "PyFunc", "PyFuncStateless", "EagerPyFunc"}
_FREE = frozenset(
    {"Const", "Identity", "Merge", "Placeholder", "ReadVariableOp", "Reshape", "Switch"}
)


class Cost(NamedTuple):
    flops: int  # Of what the shapes show. Both branches of a conditional count, and a loop once.
    is_complete: bool  # Otherwise the step may take any number more.


def cost_of(ops: Iterable[tf.Operation]) -> Cost:
    costs = list(map(_cost, ops))
    return Cost(sum(each.flops for each in costs), all(each.is_complete for each in costs))


def _cost(op: tf.Operation) -> Cost:
    kind = op.type
    if kind in _FREE:
        return Cost(0, True)
    if kind in MATMULS or kind == "Einsum" or kind.startswith(_CONVOLUTIONS):
        tensors = [each for each in (*op.inputs, *op.outputs) if each.dtype == op.outputs[0].dtype]
        if not all(each.shape.is_fully_defined() for each in tensors):
            return Cost(0, False)
        return Cost(2 * _multiplications(op, [each.shape.as_list() for each in tensors]), True)
    if kind in CONTROL_FLOW:
        bodies = [tf_internals.ops_in_function(op.graph, name) for name in _function_names(op)]
        inside = cost_of(each for body in bodies for each in body)
        return Cost(inside.flops, inside.is_complete and all(bodies) and kind not in _UNBOUNDED)
    elements = sum(tensor.shape.num_elements() or 0 for tensor in op.outputs)
    return Cost(elements, kind not in _UNBOUNDED)


def _function_names(op: tf.Operation) -> list[str]:
    attrs = op.node_def.attr.values()
    return [each.name for value in attrs for each in (value.func, *value.list.func) if each.name]


def _multiplications(op: tf.Operation, shapes: list[list[int]]) -> int:
    """`shapes` are those of its operands, and then of its result."""
    if op.type in MATMULS:
        is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return math.prod(shapes[-1]) * shapes[0][-2 if is_transposed else -1]
    if op.type == "Einsum":
        return math.prod(shapes[-1]) * _summed_over(op.get_attr("equation").decode(), shapes[:-1])
    # A convolution and both of its gradients multiply each output position by the whole filter.
    if "BackpropFilter" in op.type:
        outputs, kernel = shapes[-2:]
    elif "BackpropInput" in op.type:
        kernel, outputs = shapes[:2]
    else:
        kernel, outputs = shapes[-2:]
    channels = outputs[1 if op.get_attr("data_format").startswith(b"NC") else -1]
    return math.prod(outputs) // max(channels, 1) * math.prod(kernel)


def _summed_over(equation: str, shapes: list[list[int]]) -> int:
    """How many terms each element of an einsum's result has."""
    operands, _, result = equation.partition("->")
    sizes: dict[str, int] = {}
    for labels, shape in zip(operands.split(","), shapes, strict=True):
        leading, _, trailing = labels.partition("...")
        sizes.update(zip(leading, shape, strict=False))
        sizes.update(zip(reversed(trailing), reversed(shape), strict=False))
    return math.prod(size for label, size in sizes.items() if label not in result)
