"""Estimates a step's FLOPs from the static shapes in its graph."""

import math
from collections.abc import Iterable

import tensorflow as tf

from tpu_trainer.engine.ir.program import CONTROL_FLOW, MATMULS

_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
# The cost of these ops does not follow from their shapes.
_OPAQUE = CONTROL_FLOW | {"Switch", "Einsum", "PyFunc", "PyFuncStateless", "EagerPyFunc"}


def flops(ops: Iterable[tf.Operation]) -> int | None:
    """Roughly how many FLOPs `ops` take, or None if their shapes are not enough to tell."""
    total = 0
    for op in ops:
        if op.type in _OPAQUE:
            return None
        if op.type in MATMULS or op.type.startswith(_CONVOLUTIONS):
            work = _multiplications(op)
            if work is None:
                return None
            total += 2 * work
        elif op.type not in ("Const", "ReadVariableOp", "Identity", "Reshape"):
            total += sum(tensor.shape.num_elements() or 0 for tensor in op.outputs)
    return total


def _multiplications(op: tf.Operation) -> int | None:
    tensors = [each for each in (*op.inputs, *op.outputs) if each.dtype == op.outputs[0].dtype]
    if not all(each.shape.is_fully_defined() for each in tensors):
        return None
    shapes = [each.shape.as_list() for each in tensors]
    if op.type in MATMULS:
        is_transposed = op.get_attr("transpose_a" if op.type == "MatMul" else "adj_x")
        return int(math.prod(shapes[-1]) * shapes[0][-2 if is_transposed else -1])
    # A convolution and both of its gradients multiply each output position by the whole filter.
    if "BackpropFilter" in op.type:
        outputs, kernel = shapes[-2:]
    elif "BackpropInput" in op.type:
        kernel, outputs = shapes[:2]
    else:
        kernel, outputs = shapes[-2:]
    channels = outputs[1 if op.get_attr("data_format").startswith(b"NC") else -1]
    return int(math.prod(outputs) // max(channels, 1) * math.prod(kernel))
