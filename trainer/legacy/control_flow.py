"""Finds the parts of a block of code that run whenever the block does."""

import ast
from collections.abc import Iterator, Sequence

from tpu_trainer.legacy.escapes import Escapes

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def always_run(
    block: Sequence[ast.AST], is_main: bool = False, escapes: Escapes | None = None
) -> Iterator[ast.AST]:
    """Its statements and expressions, less any that a condition, a loop or a `try` governs.

    `is_main` says whether `__name__` is "__main__" there.
    """
    escapes = escapes or Escapes()
    pending = _until_it_may_leave(block, escapes)
    while pending:
        node = pending.pop()
        yield node
        pending += _parts_always_run(node, is_main, escapes)


def in_same_scope(block: Sequence[ast.AST]) -> Iterator[ast.AST]:
    """Every node of the block, but none within a function or class that it defines."""
    pending = list(block)
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, Function | ast.ClassDef):
            pending += ast.iter_child_nodes(node)


def is_main_guard(node: ast.AST) -> bool:
    tests = ("__name__ == '__main__'", "'__main__' == __name__")
    return (
        isinstance(node, ast.If)
        and isinstance(node.test, ast.Compare)
        and (ast.unparse(node.test) in tests)
    )


def called_name(call: ast.Call) -> str:
    """The last part of it: "run" for `tf.app.run()`."""
    return getattr(call.func, "attr", "") or getattr(call.func, "id", "")


def _parts_always_run(node: ast.AST, is_main: bool, escapes: Escapes) -> list[ast.AST]:
    match node:
        case ast.If() if is_main and is_main_guard(node):
            return _until_it_may_leave(node.body, escapes)
        case ast.If() | ast.IfExp() | ast.While() | ast.Assert():
            return [node.test]
        case ast.For() | ast.AsyncFor():
            return [node.iter]
        case ast.Match():
            return [node.subject]
        case ast.BoolOp():
            return [node.values[0]]
        case ast.AnnAssign():  # Python does not evaluate a local's annotation.
            return [node.value] if node.value else []
        case ast.Try() | ast.TryStar():
            body = [] if _may_recover(node, escapes) else node.body
            return _until_it_may_leave([*body, *node.finalbody], escapes)
        case ast.With():
            managers = [item.context_expr for item in node.items]
            suppresses = any(map(escapes.may_suppress, managers))
            return [*managers, *([] if suppresses else _until_it_may_leave(node.body, escapes))]
    if isinstance(node, Function):
        return [*getattr(node, "decorator_list", ()), *node.args.defaults]
    if isinstance(node, _Comprehension):
        return [node.generators[0].iter]
    return list(ast.iter_child_nodes(node))


def _may_recover(node: ast.Try | ast.TryStar, escapes: Escapes) -> bool:
    caught = {each.type and ast.unparse(each.type) for each in node.handlers}
    return bool(caught - {"KeyboardInterrupt"}) or _may_leave(node.finalbody, escapes)


def _until_it_may_leave(block: Sequence[ast.AST], escapes: Escapes) -> list[ast.AST]:
    """A conditional `raise` is passed over: the program fails either way."""
    for index, statement in enumerate(block):
        if isinstance(statement, ast.Raise) or _may_leave([statement], escapes):
            return list(block[: index + 1])
    return list(block)


def _may_leave(block: Sequence[ast.AST], escapes: Escapes) -> bool:
    nodes = list(in_same_scope(block))
    return any(isinstance(each, ast.Return) for each in nodes) or escapes.may_exit(nodes)
