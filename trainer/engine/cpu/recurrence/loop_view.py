"""Looks at a `While` node's body, and gives the loop more variables."""

import collections
from collections.abc import Iterator

import tensorflow as tf

from tpu_trainer.engine.ir.collectives import holds_collective
from tpu_trainer.engine.ir.program import LOOPS, Node, Program, Ref
from tpu_trainer.engine.ir.resource_access import ALIASES


class LoopView:
    """What it says of the body is as of when it was made."""

    def __init__(self, node: Node) -> None:
        self.node = node
        (self.body,), (self.cond,) = node.bodies["body"], node.bodies["cond"]
        self.arguments = list(self.body.arguments)
        self.makers = {each.name: each for each in self.body.nodes}
        self.uses = collections.Counter(self.body.results)
        self.uses.update(
            r for each in self.body.nodes if each.op != "IdentityN" for r in each.inputs
        )
        # Half of what a TF1 loop's Switch became goes nowhere, and is no use of its input.
        for each in reversed([each for each in self.body.nodes if each.op == "IdentityN"]):
            self.uses.update(r for i, r in enumerate(each.inputs) if self.uses[Ref(each.name, i)])

    def source(self, ref: Ref) -> Ref:
        """The tensor that `ref` is, looking through identities."""
        while (maker := self.maker(ref)) and maker.op in ALIASES:
            ref = maker.inputs[ref.output]
        return ref

    def maker(self, ref: Ref) -> Node | None:
        return None if ref in self.body.arguments else self.makers[ref.node]

    def invariant(self, ref: Ref) -> Ref | None:
        """The tensor outside the loop that `ref` equals at every iteration, if there is one."""
        source = self.source(ref)
        if source not in self.body.arguments:
            return None
        index = self.arguments.index(source)
        return self.node.inputs[index] if self.source(self.body.results[index]) == source else None

    def add_variable(self, initial: Ref, dtype: tf.DType) -> Ref:
        """Adds a last variable, which the body passes on unchanged. Returns its name there."""
        # Not the name of `initial`: a nested loop may have this one's name, and the same helpers.
        argument = Ref(f"<added {len(self.node.inputs)}>")
        self.node.pass_into_bodies({argument: dtype}, shape=None)
        self.node.inputs[-1] = initial
        return argument


def loops_in(program: Program) -> Iterator[LoopView]:
    """Its own loops, except those that the replicas must go through together."""
    for node in program.nodes:
        if node.op in LOOPS and not holds_collective(node):
            yield LoopView(node)
