"""Transposes a loop's weights once, before the loop, where its matmuls are faster that way.

Which way is faster depends on the kernels:

- oneDNN's for AVX-512, and Eigen's, take about three times as long for a small batch if the weights
  are given with `transpose_b`. Every backward loop gives them so.
- oneDNN's for AVX2 take up to twice as long if the weights are not, and their rows are a multiple
  of 2 kB apart: such rows compete for the same few cache lines. An LSTM of 128 units, or a multiple
  of that, has them.
"""

import dataclasses

import tensorflow as tf

from tpu_trainer.bootstrap import kernels
from tpu_trainer.engine.cpu.recurrence.loop_view import LoopView, loops_in
from tpu_trainer.engine.ir.builder import Builder
from tpu_trainer.engine.ir.graph_reader import shape_in
from tpu_trainer.engine.ir.program import AttrValue, Node, Program, Ref
from tpu_trainer.engine.ir.resource_access import writes_through

ALIASING_WIDTH = 512
# What a TF1 loop writes to, and cannot be a variable under another name.
_SCRATCH = frozenset({"StackV2", "TensorArrayV3", "TensorArrayGradV3"})


def transpose_weights(program: Program, graph: tf.Graph) -> None:
    """Rewrites the loops of `program` itself, and not those in its bodies."""
    before = {loop.node.name: _hoist(program, loop, graph) for loop in loops_in(program)}
    program.replace_nodes(before, lambda node: [*before[node.name], node])


def _hoist(program: Program, loop: LoopView, graph: tf.Graph) -> list[Node]:
    """Returns the nodes that must come before the loop."""
    nodes, waits = Builder(f"{loop.node.name}/transposed"), program.predecessors(loop.node)
    reads_are_invariant = _writes_no_variable(program, loop.node)
    transposed: dict[Ref, Ref] = {}

    def passed_in(outer: Ref) -> Ref:
        if outer not in transposed:
            value = outer
            if loop.node.outputs[loop.node.inputs.index(outer)] == tf.resource:
                value = nodes.add("ReadVariableOp", outer, dtype=tf.float32)
                nodes.made[-1].after = waits  # So it sees what the loop would have seen.
            axes = nodes.constant([1, 0], tf.int32)
            value = nodes.add("Transpose", value, axes, T=tf.float32, Tperm=tf.int32)
            transposed[outer] = loop.add_variable(value, tf.float32)
        return transposed[outer]

    def on_transposed(node: Node) -> Node:
        if node.op != "MatMul" or node.outputs != [tf.float32]:
            return node
        rows, weights = node.inputs
        maker = loop.maker(loop.source(weights))
        is_read = maker is not None and maker.op == "ReadVariableOp" and reads_are_invariant
        outer = loop.invariant(maker.inputs[0] if maker and is_read else weights)
        if outer is None or not _is_faster_the_other_way(node, _width(program, graph, outer)):
            return node
        attrs = node.attrs | {"transpose_b": AttrValue(b=not _is_transposed(node))}
        after = [*node.after, *([] if weights in loop.body.arguments else [weights.node])]
        return dataclasses.replace(node, inputs=[rows, passed_in(outer)], attrs=attrs, after=after)

    loop.body.nodes = list(map(on_transposed, loop.body.nodes))
    return nodes.made


def _is_faster_the_other_way(matmul: Node, width: int | None) -> bool:
    if not kernels.are_onednn_avx2():
        return _is_transposed(matmul)
    return not _is_transposed(matmul) and width is not None and width % ALIASING_WIDTH == 0


def _width(program: Program, graph: tf.Graph, weights: Ref) -> int | None:
    spec = program.variables().get(weights)
    shape = tf.TensorShape(spec.shape) if spec else shape_in(graph, weights)
    return shape.as_list()[-1] if shape.rank == 2 else None


def _is_transposed(matmul: Node) -> bool:
    return bool(matmul.attrs.get("transpose_b", AttrValue()).b)


def _writes_no_variable(program: Program, loop: Node) -> bool:
    scratch = {node.name for node in program.nodes if node.op in _SCRATCH}
    return all(
        ref.node in scratch or not writes_through(loop, index)
        for index, ref in enumerate(loop.inputs)
        if loop.outputs[index] == tf.resource
    )
