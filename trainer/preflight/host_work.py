"""Removes the ops marked for outside compilation from a TPU core's program."""

import functools
from collections.abc import Callable, Mapping

import tensorflow as tf

from tpu_trainer.engine.ir.program import Argument, AttrValue, Node, Program, Ref, make_node
from tpu_trainer.engine.passes.outside_compilation import MARK
from tpu_trainer.preflight.obstacles import ObstacleError, op_of

_Shapes = Mapping[tuple[str, Ref], tf.TensorShape]  # By function and tensor.


def leave_out(program: Program, graph: tf.Graph) -> None:
    """Values from the host become arguments, and values sent to it become results."""
    dtypes, on_host = program.dtypes(), _remove_marked(program)
    sent = (ref for node in on_host.values() for ref in node.inputs)
    results = (*program.results, *(ref for ref in sent if dtypes[ref] != tf.string))
    program.results = [
        ref
        for ref in dict.fromkeys(results)
        if ref.node not in on_host and ref not in program.arguments
    ]
    used = dict.fromkeys(ref for node in program.nodes for ref in node.inputs)
    program.arguments = {
        ref: program.arguments.get(ref, Argument(dtypes[ref]))
        for ref in used
        if ref in program.arguments or ref.node in on_host
    }
    shapes = functools.cache(lambda: _shapes_in_functions(graph))
    for node in program.nodes:
        _leave_out_of_bodies(node, shapes, functools.partial(op_of, node, graph))


def _leave_out_of_bodies(
    node: Node, shapes: Callable[[], _Shapes], culprit: Callable[[], tf.Operation | None]
) -> None:
    """A body's signature is fixed, so there an opaque value replaces what the host sends."""
    for key, bodies in node.bodies.items():
        attr = node.attrs[key]
        for function, body in zip(attr.list.func or [attr.func], bodies, strict=True):
            dtypes, on_host = body.dtypes(), _remove_marked(body)
            sent = (ref for each in on_host.values() for ref in each.inputs)
            body.effects += [
                ref.node
                for ref in sent
                if ref.node not in on_host and ref not in body.arguments and dtypes[ref].is_numeric
            ]
            used = [*(ref for each in body.nodes for ref in each.inputs), *body.results]
            stand_ins = {}
            for ref in dict.fromkeys(ref for ref in used if ref.node in on_host):
                shape = shapes().get((function.name, ref), tf.TensorShape(None))
                made = _stand_in(on_host[ref.node], ref, shape, culprit)
                body.nodes[:0], stand_ins[ref] = made, made[-1].ref
            body.results = [stand_ins.get(ref, ref) for ref in body.results]
            for each in body.nodes:
                each.inputs = [stand_ins.get(ref, ref) for ref in each.inputs]
                _leave_out_of_bodies(each, shapes, culprit)


def _remove_marked(program: Program) -> dict[str, Node]:
    on_host = {node.name: node for node in program.nodes if MARK in node.attrs}
    program.nodes = [node for node in program.nodes if node.name not in on_host]
    for node in program.nodes:
        node.after = [name for name in node.after if name not in on_host]
    program.effects = [name for name in program.effects if name not in on_host]
    return on_host


def _stand_in(
    source: Node, ref: Ref, shape: tf.TensorShape, culprit: Callable[[], tf.Operation | None]
) -> list[Node]:
    dtype = source.outputs[ref.output]
    if not (dtype.is_numeric or dtype.is_bool) or not shape.is_fully_defined():
        raise ObstacleError(
            f"Its {source.op} runs on the host, which can send the TPU only numbers of a fixed "
            f"shape; it sends {dtype.name} of shape {shape}. Call tf.ensure_shape on the host, or "
            "move what uses it there too.",
            culprit(),
        )
    name = f"{ref.node}/from_host_{ref.output}"
    blank = tf.make_tensor_proto(dtype.as_numpy_dtype(0), dtype, shape)
    zeros = make_node(f"{name}/zeros", "Const", dtype=dtype, value=AttrValue(tensor=blank))
    return [zeros, make_node(name, "XlaOptimizationBarrier", [zeros.ref], T=[dtype])]


def _shapes_in_functions(graph: tf.Graph) -> _Shapes:
    return {
        (function.signature.name, Ref(node.name, index)): tf.TensorShape(shape)
        for function in graph.as_graph_def(add_shapes=True).library.function
        for node in function.node_def
        for index, shape in enumerate(node.attr["_output_shapes"].list.shape)
    }
