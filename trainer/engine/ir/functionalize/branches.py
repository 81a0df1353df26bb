"""Converts TF1's Switch and Merge ops to `If`s.

A TF1 branch has no boundary. A Switch leaves one output dead, any op with a dead input is dead too,
and a Merge is alive if any input is. So a summary or a loss can escape its branch, and make
everything that uses it conditional.

Here each node gets a guard: the condition under which it is alive. Adjacent nodes with the same
guard run in one `If`, whose other branch returns dummy values (fillers). A Merge picks its first
input whose guard holds.
"""

import collections
import dataclasses
import hashlib
from collections.abc import Callable, Collection, Sequence

import tensorflow as tf

from tpu_trainer.engine.ir.builder import Builder, make_filler
from tpu_trainer.engine.ir.functionalize.functional import make_if
from tpu_trainer.engine.ir.program import (
    Argument,
    AttrValue,
    Node,
    Program,
    Ref,
    make_constant,
    make_node,
)
from tpu_trainer.engine.ir.resource_access import ALIASES

# An attribute of fillers: the shape to fake, since XLA needs both branches to agree in shape.
STANDS_FOR_SHAPE = "_stands_for_shape"
# An attribute of the assertion that a result is alive. XLA would ignore that assertion.
CHECKS_RESULT = "_checks_result"

ShapeOf = Callable[[Ref], tf.TensorShape]
_Guard = frozenset[tuple[Ref, bool]]  # Predicates, and the value that each must have.
_ALWAYS: _Guard = frozenset()


def functionalize_branches(program: Program, shape_of: ShapeOf) -> None:
    """Takes a sorted program with no TF1 loops, and leaves it sorted."""
    if not any(node.op in ("Switch", "Merge", "ControlTrigger") for node in program.nodes):
        return
    schedule = _Schedule(program)
    for node in program.nodes:
        schedule.add(node)
    program.effects += [schedule.check_alive(ref) for ref in program.results if schedule.guard(ref)]
    program.nodes = [each.node for each in schedule.entries.values()]
    program.nodes = _Packer(program, schedule, shape_of).nodes()


@dataclasses.dataclass(frozen=True)
class _Entry:
    node: Node
    runs_if: _Guard  # Its guard, or `_ALWAYS` if it can safely run on fillers.
    level: int  # How often `runs_if` changes along the longest path to it.


class _Schedule:
    """Takes nodes in order, and works out under what condition, and how soon, each can run."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self.entries: dict[str, _Entry] = {}
        self._guards: dict[str, _Guard] = {}
        self._predicates: dict[str, Ref] = {}  # Of each Switch.
        self._tests: dict[_Guard, Ref] = {}
        self._dtypes = program.dtypes()
        self._resources: dict[Ref, Ref] = {}  # What each alias of a handle stands for.
        self._last_access: dict[Ref, str] = {}

    def guard(self, ref: Ref) -> _Guard:
        if ref in self._program.arguments:
            return _ALWAYS
        if ref.node in self._predicates:
            return self._guards[ref.node] | {(self._predicates[ref.node], bool(ref.output))}
        return self._guards[ref.node]

    def add(self, node: Node) -> None:
        guard = _ALWAYS.union(*map(self.guard, node.inputs), *(self._guards[n] for n in node.after))
        if node.op == "Merge":
            guard = self._add_merge(node)
        elif node.op == "ControlTrigger":
            guard = _ALWAYS
            self._enter(dataclasses.replace(node, op="NoOp"))
        elif node.op == "Switch":
            self._predicates[node.name] = self._behind_identities(node.inputs[1])
            both = make_node(node.name, "IdentityN", [node.inputs[0]] * 2, T=node.outputs)
            self._enter(dataclasses.replace(both, after=node.after))
        else:
            self._enter(node, _ALWAYS if self._only_passes_on(node) else guard)
        self._guards[node.name] = guard

    def test(self, guard: _Guard) -> Ref:
        """A boolean for whether `guard` holds. A dead predicate's own guard is part of it."""
        if guard not in self._tests:
            digest = hashlib.sha256(repr(sorted(guard)).encode()).hexdigest()[:12]
            nodes = Builder(f"guard_{digest}")
            holds = nodes.constant(True, tf.bool)
            for predicate, value in sorted(guard):
                term = predicate if value else nodes.add("LogicalNot", predicate)
                holds = nodes.add("LogicalAnd", holds, term)
            self._enter_all(nodes.made)
            self._tests[guard] = holds
        return self._tests[guard]

    def check_alive(self, result: Ref) -> str:
        nodes = Builder(f"{result.node}/is_alive_{result.output}")
        message = nodes.constant(
            f"{result} is wanted, but has no value: it comes from a branch of a cond that was not "
            "taken. Have both branches return it, and make summaries and losses outside the cond.",
            tf.string,
        )
        check = nodes.add("Assert", self.test(self.guard(result)), message, T=[tf.string])
        nodes.made[-1].attrs[CHECKS_RESULT] = AttrValue(s=str(result).encode())
        self._enter_all(nodes.made)
        return check.node

    def _add_merge(self, merge: Node) -> _Guard:
        """Its outputs are the input that is alive, and that input's number."""
        guards, dtype = list(map(self.guard, merge.inputs)), merge.outputs[0]
        *earlier, (index, value) = enumerate(merge.inputs)
        last = make_constant(f"{merge.name}/last", index, tf.int32)
        self._enter(last)
        chosen = [value, last.ref]
        for index, value in reversed(earlier):
            arguments = {ref: Argument(dtype) for ref in (value, chosen[0])}
            arguments[chosen[1]] = Argument(tf.int32)
            number = make_constant("number", index, tf.int32)
            pick = make_if(
                f"{merge.name}/pick_{index}",
                self.test(guards[index]),
                Program(dict(arguments), [number], [value, number.ref], []),
                Program(dict(arguments), [], chosen, []),
            )
            self._enter(pick)
            chosen = [Ref(pick.name, 0), Ref(pick.name, 1)]
        named = make_node(merge.name, "IdentityN", chosen, T=merge.outputs)
        self._enter(dataclasses.replace(named, after=merge.after))
        return self._any_of(guards, merge.name)

    def _any_of(self, guards: Sequence[_Guard], name: str) -> _Guard:
        shared = frozenset.intersection(*guards)
        rests = {guard - shared for guard in guards}
        singles = {term for rest in rests if len(rest) == 1 for term in rest}
        if _ALWAYS in rests or any((ref, not value) in singles for ref, value in singles):
            return shared
        nodes = Builder(f"{name}/any")
        holds = nodes.constant(False, tf.bool)
        for guard in guards:
            holds = nodes.add("LogicalOr", holds, self.test(guard))
        self._enter_all(nodes.made)
        return shared | {(holds, True)}

    def _behind_identities(self, ref: Ref) -> Ref:
        while ref not in self._program.arguments and self.entries[ref.node].node.op == "Identity":
            ref = self.entries[ref.node].node.inputs[0]
        return ref

    def _only_passes_on(self, node: Node) -> bool:
        """Whether `node` stays outside any `If`, so that constants and handles remain visible."""
        if node.op != "Identity":
            return node.op == "Const"
        before = self._program.predecessors(node)
        return node.outputs == [tf.resource] or not any(self.entries[n].runs_if for n in before)

    def _enter_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._enter(node)

    def _enter(self, node: Node, runs_if: _Guard = _ALWAYS) -> None:
        before = [*self._program.predecessors(node), *self._earlier_accesses(node)]
        before += [self.test(runs_if).node] if runs_if else []
        entries = [self.entries[name] for name in before]
        level = max((each.level + (each.runs_if != runs_if) for each in entries), default=0)
        self.entries[node.name] = _Entry(node, runs_if, level)

    def _earlier_accesses(self, node: Node) -> list[str]:
        """The ops on one resource keep their order, whichever `If`s they join."""
        earlier: list[str] = []
        for index, ref in enumerate(node.inputs):
            if self._dtypes.get(ref) != tf.resource:
                continue
            resource = self._resources.get(ref, ref)
            if node.op in ALIASES:
                self._resources[Ref(node.name, index)] = resource
            elif self._last_access.get(resource) != node.name:
                earlier += filter(None, [self._last_access.get(resource)])
                self._last_access[resource] = node.name
        return earlier


class _Packer:
    """Puts the nodes of one level and guard into an `If`."""

    def __init__(self, program: Program, schedule: _Schedule, shape_of: ShapeOf) -> None:
        self._program, self._schedule, self._shape_of = program, schedule, shape_of
        self._dtypes = program.dtypes()
        self._groups: dict[tuple[int, _Guard], list[Node]] = collections.defaultdict(list)
        for each in schedule.entries.values():
            self._groups[each.level, each.runs_if].append(each.node)
        # The tensors and nodes that are referred to from outside their own group.
        self._used = set(program.results)
        self._awaited = set(program.effects)
        for group in self._groups.values():
            names = {node.name for node in group}
            self._used.update(ref for n in group for ref in n.inputs if ref.node not in names)
            self._awaited.update(name for n in group for name in n.after if name not in names)

    def nodes(self) -> list[Node]:
        nodes = []
        for level, guard in sorted(self._groups, key=lambda key: key[0]):
            group = self._groups[level, guard]
            nodes += self._pack(group, guard, level) if guard else group
        return nodes

    def _pack(self, group: list[Node], guard: _Guard, level: int) -> list[Node]:
        names = {node.name for node in group}
        hidden = self._program.arguments
        inputs = dict.fromkeys(
            ref for node in group for ref in node.inputs if ref in hidden or ref.node not in names
        )
        constants = self._constants_among(inputs)
        arguments = {ref: Argument(self._dtypes[ref]) for ref in inputs if ref not in constants}
        outputs = [Ref(node.name, index) for node in group for index in range(len(node.outputs))]
        results = [ref for ref in outputs if ref in self._used and ref not in hidden]
        nodes = [dataclasses.replace(node, after=[]) for node in constants.values()]
        nodes += [dataclasses.replace(n, after=[a for a in n.after if a in names]) for n in group]
        awaited = [node.name for node in group if node.name in self._awaited]
        fillers = [self._filler(f"filler_{index}", ref) for index, ref in enumerate(results)]

        test = self._schedule.test(guard)
        branch = make_if(
            f"{test.node}/if_{level}",
            test,
            Program(dict(arguments), nodes, results, awaited),
            Program(dict(arguments), fillers, [node.ref for node in fillers], []),
        )
        waits = {name for node in group for name in node.after} - names
        branch.after = sorted(waits | {ref.node for ref in constants})
        found = {ref: Ref(branch.name, index) for index, ref in enumerate(results)}
        named = {*awaited, *(ref.node for ref in results)}
        return [branch, *(_stand_in(node, branch, found) for node in group if node.name in named)]

    def _constants_among(self, refs: Collection[Ref]) -> dict[Ref, Node]:
        """The constants among `refs`. A branch gets copies, so that they can still be folded."""
        entries, hidden = self._schedule.entries, self._program.arguments
        nodes = {ref: entries[ref.node].node for ref in refs if ref not in hidden}
        return {ref: node for ref, node in nodes.items() if node.op == "Const"}

    def _filler(self, name: str, ref: Ref) -> Node:
        filler, shape = make_filler(name, self._dtypes[ref]), self._shape_of(ref)
        if filler.op == "Const" and shape.is_fully_defined() and shape.rank:
            filler.attrs[STANDS_FOR_SHAPE] = AttrValue(shape=shape.as_proto())
        return filler


def _stand_in(node: Node, branch: Node, found: dict[Ref, Ref]) -> Node:
    """A node that keeps the name and the used outputs of one that has moved into `branch`."""
    refs = [Ref(node.name, index) for index in range(len(node.outputs))]
    used = [found[ref] for ref in refs if ref in found]
    if not used:
        return dataclasses.replace(make_node(node.name, "NoOp"), after=[branch.name])
    inputs = [found.get(ref, used[0]) for ref in refs]
    dtypes = [branch.outputs[ref.output] for ref in inputs]
    return make_node(node.name, "IdentityN", inputs, T=dtypes)
