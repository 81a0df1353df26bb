"""Shrinks the chosen ops, inserting a slice or a pad wherever a part meets a whole tensor.

Each op keeps its name, so control dependencies and later passes still find it.
"""

import dataclasses
import functools

import tensorflow as tf

from tpu_trainer.engine.cpu.slice_pushdown import analysis, rules
from tpu_trainer.engine.cpu.slice_pushdown.facts import Facts
from tpu_trainer.engine.cpu.slice_pushdown.parts import Cut, Part
from tpu_trainer.engine.ir.builder import Builder
from tpu_trainer.engine.ir.program import Node, Program, Ref, Shape, make_node


def narrow(program: Program, graph: tf.Graph, least_elements: int) -> set[str]:
    """Pushes down slices of tensors with at least `least_elements`. Returns the nodes it shrank."""
    facts = Facts(program, graph)
    cuts = analysis.choose_cuts(program, facts, least_elements)
    if not cuts:
        return set()
    names = {node.name for node in program.nodes}
    program.replace_nodes(names, _Rewriter(program, facts, cuts).rewrite)
    return {name for name, cut in cuts.items() if cut.result}


class _Rewriter:
    def __init__(self, program: Program, facts: Facts, cuts: dict[str, Cut]) -> None:
        self._facts, self._cuts = facts, cuts
        self._dtypes = program.dtypes()
        self._arguments = program.arguments
        self._given = {Ref(name): cut.result for name, cut in cuts.items()}
        self._converted: dict[tuple[Ref, Part | None], Ref] = {}

    def rewrite(self, node: Node) -> list[Node]:
        nodes, cut = Builder(f"{node.name}/narrowed"), self._cuts.get(node.name)
        inputs = [
            self._convert(nodes, ref, cut.operand(number) if cut else None)
            for number, ref in enumerate(node.inputs)
        ]
        node = dataclasses.replace(node, inputs=inputs)
        if cut:
            node = self._shrink(nodes, node, cut)
        return [*nodes.made, node]

    def _shrink(self, nodes: Builder, node: Node, cut: Cut) -> Node:
        """Most ops infer their shape from their operands. The rest get a new shape input."""
        if node.op not in (*rules.RESHAPES, "StridedSlice", "StridedSliceGrad", "BroadcastTo"):
            attrs = {key: value for key, value in node.attrs.items() if key != "_output_shapes"}
            return dataclasses.replace(node, attrs=attrs)
        shape = self._facts.shape(node.ref)
        wanted = nodes.constant(cut.result.shape_in(shape) if cut.result else shape, tf.int32)
        settings = list(node.inputs)
        operand = settings.pop(-1 if node.op == "StridedSliceGrad" else 0)
        op, key = (node.op, "Tidx") if node.op == "BroadcastTo" else ("Reshape", "Tshape")
        shrunk = make_node(node.name, op, [operand, wanted], T=node.outputs[0], **{key: tf.int32})
        # A dropped shape input may be the only path to an assertion or an update, so keep it as a
        # control dependency.
        makers = {ref.node for ref in settings if ref not in self._arguments}
        return dataclasses.replace(shrunk, after=sorted({*node.after, *makers}), device=node.device)

    def _convert(self, nodes: Builder, ref: Ref, wanted: Part | None) -> Ref:
        given = self._given.get(ref)
        if given == wanted:
            return ref
        if (ref, wanted) not in self._converted:
            shape, dtype = self._facts.shape(ref), self._dtypes[ref]
            if wanted:
                converted = _sliced(nodes, self._convert(nodes, ref, None), wanted, shape, dtype)
            else:  # The consumer needs the whole tensor, which is zero outside this part.
                assert given
                converted = _padded(nodes, ref, given, shape, dtype)
            self._converted[ref, wanted] = converted
        return self._converted[ref, wanted]


def _sliced(nodes: Builder, whole: Ref, part: Part, shape: Shape, dtype: tf.DType) -> Ref:
    integers = functools.partial(nodes.constant, dtype=tf.int32)
    grouped = nodes.reshape(whole, (-1, part.length, part.inner), dtype)
    bounds = integers([0, part.position, 0]), integers([-1, 1, -1])
    piece = nodes.add("Slice", grouped, *bounds, T=dtype, Index=tf.int32)
    return nodes.reshape(piece, part.shape_in(shape), dtype)


def _padded(nodes: Builder, piece: Ref, part: Part, shape: Shape, dtype: tf.DType) -> Ref:
    around = part.position, part.length - 1 - part.position
    amounts = nodes.constant([(0, 0), around, (0, 0)], tf.int32)
    grouped = nodes.reshape(piece, (-1, 1, part.inner), dtype)
    padded = nodes.add("Pad", grouped, amounts, T=dtype, Tpaddings=tf.int32)
    return nodes.reshape(padded, shape, dtype)
