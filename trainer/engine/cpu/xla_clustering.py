"""Marks elementwise and other cheap ops for XLA to fuse. TensorFlow does the clustering.

Unfused, each of them is a separate pass over memory. Matmuls and convolutions are not marked,
because on a CPU XLA's kernels for them are slower than oneDNN's.
"""

from collections.abc import Collection

import tensorflow as tf

from tpu_trainer.engine.ir.program import AttrValue, Program

FUSIBLE = frozenset({
    "Abs", "Add", "AddN", "AddV2", "BiasAdd", "BiasAddGrad", "BroadcastTo", "Cast", "Div",
    "DivNoNan", "Elu", "EluGrad", "Equal", "Erf", "Exp", "ExpandDims", "Fill", "Floor", "Greater",
    "GreaterEqual", "Identity", "LeakyRelu", "LeakyReluGrad", "Less", "LessEqual", "Log", "Log1p",
    "LogicalAnd", "LogicalNot", "LogicalOr", "Maximum", "Mean", "Minimum", "Mul", "Neg",
    "NotEqual", "OnesLike", "Pow", "RealDiv", "Reciprocal", "Relu", "Relu6", "Relu6Grad",
    "ReluGrad", "Reshape", "Rsqrt", "RsqrtGrad", "Select", "SelectV2", "Sigmoid", "SigmoidGrad",
    "Softmax", "Softplus", "Sqrt", "SqrtGrad", "Square", "SquaredDifference", "Squeeze",
    "StopGradient", "Sub", "Sum", "Tanh", "TanhGrad", "Tile", "Transpose", "ZerosLike",
})  # fmt: skip


def is_fusible(op: tf.Operation) -> bool:
    """Whether to offer `op` to XLA. Shapes must be static, or each new one would recompile."""
    return (
        op.type in FUSIBLE
        and not _rounds(op)
        and all(
            each.shape.is_fully_defined() and (each.dtype.is_numeric or each.dtype.is_bool)
            for each in (*op.inputs, *op.outputs)
        )
    )


def _rounds(op: tf.Operation) -> bool:
    """Whether `op` rounds to a narrower float. XLA may skip that rounding, changing results."""
    result = op.outputs[0].dtype
    narrows = any(each.dtype.is_floating and each.dtype.size > result.size for each in op.inputs)
    return bool(result.is_floating and (narrows or result.size < tf.float32.size))


def mark(program: Program, names: Collection[str]) -> None:
    for node in program.nodes if names else ():
        if node.name in names or (node.op == "Const" and node.outputs != [tf.string]):
            node.attrs = {**node.attrs, "_XlaCompile": AttrValue(b=True)}
