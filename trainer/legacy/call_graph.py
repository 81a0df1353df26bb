"""Finds the code that a script is sure to reach, by following its unconditional calls.

A call is followed only if its name can mean just one thing. Whatever is in doubt is left out.
"""

import ast
import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tpu_trainer.legacy import control_flow, escapes, import_graph
from tpu_trainer.legacy.control_flow import Function
from tpu_trainer.legacy.import_graph import Import, ImportGraph, module_name, tree_of
from tpu_trainer.legacy.scanner import Span, span_of

_ESTIMATORS = ("Estimator", "Classifier", "Regressor", "model_to_estimator")  # How names end.
# Any other decorator may replace what it is given.
_PLAIN_DECORATORS = {"add_arg_scope", "classmethod", "dataclass", "function", "staticmethod"}
_MOST_HOPS = 20  # Names may be defined in a circle.


@dataclasses.dataclass(frozen=True)
class _Scope:
    """A module, function or class. It is also the value of a name that means one."""

    path: str
    node: ast.Module | ast.ClassDef | Function
    parent: "_Scope | None" = None
    instance_of: "_Scope | None" = None  # For a method, the class of its `self`.

    @property
    def body(self) -> Sequence[ast.AST]:
        return [self.node.body] if isinstance(self.node, ast.Lambda) else self.node.body


class _Instance(NamedTuple):
    of: _Scope


class _Module(NamedTuple):
    name: str
    importer: str


class _Holder(NamedTuple):
    """An Estimator or a TrainSpec, which calls nothing until it is used."""

    function: "_Value"


_Value = _Scope | _Instance | _Module | _Holder | None


class CallGraph:
    """What is sure to run, unless the program fails first.

    Attributes:
        imports: All the files that may be imported.
        files: Those that are sure to be imported.
        reached: Each piece of code, by its file and span.
        reached_after_imports: Those of them that run while no module is being imported.
    """

    def __init__(self, imports: ImportGraph) -> None:
        self.imports = imports
        trees = {file: tree_of(file) for file in imports.files}
        self._escapes = escapes.of_program(trees)
        self._replaced = {name for tree in trees.values() for name in _set_from_outside(tree)}
        self.files: set[str] = set()
        self.reached: set[tuple[str, Span]] = set()
        self.reached_after_imports: set[tuple[str, Span]] = set()
        pending, seen = [(_module_scope(imports.script), False)], set()
        while pending:
            if (visit := pending.pop()) not in seen:
                seen.add(visit)
                pending += self._visit(*visit)

    def _visit(self, scope: _Scope, is_importing: bool) -> Iterator[tuple[_Scope, bool]]:
        self.files.add(scope.path)
        is_main = scope.path == self.imports.script and not is_importing
        for node in control_flow.always_run(scope.body, is_main, self._escapes):
            if isinstance(node, ast.stmt | ast.expr):
                self.reached.add((scope.path, span_of(node)))
                if not is_importing:
                    self.reached_after_imports.add((scope.path, span_of(node)))
            if isinstance(node, Import):
                files = self.imports.run_by(node, scope.path)
                yield from ((_module_scope(file), True) for file in files)
            elif isinstance(node, ast.Call):
                yield from ((each, is_importing) for each in self._run_by(node, scope))

    def _run_by(self, call: ast.Call, scope: _Scope) -> Iterator[_Scope]:
        callee = self._value(call.func, scope)
        is_own = isinstance(callee, _Scope | _Instance)
        values = [callee] if is_own else self._called_back_by(call, scope)
        for value in values:
            if isinstance(value, _Instance):
                value = self._member(value, "__call__", 0)
            elif isinstance(value, _Scope) and isinstance(value.node, ast.ClassDef):
                value = self._member(_Instance(value), "__init__", 0)
            if isinstance(value, _Scope) and _runs_when_called(value):
                yield value

    def _called_back_by(self, call: ast.Call, scope: _Scope) -> list[_Value]:
        """The program's functions that a call into TensorFlow or Abseil is sure to call."""
        match call.func:
            case ast.Attribute(attr="run") if ast.unparse(call.func).endswith("app.run"):
                return [self._value(_argument(call, 0, "main") or ast.Name("main"), scope)]
            case ast.Attribute(attr="train" | "evaluate"):
                if isinstance(estimator := self._value(call.func.value, scope), _Holder):
                    return [estimator.function, self._value(_argument(call, 0, "input_fn"), scope)]
            case _ if control_flow.called_name(call) == "train_and_evaluate":
                # Not the EvalSpec: in a cluster, only the evaluator uses it.
                given = _argument(call, 0, "estimator"), _argument(call, 1, "train_spec")
                values = (self._value(each, scope) for each in given)
                return [each.function for each in values if isinstance(each, _Holder)]
        return []

    def _value(self, node: ast.AST | None, scope: _Scope, hops: int = 0) -> _Value:
        if hops > _MOST_HOPS:
            return None
        match node:
            case ast.Name():
                return self._look_up(node.id, scope, hops + 1)
            case ast.Attribute():
                return self._member(self._value(node.value, scope, hops + 1), node.attr, hops + 1)
            case ast.Lambda():
                return _Scope(scope.path, node, scope)
            case ast.Call() if control_flow.called_name(node) == "partial" and node.args:
                return self._value(node.args[0], scope, hops + 1)
            case ast.Call():
                callee, name = (
                    self._value(node.func, scope, hops + 1),
                    control_flow.called_name(node),
                )
                if isinstance(callee, _Module) and name.endswith((*_ESTIMATORS, "TrainSpec")):
                    given = _argument(node, 0, "input_fn" if name == "TrainSpec" else "model_fn")
                    return _Holder(self._value(given, scope, hops + 1))
                return self._result_of(callee, hops + 1)
        return None

    def _result_of(self, callee: _Value, hops: int) -> _Value:
        if not isinstance(callee, _Scope):
            return None
        if isinstance(callee.node, ast.ClassDef):
            return _Instance(callee)
        nodes = control_flow.in_same_scope(callee.body)
        results = [each.value for each in nodes if isinstance(each, ast.Return)]
        return self._value(results[0], callee, hops) if len(results) == 1 and results[0] else None

    def _look_up(self, name: str, scope: _Scope, hops: int) -> _Value:
        bindings = _bindings(scope.node).get(name)
        if not bindings:
            outer = scope.parent
            while outer and isinstance(outer.node, ast.ClassDef):  # Methods cannot see into it.
                outer = outer.parent
            return outer and self._look_up(name, outer, hops)
        match bindings:
            case [ast.FunctionDef() | ast.ClassDef() as definition]:
                names = (ast.unparse(each).partition("(")[0] for each in definition.decorator_list)
                if all(name.rpartition(".")[2] in _PLAIN_DECORATORS for name in names):
                    return _Scope(scope.path, definition, scope)
            case [ast.arg(arg="self")] if scope.instance_of:
                return _Instance(scope.instance_of)
            case [ast.Assign() as assignment]:
                return self._value(assignment.value, scope, hops)
            case [ast.Import(names=[alias]), *_] if all(
                isinstance(b, ast.Import) for b in bindings
            ):
                is_plain = not any(each.names[0].asname for each in bindings)  # type: ignore[attr-defined]
                if is_plain or len(bindings) == 1:
                    return _Module(name if is_plain else alias.name, scope.path)
            case [ast.ImportFrom(names=[alias]) as statement]:
                return self._member(_Module(module_name(statement), scope.path), alias.name, hops)
        return None

    def _member(self, owner: _Value, name: str, hops: int) -> _Value:
        if hops > _MOST_HOPS or owner is None or name in self._replaced:
            return None
        if isinstance(owner, _Module):
            inner = owner.name + ("" if owner.name.endswith(".") else ".") + name
            file = self.imports.file_of(owner.name, owner.importer)
            is_module = self.imports.file_of(inner, owner.importer)
            if file and not is_module and name in _bindings(import_graph.tree_of(file)):
                return self._look_up(name, _module_scope(file), hops + 1)
            return _Module(inner, owner.importer)
        kind = owner.of if isinstance(owner, _Instance) else owner
        method = self._method(kind, name, hops)
        if isinstance(method, _Scope) and isinstance(owner, _Instance):
            return dataclasses.replace(method, instance_of=owner.of)
        return method

    def _method(self, kind: _Value, name: str, hops: int) -> _Value:
        if not isinstance(kind, _Scope) or not isinstance(kind.node, ast.ClassDef):
            return None
        if name in _bindings(kind.node):
            return self._look_up(name, kind, hops + 1)
        if len(kind.node.bases) != 1 or kind.parent is None:
            return None
        return self._method(self._value(kind.node.bases[0], kind.parent, hops + 1), name, hops + 1)


def _module_scope(path: str) -> _Scope:
    return _Scope(path, tree_of(path))


def _argument(call: ast.Call, index: int, keyword: str) -> ast.expr | None:
    named = (each.value for each in call.keywords if each.arg == keyword)
    return call.args[index] if index < len(call.args) else next(named, None)


def _set_from_outside(tree: ast.Module) -> Iterator[str]:
    """The attributes that it assigns, which may hide a method or a module's function."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ctx=ast.Store()):
                yield node.attr
            case ast.Call(func=ast.Name(id="setattr"), args=[_, ast.Constant(value=str(name)), _]):
                yield name


def _runs_when_called(scope: _Scope) -> bool:
    nodes = control_flow.in_same_scope(scope.body)
    is_generator = any(isinstance(each, ast.Yield | ast.YieldFrom) for each in nodes)
    return isinstance(scope.node, ast.FunctionDef | ast.Lambda) and not is_generator


@functools.cache
def _bindings(owner: ast.Module | ast.ClassDef | Function) -> dict[str, list[ast.AST]]:
    """What gives each of a scope's names a value. An import is cut down to that one name."""
    body = [owner.body] if isinstance(owner, ast.Lambda) else owner.body
    nodes = list(control_flow.in_same_scope([*body, *filter(None, [getattr(owner, "args", None)])]))
    assignments = {
        target: node for node in nodes if isinstance(node, ast.Assign) for target in node.targets
    }
    found: dict[str, list[ast.AST]] = collections.defaultdict(list)
    for node in nodes:
        match node:
            case ast.Name(ctx=ast.Store()):
                found[node.id].append(assignments.get(node, node))
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                found[node.name].append(node)
            case ast.arg():
                found[node.arg].append(node)
            case ast.Import():
                for each in node.names:
                    found[each.asname or each.name.partition(".")[0]].append(ast.Import([each]))
            case ast.ImportFrom():
                for each in node.names:
                    alone = ast.ImportFrom(node.module, [each], node.level)
                    found[each.asname or each.name].append(alone)
    for node in ast.walk(owner):
        if isinstance(node, ast.Global | ast.Nonlocal):  # An inner function may bind them again.
            for name in found.keys() & node.names:
                found[name].append(node)
    return dict(found)
