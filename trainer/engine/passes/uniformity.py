"""Finds what is the same on every replica, so that those on one device can share it.

A tensor is uniform if it comes only from constants, uniform variables and all-reduces over all the
replicas. A variable is uniform if every write to it is. For the usual step those are the weights,
the optimizer's slots and the whole update, but not batch norm's statistics.
"""

from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from tpu_trainer.engine.ir.collectives import OPS, Collective, holds_collective
from tpu_trainer.engine.ir.program import BRANCHES, CONTROL_FLOW, LOOPS, Node, Program, Ref
from tpu_trainer.engine.ir.resource_access import ALIASES, writes_through

# They are stateful only so that they are not pruned.
_CHECKS = frozenset({"Assert", "CheckNumerics", "CheckNumericsV2"})


def mark_uniform(
    program: Program,
    collectives: Mapping[int, Collective],
    varying: Collection[Ref],
    separate: Collection[Ref],
) -> set[Ref]:
    """Sets `runs_once` on an ordered program's nodes. Returns the variables that are not uniform.

    Args:
        collectives: From `read_collectives`.
        varying: The arguments that differ between replicas.
        separate: The handles of variables that are known not to be uniform.
    """
    analysis = _Analysis(collectives, set(separate))
    variables = {ref: ref for ref in program.variables()}
    while True:  # Each variable that turns out to vary may make others vary.
        known = len(analysis.separate)
        analysis.visit(program, set(varying), dict(variables))
        if len(analysis.separate) == known:
            return analysis.separate


class _Analysis:
    def __init__(self, collectives: Mapping[int, Collective], separate: set[Ref]) -> None:
        self._collectives = collectives
        self.separate = separate

    def visit(self, program: Program, varying: set[Ref], variables: dict[Ref, Ref]) -> list[bool]:
        """Returns whether each result varies. `variables` maps handles to the step's own."""
        dtypes = program.dtypes()

        def varies(ref: Ref) -> bool:
            if dtypes[ref] == tf.resource:  # We know nothing of what a table or a queue holds.
                return ref not in variables or variables[ref] in self.separate
            return ref in varying

        for node in program.nodes:
            handles = [variables.get(ref) for ref in node.inputs]
            if node.op in ALIASES or node.op in LOOPS:
                variables |= {Ref(node.name, i): each for i, each in enumerate(handles) if each}
            elif tf.resource in node.outputs:  # A handle could leave it under another name.
                self.separate.update(filter(None, handles))

            inputs = list(map(varies, node.inputs))
            if node.op in OPS:
                outputs = [not self._collectives[id(node)].is_the_same_for_all]
            elif node.op in CONTROL_FLOW and holds_collective(node):
                outputs = self._visit_block(node, inputs, handles)
            else:
                node.runs_once = not any(inputs) and _repeats_itself(node)
                outputs = [not node.runs_once] * len(node.outputs)
                self.separate.update(
                    handle
                    for index, handle in enumerate(handles)
                    if handle and not node.runs_once and writes_through(node, index)
                )
            varying.update(Ref(node.name, i) for i, differs in enumerate(outputs) if differs)
        return list(map(varies, program.results))

    def _visit_block(
        self, node: Node, inputs: Sequence[bool], handles: Sequence[Ref | None]
    ) -> list[bool]:
        """The replicas go through such a node together, so its predicate adds no difference."""
        if node.op in BRANCHES:
            inputs, handles = inputs[1:], handles[1:]

        def visit(body: Program) -> list[bool]:
            varying = {ref for ref, differs in zip(body.arguments, inputs, strict=True) if differs}
            variables = {ref: h for ref, h in zip(body.arguments, handles, strict=True) if h}
            return self.visit(body, varying, variables)

        if node.op not in LOOPS:
            return list(map(any, zip(*map(visit, node.all_bodies()), strict=True)))
        body, condition = node.all_bodies()
        while (merged := list(map(any, zip(inputs, visit(body), strict=True)))) != inputs:
            inputs = merged
        visit(condition)
        return merged


def _repeats_itself(node: Node) -> bool:
    """Whether its results and its effects depend only on its inputs and their variables."""
    inner = (each for body in node.all_bodies() for each in body.walk())
    return all(
        each.op in CONTROL_FLOW | _CHECKS
        or "Variable" in each.op
        or each.op.startswith(("ResourceApply", "ResourceSparse", "ResourceGather"))
        or each.op.startswith(("ResourceScatter", "ResourceStridedSlice"))
        or not (each.is_stateful or "PyFunc" in each.op)
        for each in (node, *inner)
    )
