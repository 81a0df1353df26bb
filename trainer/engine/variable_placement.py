"""Finds the variables that must live on the host when the replicas run on GPUs."""

import functools
from collections.abc import Iterator

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.engine.ir import graph_reader
from tpu_trainer.engine.ir.program import BRANCHES, CONTROL_FLOW, Node, Ref, definition_of


def variables_off_the_gpu(graph: tf.Graph) -> frozenset[str]:
    """The variables that ask for the CPU, or are used by an op with no GPU kernel.

    An op runs where its variable is. A `Session` saw a variable's ops before placing it, but our
    variables are created before any function that uses them.
    """
    handles = [op for op in graph.get_operations() if op.type == "VarHandleOp"]
    return frozenset(
        graph_reader.variable_name(handle)
        for handle in handles
        if tf.DeviceSpec.from_string(handle.device).device_type == "CPU"
        or not all(map(_has_gpu_kernel, _nodes_on(handle)))
    )


def _nodes_on(op: tf.Operation) -> Iterator[Node]:
    if op.type == "VarHandleOp":
        yield graph_reader.read_op(op)
    for handle in op.outputs:
        for consumer in handle.consumers():
            if consumer.type in graph_reader.PASS_HANDLES_ON:
                yield from _nodes_on(consumer)
            elif "Dataset" not in consumer.type:  # Its functions run on the host, and read there.
                yield from _using(graph_reader.read_op(consumer), Ref.of(handle))


def _using(node: Node, handle: Ref) -> Iterator[Node]:
    """`node`, or those in its bodies that it passes `handle` to."""
    if node.op not in CONTROL_FLOW:
        yield node
        return
    operands = node.inputs[1:] if node.op in BRANCHES else node.inputs
    for body in node.all_bodies():
        for operand, argument in zip(operands, body.arguments, strict=True):
            for inner in body.nodes if operand == handle else ():
                if argument in inner.inputs:
                    yield from _using(inner, argument)


def _has_gpu_kernel(node: Node) -> bool:
    attrs = {each.name: each.default_value for each in definition_of(node.op).attr} | node.attrs
    return any(
        all(attrs[name].type in allowed for name, allowed in constraints.items())
        for constraints in _gpu_kernels(node.op)
    )


@functools.cache
def _gpu_kernels(op: str) -> list[dict[str, list[int]]]:
    """For each kernel, the dtypes that it takes, by attribute."""
    return [
        {each.name: list(each.allowed_values.list.type) for each in kernel.constraint}
        for kernel in tf_internals.kernels_of(op)
        if kernel.device_type in ("GPU", "DEFAULT")
    ]
