"""Per-op rules: along which axes an op is independent, and which zero inputs give a zero output."""

import dataclasses
import math
from collections.abc import Callable, Hashable

import numpy as np

from tpu_trainer.engine.cpu.slice_pushdown.facts import Facts, UnknownError
from tpu_trainer.engine.cpu.slice_pushdown.parts import Cut, Part, stride
from tpu_trainer.engine.ir.program import MATMULS, Node, Shape

# Axis labels, as in an einsum: axes with the same label are sliced together, and a label missing
# from the result is summed over. None marks an axis that cannot be sliced.
Labels = tuple[Hashable | None, ...]

CONTRACTIONS = MATMULS | {"Einsum"}
RESHAPES = frozenset({"Reshape", "Squeeze", "ExpandDims"})
RESULT = -1  # Stands for the output where an operand index is expected.

# Sets of operand indices. The output is zero wherever every operand of one set is zero.
Zeroing = tuple[tuple[int, ...], ...]
_FIRST, _SECOND, _EITHER, _BOTH = ((0,),), ((1,),), ((0,), (1,)), ((0, 1),)

_ELEMENTWISE: dict[str, Zeroing] = {
    **dict.fromkeys((
        "Abs", "Elu", "Equal", "Erf", "Erfc", "Exp", "Floor", "Greater", "GreaterEqual",
        "LeakyRelu", "Less", "LessEqual", "Log", "Log1p", "LogicalAnd", "LogicalNot", "LogicalOr",
        "Maximum", "Minimum", "NotEqual", "OnesLike", "Pow", "Reciprocal", "Relu", "Relu6", "Rsqrt",
        "Sigmoid", "Sign", "Softplus", "Sqrt", "Square", "SquaredDifference", "Tanh", "ZerosLike",
    ), ()),
    **dict.fromkeys((
        "Cast", "DivNoNan", "EluGrad", "Identity", "LeakyReluGrad", "Neg", "RealDiv", "Relu6Grad",
        "ReluGrad", "SoftplusGrad", "StopGradient",
    ), _FIRST),
    **dict.fromkeys((
        "ReciprocalGrad", "RsqrtGrad", "SigmoidGrad", "SqrtGrad", "TanhGrad",
    ), _SECOND),
    **dict.fromkeys(("Add", "AddV2", "BiasAdd", "Sub"), _BOTH),
    **dict.fromkeys(("Select", "SelectV2"), ((1, 2),)),
    "Mul": _EITHER,
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Rule:
    # One per operand, then one for the result. Further inputs, such as axes, are never sliced.
    labels: tuple[Labels, ...]
    zeroed_by: Zeroing = _FIRST


def cut_through(facts: Facts, node: Node, number: int, part: Part) -> Cut | None:
    """How to cut `node`, given `part` of operand `number` (or RESULT). None if it cannot be."""
    try:
        if node.op in RESHAPES:
            shapes = [facts.shape(node.inputs[0]), facts.shape(node.ref)]
            fits = number in (0, RESULT) and None not in map(part.axis_in, shapes)
            return Cut((part,), part) if fits else None
        labels = _rule(facts, node).labels
        shapes = [facts.shape(ref) for ref in (*node.inputs[: len(labels) - 1], node.ref)]
    except UnknownError:
        return None
    axis = part.axis_in(shapes[number]) if number < len(labels) - 1 else None
    if axis is None or (label := labels[number][axis]) is None:
        return None
    within = part.inner // stride(shapes[number], axis)
    *operands, result = (
        part._replace(inner=within * stride(shape, own.index(label))) if label in own else None
        for own, shape in zip(labels, shapes, strict=True)
    )
    return Cut(tuple(operands), result)


def zeroed_by(facts: Facts, node: Node) -> Zeroing:
    """Which zero operands make `node`'s output zero. `node` must be one that can be cut."""
    return _FIRST if node.op in RESHAPES else _rule(facts, node).zeroed_by


def part_sliced(facts: Facts, node: Node, least_elements: int) -> Part | None:
    """The one position that a StridedSlice reads, or that its gradient fills."""
    is_gradient = node.op == "StridedSliceGrad"
    whole, piece = (node.ref, node.inputs[4]) if is_gradient else (node.inputs[0], node.ref)
    try:
        shape, size = facts.shape(whole), math.prod(facts.shape(piece))
        begin, end, steps = (facts.value(ref) for ref in node.inputs[1:4])
    except UnknownError:
        return None
    if math.prod(shape) < least_elements or (steps != 1).any():
        return None

    def subscript(place: int) -> object:
        def has(mask: str) -> bool:
            return bool(node.attrs[f"{mask}_mask"].i >> place & 1)

        if has("ellipsis") or has("new_axis"):
            return ... if has("ellipsis") else None
        if has("shrink_axis"):
            return begin[place]
        return slice(None if has("begin") else begin[place], None if has("end") else end[place])

    subscripts = tuple(map(subscript, range(len(begin))))
    for axis, positions in enumerate(np.indices(shape, sparse=True)):
        if shape[axis] > 1 and size * shape[axis] == math.prod(shape):
            picked = np.broadcast_to(positions, shape)[subscripts]  # type: ignore[index]
            if picked.min() == picked.max():
                return Part(shape[axis], stride(shape, axis), int(picked.min()))
    return None


def _rule(facts: Facts, node: Node) -> Rule:
    make, layout = _RULES.get(node.op), node.attrs.get("data_format")
    if make is None or (layout is not None and layout.s != b"NHWC"):
        raise UnknownError(node.name)
    return make(facts, node)


def _broadcast(shape: Shape, to: Shape) -> Labels:
    return tuple(axis if shape[axis] == to[axis] else None for axis in range(-len(shape), 0))


def _elementwise(facts: Facts, node: Node) -> Rule:
    shapes = [facts.shape(ref) for ref in (*node.inputs, node.ref)]
    if node.op == "Select" and len(set(shapes)) > 1:  # It broadcasts from the other end.
        raise UnknownError(node.name)
    labels = tuple(_broadcast(shape, shapes[-1]) for shape in shapes)
    all_of_them = (tuple(range(len(node.inputs))),)
    return Rule(labels, all_of_them if node.op == "AddN" else _ELEMENTWISE[node.op])


def _repetition(facts: Facts, node: Node) -> Rule:
    source, result = facts.shape(node.inputs[0]), facts.shape(node.ref)
    kept = _broadcast(source, result)
    return Rule((kept, (None,) * (len(result) - len(source)) + kept))


def _matmul(facts: Facts, node: Node) -> Rule:
    flips = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    batch = facts.shape(node.ref)[:-2]
    operands = [
        (*_broadcast(facts.shape(ref)[:-2], batch), *(sides[::-1] if node.attrs[flip].b else sides))
        for ref, flip, sides in zip(node.inputs, flips, ("ik", "kj"), strict=True)
    ]
    return Rule((*operands, (*_broadcast(batch, batch), *"ij")), _EITHER)


def _einsum(facts: Facts, node: Node) -> Rule:
    terms = node.attrs["equation"].s.decode().replace("->", ",").split(",")
    if any(len(set(term)) < len(term) for term in terms):  # A diagonal, or an ellipsis.
        raise UnknownError(node.name)
    return Rule(tuple(map(tuple, terms)), _EITHER[: len(node.inputs)])


def _transpose(facts: Facts, node: Node) -> Rule:
    order = facts.value(node.inputs[1])
    return Rule((tuple(range(len(order))), tuple((order % len(order)).tolist())))


def _reduction(facts: Facts, node: Node) -> Rule:
    axes = range(len(facts.shape(node.inputs[0])))
    reduced = {axis % len(axes) for axis in facts.value(node.inputs[1]).reshape(-1).tolist()}
    others = tuple(None if axis in reduced else axis for axis in axes)
    result = others if node.attrs["keep_dims"].b else tuple(a for a in axes if a not in reduced)
    return Rule((tuple(axes) if node.op == "Sum" else others, result))


def _bias_gradient(facts: Facts, node: Node) -> Rule:
    axes = tuple(range(len(facts.shape(node.inputs[0]))))
    return Rule((axes, axes[-1:]))


def _softmax(facts: Facts, node: Node) -> Rule:
    labels = (*range(len(facts.shape(node.ref)) - 1), None)
    return Rule((labels, labels), ())


_RULES: dict[str, Callable[[Facts, Node], Rule]] = {
    **dict.fromkeys(MATMULS, _matmul),
    **dict.fromkeys((*_ELEMENTWISE, "AddN"), _elementwise),
    **dict.fromkeys(("BroadcastTo", "Tile"), _repetition),
    **dict.fromkeys(("Mean", "Sum"), _reduction),
    "BiasAddGrad": _bias_gradient,
    "Einsum": _einsum,
    "Softmax": _softmax,
    "Transpose": _transpose,
}
