"""Finds the names through which a program may end early, or carry on after an error.

They are matched by spelling alone, across its files. One too many only turns "will fail" into
"may fail".
"""

import ast
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

_EXITS = frozenset({"exit", "_exit", "quit", "SystemExit", "execl", "execv", "execve", "execvp"})
_SUPPRESSES = re.compile(r"suppress|raises|ignore|ExitStack|__exit__", re.IGNORECASE)


class Escapes(NamedTuple):
    exits: frozenset[str] = _EXITS
    context_managers: frozenset[str] = frozenset()  # The program's own, that may swallow an error.

    def may_exit(self, nodes: Iterable[ast.AST]) -> bool:
        """Whether the nodes, with parents before children, may end the program with status 0."""
        return not self.exits.isdisjoint(_names_but_failures(nodes))

    def may_suppress(self, manager: ast.AST) -> bool:
        names = _names_but_failures(ast.walk(manager))
        return any(name in self.context_managers or _SUPPRESSES.search(name) for name in names)


def of_program(trees: Mapping[str, ast.Module]) -> Escapes:
    """`trees` are its files, by path."""
    mentions: list[tuple[str, set[str]]] = []
    managers = set()
    for path, tree in trees.items():
        for name, nodes in _definitions(path, tree):
            names = set(_names_but_failures(nodes))
            mentions.append((name, names))
            has_handler = any(isinstance(each, ast.ExceptHandler) for each in nodes)
            has_exit = any(getattr(each, "name", "") == "__exit__" for each in nodes)
            if has_exit or "suppress" in names or (has_handler and "contextmanager" in names):
                managers.add(name)
    return Escapes(_spread(set(_EXITS), mentions), _spread(managers, mentions))


def _definitions(path: str, tree: ast.Module) -> Iterator[tuple[str, list[ast.AST]]]:
    """Each name, and the code that using it may run."""
    file = pathlib.Path(path)
    on_import = (
        each
        for each in tree.body
        if not isinstance(each, ast.FunctionDef | ast.ClassDef)
        and not (isinstance(each, ast.If) and "__name__" in ast.unparse(each.test))
    )
    module = file.parent.name if file.stem == "__init__" else file.stem
    yield f"import {module}", [node for each in on_import for node in ast.walk(each)]
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                yield node.name, list(ast.walk(node))
            case ast.alias(asname=str(name)):
                yield name, [ast.Name(node.name)]
            case ast.Assign():
                for name in filter(None, map(_name_of, node.targets)):
                    yield name, list(ast.walk(node.value))


def _spread(found: set[str], mentions: list[tuple[str, set[str]]]) -> frozenset[str]:
    while more := {name for name, names in mentions if not found.isdisjoint(names)} - found:
        found |= more
    return frozenset(found)


def _names_but_failures(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The names used, less the `exit` of `exit(1)`: the program fails either way."""
    failures = set()
    for node in nodes:
        if isinstance(node, ast.Call):
            is_failure = any(isinstance(each, ast.Constant) and each.value for each in node.args)
            if is_failure and _name_of(node.func) in ("exit", "_exit", "quit", "SystemExit"):
                failures.add(node.func)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            modules = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
            yield from (f"import {part}" for each in modules for part in each.split("."))
        elif isinstance(node, ast.Attribute) and (_name_of(node.value), node.attr) == (
            "app",
            "run",
        ):
            yield "exit"  # It never returns.
        elif node not in failures and (name := _name_of(node)):
            yield name


def _name_of(node: ast.AST) -> str:
    return getattr(node, "attr", "") or getattr(node, "id", "")
