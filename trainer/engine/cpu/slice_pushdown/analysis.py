"""Finds the ops that need to compute only one position, because the rest is unused or is zero."""

import collections

from tpu_trainer.engine.cpu.slice_pushdown import rules
from tpu_trainer.engine.cpu.slice_pushdown.facts import Facts
from tpu_trainer.engine.cpu.slice_pushdown.parts import Cut, Part
from tpu_trainer.engine.ir.program import Node, Program, Ref


def choose_cuts(program: Program, facts: Facts, least_elements: int) -> dict[str, Cut]:
    """The cut for each node, by name. Empty unless a matmul shrinks, which is what pays."""
    cuts = {}
    # The program's results are read whole by its caller.
    results = set(program.results)
    nodes = [node for node in program.nodes if node.outputs and node.ref not in results]
    for node in nodes:
        is_slice = node.op in ("StridedSlice", "StridedSliceGrad")
        if is_slice and (part := rules.part_sliced(facts, node, least_elements)):
            cuts[node.name] = Cut((part,), None) if node.op == "StridedSlice" else Cut((), part)
    if cuts:
        _follow_zeros(nodes, facts, cuts)
        _follow_readers(program, nodes, facts, cuts)
    return (
        cuts if any(node.op in rules.CONTRACTIONS and node.name in cuts for node in nodes) else {}
    )


def _follow_zeros(nodes: list[Node], facts: Facts, cuts: dict[str, Cut]) -> None:
    """Propagates forward from slice gradients, which are zero outside one position."""
    nonzero: dict[Ref, Part] = {}
    for node in nodes:
        cut = cuts.get(node.name) or _cut_around_zeros(node, facts, nonzero)
        if cut:
            cuts[node.name] = cut
            if cut.result:
                nonzero[node.ref] = cut.result


def _cut_around_zeros(node: Node, facts: Facts, nonzero: dict[Ref, Part]) -> Cut | None:
    def is_zero_outside(ref: Ref, part: Part | None) -> bool:
        return (part is not None and nonzero.get(ref) == part) or facts.is_zero(ref)

    for number, ref in enumerate(node.inputs):
        cut = rules.cut_through(facts, node, number, nonzero[ref]) if ref in nonzero else None
        if cut and any(
            all(is_zero_outside(node.inputs[each], cut.operands[each]) for each in operands)
            for operands in rules.zeroed_by(facts, node)
        ):
            return cut
    return None


def _follow_readers(
    program: Program, nodes: list[Node], facts: Facts, cuts: dict[str, Cut]
) -> None:
    """Propagates backward through each op whose consumers all read the same position."""
    readers = collections.defaultdict(list)
    for node in program.nodes:
        for number, ref in enumerate(node.inputs):
            readers[ref].append((node.name, number))
    for node in reversed(nodes):
        wanted = {cuts[name].operand(n) if name in cuts else None for name, n in readers[node.ref]}
        part = wanted.pop() if len(wanted) == 1 and node.name not in cuts else None
        if part and (cut := rules.cut_through(facts, node, rules.RESULT, part)):
            cuts[node.name] = cut
