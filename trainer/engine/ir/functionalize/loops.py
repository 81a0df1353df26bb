"""Turns each frame of TF1's loops into a `While`.

A loop variable goes Enter, Merge, Switch, and then either to Exit, or through the body and
NextIteration back to its Merge. An Enter with no Merge is a constant of the loop.
"""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping

from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.engine.ir.functionalize.functional import make_while
from tpu_trainer.engine.ir.program import Argument, Node, Program, Ref, make_node

_Frame = tuple[str, ...]  # The names of the loops around a node, outermost first.


def functionalize_loops(program: Program, finish_body: Callable[[Program], None]) -> None:
    """Leaves the nodes sorted. `finish_body` gets each new function, innermost first."""
    back_edges = _cut_back_edges(program)
    program.sort()
    frames = _frames(program)
    for ref in program.results:
        if ref not in program.arguments and frames.inside[ref.node]:
            raise UsageError(
                f"A tensor inside a while_loop has no one value to fetch; received {ref}. "
                "Return it from the loop's body."
            )
    members = collections.defaultdict(list)
    for node in program.nodes:
        members[frames.owner[node.name]].append(node)
    effects = set(program.effects)
    for frame in sorted(filter(None, members), key=len, reverse=True):
        loop = _Loop(frame[-1], members[frame], back_edges, effects, finish_body)
        if not effects.isdisjoint(node.name for node in members[frame]):
            effects.add(loop.node.name)
        members[frame[:-1]] += [loop.node, *loop.exits]

    # Keep each loop at its original position, which decides the order of side effects.
    places = {node.name: place for place, node in enumerate(program.nodes)}
    program.nodes = sorted(members[()], key=lambda node: places.get(node.name, len(places)))
    program.effects = [node.name for node in program.nodes if node.name in effects]
    program.sort()


def _cut_back_edges(program: Program) -> dict[str, Ref]:
    """Removes the loops' back edges. Returns each Merge's NextIteration input, by name."""
    nexts = {node.ref for node in program.nodes if node.op == "NextIteration"}
    back_edges = {}
    for node in program.nodes:
        for ref in nexts.intersection(node.inputs) if node.op == "Merge" else ():
            back_edges[node.name] = ref
            node.inputs.remove(ref)
    return back_edges


@dataclasses.dataclass
class _Frames:
    owner: dict[str, _Frame]  # Enter and Exit belong to the loop that they enter and leave.
    inside: dict[str, _Frame]  # The frame that a node's outputs are in.


def _frames(program: Program) -> _Frames:
    frames = _Frames({}, {})
    for node in program.nodes:
        frame = max((frames.inside[n] for n in program.predecessors(node)), key=len, default=())
        if node.op == "Enter":
            frame = (*frame, node.attrs["frame_name"].s.decode())
        frames.owner[node.name] = frame
        frames.inside[node.name] = frame[:-1] if node.op == "Exit" else frame
    return frames


class _Loop:
    """`node` is the `While`, and `exits` give its results their old names."""

    def __init__(
        self,
        name: str,
        members: list[Node],
        back_edges: Mapping[str, Ref],
        effects: set[str],
        finish_body: Callable[[Program], None],
    ) -> None:
        self._nodes = nodes = {node.name: node for node in members}
        self._effects = effects
        tests = [node for node in members if node.op == "LoopCond"]
        if len(tests) != 1:
            raise _not_a_while_loop(name)
        (self._test,) = tests
        merges = [node for node in members if node.name in back_edges]
        enters = [nodes[merge.inputs[0].node] for merge in merges]
        entered = {node.name for node in enters}
        constants = [n for n in members if n.op == "Enter" and n.name not in entered]
        self._arguments = {node.ref: Argument(node.outputs[0]) for node in (*merges, *constants)}
        self._structure = entered | {ref.node for ref in self._arguments}

        in_cond = self._ancestors([self._test.name])
        others = [n.name for n in members if n.op != "Exit" and n.name not in in_cond]
        cond = self._function(in_cond, [self._test.ref])
        body = self._function(
            self._ancestors(others),
            [*(back_edges[merge.name] for merge in merges), *(node.ref for node in constants)],
        )
        finish_body(cond)
        finish_body(body)

        entries = [*enters, *constants]
        self.node = make_while(f"{name}/loop", [node.inputs[0] for node in entries], cond, body)
        self.node.after = sorted({before for node in entries for before in node.after})
        self.node.attrs["parallel_iterations"] = entries[0].attrs["parallel_iterations"]
        self.exits = [self._exit(node) for node in members if node.op == "Exit"]

    def _is_loop_switch(self, node: Node) -> bool:
        return node.op == "Switch" and node.inputs[1] == self._test.ref

    def _as_in_a_function(self, node: Node) -> Node:
        """`node` without loop plumbing: a `While` runs its body only if the condition holds."""
        after = [name for name in node.after if name not in self._structure]
        if self._is_loop_switch(node):
            plain = make_node(node.name, "IdentityN", [node.inputs[0]] * 2, T=node.outputs)
        elif node.op in ("LoopCond", "NextIteration"):
            plain = make_node(node.name, "Identity", node.inputs, T=node.outputs[0])
        else:
            plain = node
        return dataclasses.replace(plain, inputs=list(plain.inputs), after=after)

    def _ancestors(self, names: Iterable[str]) -> set[str]:
        found, pending = set(), list(names)
        while pending:
            name = pending.pop()
            if name not in found and name not in self._structure:
                found.add(name)
                node = self._as_in_a_function(self._nodes[name])
                pending += [*(ref.node for ref in node.inputs), *node.after]
        return found

    def _function(self, names: set[str], results: list[Ref]) -> Program:
        nodes = [self._as_in_a_function(n) for n in self._nodes.values() if n.name in names]
        effects = [node.name for node in nodes if node.name in self._effects]
        function = Program(dict(self._arguments), nodes, results, effects)
        function.sort()
        return function

    def _exit(self, node: Node) -> Node:
        switch = self._nodes[node.inputs[0].node]
        while switch.op == "Identity":  # An optimizer gates a loop's gradients with these.
            switch = self._nodes[switch.inputs[0].node]
        if not self._is_loop_switch(switch) or switch.inputs[0] not in self._arguments:
            raise _not_a_while_loop(node.name)
        result = Ref(self.node.name, list(self._arguments).index(switch.inputs[0]))
        return make_node(node.name, "Identity", [result], T=node.outputs[0])


def _not_a_while_loop(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"A loop must have the form that tf.while_loop gives it; {name!r} is put together "
        "otherwise from Enter and Exit ops. Write it with tf.while_loop."
    )
