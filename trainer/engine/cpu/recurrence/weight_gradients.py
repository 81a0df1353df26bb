"""Computes a recurrent weight's gradient in one matmul, after the backward loop.

Autodiff adds `transpose(x) @ g` to an accumulator at every time step, which writes the whole matrix
twice. Here the loop only collects each step's `x` and `g`. One of them must come off a stack that
the forward loop filled: memory then grew with time already. A loop that a program wrote to
accumulate gradients in constant memory is left alone.
"""

import dataclasses

import tensorflow as tf

from tpu_trainer.engine.cpu.recurrence.loop_view import LoopView, loops_in
from tpu_trainer.engine.ir.builder import Builder
from tpu_trainer.engine.ir.program import AttrValue, Node, Program, Ref, make_node
from tpu_trainer.engine.ir.resource_access import ALIASES

_ADDS = frozenset({"Add", "AddN", "AddV2"})
_POPS = frozenset({"StackPopV2", "TensorListPopBack"})


@dataclasses.dataclass
class _Accumulation:
    """The sum that updates a loop variable, taken apart."""

    add: Node
    matmuls: list[Node] = dataclasses.field(default_factory=list)
    others: list[Ref] = dataclasses.field(default_factory=list)  # The old value is one of them.
    between: list[Node] = dataclasses.field(default_factory=list)  # Inner sums, and identities.


def batch_weight_gradients(program: Program) -> None:
    """Rewrites the loops of `program` itself, and not those in its bodies."""
    for loop in list(loops_in(program)):
        name = loop.node.name
        before, after = Builder(f"{name}/collect"), Builder(f"{name}/batched")
        found = {Ref(name, i): _accumulation(loop, i) for i in range(len(loop.arguments))}
        totals = {}
        for result, accumulation in found.items():
            if accumulation and result not in program.results:
                _take_out_matmuls(loop.body, accumulation)
                parts = [_batched(loop, result, m, before, after) for m in accumulation.matmuls]
                totals[result] = after.add("AddN", result, *parts, N=len(parts) + 1, T=tf.float32)
        if totals:
            _splice(program, loop.node, before.made, after.made, totals)


def _accumulation(loop: LoopView, index: int) -> _Accumulation | None:
    """None unless loop variable `index` gains a weight's gradient, and nothing else reads it."""
    tested = list(loop.cond.arguments)[index]
    if loop.node.outputs[index] != tf.float32 or any(tested in n.inputs for n in loop.cond.nodes):
        return None
    _, end = _private_path(loop, loop.body.results[index])
    add = loop.maker(end) if end else None
    if add is None or add.op not in _ADDS:
        return None
    found, has_old_value = _Accumulation(add), False
    pending = list(add.inputs)
    while pending:
        operand = pending.pop(0)
        identities, end = _private_path(loop, operand)
        maker = loop.maker(end) if end and all(n.op == "Identity" for n in identities) else None
        if maker and maker.op == "AddN":  # Unlike the other adds, it never broadcasts.
            found.between += [*identities, maker]
            pending += maker.inputs
        elif maker and _is_a_weight_gradient(loop, maker):
            found.between += identities
            found.matmuls.append(maker)
        else:
            found.others.append(operand)
            has_old_value |= end == loop.arguments[index]
    return found if found.matmuls and has_old_value else None


def _private_path(loop: LoopView, ref: Ref) -> tuple[list[Node], Ref | None]:
    """The identities behind `ref`, and their source. That is None if others use any of them."""
    identities: list[Node] = []
    while loop.uses[ref] == 1:
        maker = loop.maker(ref)
        if maker is None or maker.op not in ALIASES:
            return identities, ref
        identities.append(maker)
        ref = maker.inputs[ref.output]
    return identities, None


def _is_a_weight_gradient(loop: LoopView, node: Node) -> bool:
    flags = [node.attrs.get(key, AttrValue()).b for key in ("transpose_a", "transpose_b")]
    makers = (loop.maker(loop.source(ref)) for ref in node.inputs)
    is_saved = any(each is not None and each.op in _POPS for each in makers)
    return node.op == "MatMul" and flags == [True, False] and is_saved


def _take_out_matmuls(body: Program, accumulation: _Accumulation) -> None:
    """Each dropped node leaves a `NoOp` under its name, for whatever waited for it."""
    add, others = accumulation.add, accumulation.others
    kept = make_node(add.name, "AddN", others, N=len(others), T=tf.float32)
    new = {add.name: dataclasses.replace(kept, after=body.predecessors(add))}
    for node in (*accumulation.between, *accumulation.matmuls):
        new[node.name] = Node(node.name, "NoOp", [], [], {}, after=body.predecessors(node))
    body.replace_nodes(new, lambda node: [new[node.name]])


def _batched(loop: LoopView, result: Ref, matmul: Node, before: Builder, after: Builder) -> Ref:
    """Collects the operands of `matmul`, and returns its sum over the iterations."""
    unknown, operands = before.constant(-1, tf.int32), []
    types = {"element_dtype": tf.float32, "shape_type": tf.int32}
    shape = after.add("Shape", result, T=tf.float32, out_type=tf.int32)
    for axis, operand in enumerate(matmul.inputs):
        empty = before.add("EmptyTensorList", unknown, unknown, **types)
        position, so_far = len(loop.node.inputs), loop.add_variable(empty, tf.variant)
        name = f"{matmul.name}/push_{axis}"
        push = make_node(name, "TensorListPushBack", [so_far, operand], element_dtype=tf.float32)
        loop.body.nodes.append(push)
        loop.body.results[position] = push.ref
        # The width is given so that a loop that never ran still yields a matrix.
        width = after.slice(shape, axis, 1, tf.int32)
        rows = after.join(after.constant([-1], tf.int32), width, tf.int32)
        arguments = Ref(result.node, position), rows, after.constant([], tf.int64)
        operands.append(after.add("TensorListConcatV2", *arguments, **types))
    return after.add("MatMul", *operands, T=tf.float32, transpose_a=AttrValue(b=True))


def _splice(
    program: Program, loop: Node, before: list[Node], after: list[Node], totals: dict[Ref, Ref]
) -> None:
    for node in program.nodes:
        node.inputs = [totals.get(ref, ref) for ref in node.inputs]
    program.replace_nodes({loop.name}, lambda node: [*before, node, *after])
