"""Reads what surrounds a line of a program: is it ready for an error, and is a name only declared?

A name that we lack must fail where the program has a fallback for that, and need not where it may
never be used.
"""

import ast
import builtins
import collections
import functools
import linecache
import types
import warnings
from collections.abc import Iterator

_PROBES = ("getattr", "hasattr")
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Guards:
    """Those of one file, by line number."""

    def __init__(self, tree: ast.Module) -> None:
        self._caught: dict[int, set[str]] = collections.defaultdict(set)
        self._declarations: set[int] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.Try):
                for line in _lines_run_by(node.body):
                    self._caught[line] |= _errors_with_fallbacks(node)
            elif _called_name(node) in _PROBES:
                for line in _lines_of(node):
                    self._caught[line].add("AttributeError")
            for part in _declarations_in(node):
                self._declarations.update(_lines_of(part))

    def catches(self, line: int, *errors: type[Exception]) -> bool:
        """Whether the program carries on some other way, if the line raises one of `errors`."""
        handled = (getattr(builtins, name, None) for name in self._caught.get(line, ()))
        return any(kind in error.__mro__ for kind in handled for error in errors)

    def declares(self, line: int) -> bool:
        """Whether it imports, or gives a base class, a default, a table's entry or a type."""
        return line in self._declarations


def of_frame(frame: types.FrameType) -> Guards:
    """Empty if the frame's source is not to be had."""
    return of_source("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))


@functools.lru_cache(maxsize=64)
def of_source(source: str) -> Guards:
    with warnings.catch_warnings(action="ignore"):
        try:
            return Guards(ast.parse(source))
        except (SyntaxError, ValueError):
            return Guards(ast.Module([], []))


def _errors_with_fallbacks(node: ast.Try) -> set[str]:
    only_imports = all(isinstance(each, ast.Import | ast.ImportFrom) for each in node.body)
    names = set()
    for handler in node.handlers:
        last = handler.body[-1]
        # Code for both versions imports `tf.contrib` so. An error would skip its later imports.
        shrugs = only_imports and isinstance(last, ast.Pass)
        if not shrugs and not isinstance(last, ast.Raise):
            kinds = ast.walk(handler.type or ast.Name("BaseException"))
            names |= {each.id for each in kinds if isinstance(each, ast.Name)}
    return names


def _declarations_in(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.Import | ast.ImportFrom | ast.Dict):
        yield node
    elif isinstance(node, ast.ClassDef):
        yield from node.bases
    elif isinstance(node, ast.arguments):
        yield from ast.iter_child_nodes(node)
    elif isinstance(node, ast.FunctionDef) and node.returns:
        yield node.returns
    elif _called_name(node) in ("isinstance", "issubclass"):
        yield node


def _lines_run_by(statements: list[ast.stmt]) -> set[int]:
    """A function that they define runs later, outside their `try`."""
    lines = {line for each in statements for line in _lines_of(each)}
    for node in (node for each in statements for node in ast.walk(each)):
        if isinstance(node, _FUNCTIONS):
            lines -= set(_lines_of(node)[1:])
    return lines


def _lines_of(node: ast.AST) -> range:
    return range(getattr(node, "lineno", 0), getattr(node, "end_lineno", 0) + 1)


def _called_name(node: ast.AST) -> str | None:
    return getattr(node.func, "id", None) if isinstance(node, ast.Call) else None
