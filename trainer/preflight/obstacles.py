"""Finds ops, dtypes and shapes that a TPU cannot compile, without needing the TPU compiler."""

from collections.abc import Collection

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.engine import error_messages
from tpu_trainer.engine.ir.program import CONTROL_FLOW, Node, Program

DYNAMIC_REMEDY = "Keep the shape fixed, and mask with tf.where(condition, x, y) or with weights."
# XLA compiles these for the CPU of a later TensorFlow, but tensorflow-tpu 2.20 lacks them.
NOT_ON_A_TPU = frozenset({
    "BesselI0", "BesselI1", "EuclideanNorm", "LogMatrixDeterminant", "MatrixDeterminant",
    "UnravelIndex",
})  # fmt: skip
_PYTHON = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
# The size of their output depends on the values of their input.
_DATA_DEPENDENT = (
    "Where", "Unique", "DynamicPartition", "NonMaxSuppression", "ListDiff", "SegmentSum",
)  # fmt: skip
# These only pass a string on. An assertion's message is one, and XLA drops assertions.
_CARRY_STRINGS = CONTROL_FLOW | {"Const", "Identity", "Assert"}
_MOVE_IT = "Move it to input_fn or host_call, or call it through tf.tpu.outside_compilation."


class ObstacleError(Exception):
    """What keeps a step from compiling, and the op at fault if that is known."""

    def __init__(self, problem: str, op: tf.Operation | None) -> None:
        super().__init__(problem)
        self.op = op


def refuse_what_cannot_run(program: Program, graph: tf.Graph) -> None:
    """Raises `ObstacleError` for the first op or input that a TPU cannot take.

    By default TensorFlow moves nothing to the host, so every unmarked op must compile.
    """
    kernels, dtypes = tf_internals.ops_compiled_for_tpus(), program.dtypes()
    for node in program.nodes:
        if problem := _problem_with(node, [dtypes[ref] for ref in node.inputs], kernels):
            raise ObstacleError(problem, op_of(node, graph))
    for ref, argument in program.arguments.items():
        tensor = _tensor_named(str(ref), graph)
        if tensor is None or argument.dtype == tf.resource:
            continue
        if argument.dtype == tf.string:
            problem = "strings. Turn them into numbers in input_fn, or leave them out."
        elif not tensor.shape.is_fully_defined():
            problem = f"a tensor of dynamic shape {tensor.shape}. Call tf.ensure_shape."
        else:
            continue
        raise ObstacleError(f"It gives the TPU {problem}", tensor.op)


def dynamic_shape(program: Program, graph: tf.Graph) -> ObstacleError | None:
    """Blames the first op whose output's size may depend on the data."""
    for node in program.nodes:
        inner = (each for body in node.all_bodies() for each in body.walk())
        if not any(each.op.startswith(_DATA_DEPENDENT) for each in (node, *inner)):
            continue
        op = op_of(node, graph)
        if node.bodies or not op or not all(each.shape.is_fully_defined() for each in op.outputs):
            return ObstacleError(
                f"It has a dynamic shape, one that depends on the data. {DYNAMIC_REMEDY}", op
            )
    return None


def op_of(node: Node, graph: tf.Graph) -> tf.Operation | None:
    try:
        return graph.get_operation_by_name(node.name)
    except KeyError:  # A pass made it, and named it after its source.
        return error_messages.failed_op(f"{{{{node {node.name}}}}}", graph)


def _tensor_named(name: str, graph: tf.Graph) -> tf.Tensor | None:
    try:
        return graph.get_tensor_by_name(name)
    except (KeyError, ValueError):  # A pass made it.
        return None


def _problem_with(node: Node, inputs: list[tf.DType], kernels: Collection[str]) -> str | None:
    """Why `node` or its bodies cannot compile. `kernels` is empty off the TPU wheel."""
    dtypes = {*inputs, *node.outputs}
    if node.op in _PYTHON:
        return "It calls Python (py_func), which a TPU cannot. Move it to input_fn."
    if tf.string in dtypes and node.op not in _CARRY_STRINGS:
        return f"It works on strings ({node.op}), which a TPU cannot. Move it to input_fn."
    if tf.complex128 in dtypes:
        return f"It works on complex128 ({node.op}), which a TPU cannot. Use complex64."
    if node.op in NOT_ON_A_TPU or (kernels and node.op not in kernels):
        return f"A TPU has no kernel for {node.op}. {_MOVE_IT}"
    for body in node.all_bodies():
        known = body.dtypes()
        for each in body.nodes:
            if problem := _problem_with(each, [known[ref] for ref in each.inputs], kernels):
                return problem
    return None
