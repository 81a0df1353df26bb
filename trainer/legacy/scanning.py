"""Reads which of TensorFlow's names a source file uses, without running it."""

import ast
import dataclasses
import pathlib
import warnings
from collections.abc import Mapping

_ROOTS = ("tensorflow", "tensorflow_estimator")
_CATCH_A_MISSING_NAME = {
    "AttributeError",
    "BaseException",
    "Exception",
    "ImportError",
    "ModuleNotFoundError",
}


@dataclasses.dataclass(frozen=True)
class Use:
    name: str  # In full, such as "tensorflow.contrib.tpu.RunConfig".
    line: int
    is_import: bool
    # The program is ready for it to be missing: it tries it, or first looks at the version.
    is_guarded: bool
    keywords: Mapping[str, ast.expr] = dataclasses.field(default_factory=dict)  # If it is called.


@dataclasses.dataclass
class Scan:
    uses: list[Use] = dataclasses.field(default_factory=list)
    other_imports: list[str] = dataclasses.field(default_factory=list)  # Dots lead if relative.
    reads_dimension_value: bool = False  # As in `shape[-1].value`.


def scan_file(path: str) -> Scan:
    """Raises SyntaxError, or OSError, if Python could not run it either."""
    return scan_source(pathlib.Path(path).read_bytes(), path)


def scan_source(source: bytes | str, path: str = "<string>") -> Scan:
    with warnings.catch_warnings(action="ignore"):  # Python will give them if it runs the file.
        try:
            tree = ast.parse(source, path)
        except ValueError as error:  # Null bytes.
            raise SyntaxError(str(error)) from None
    scanner = _Scanner()
    scanner.scan(tree)
    return scanner.found


class _Scanner:
    def __init__(self) -> None:
        self.found = Scan()
        self._aliases: dict[str, str] = {}
        self._functions: list[tuple[ast.AST, bool]] = []

    def scan(self, tree: ast.Module) -> None:
        self._visit_all(tree.body, guarded=False)
        # Functions run later, with the names that the whole module has bound.
        while self._functions:
            function, guarded = self._functions.pop(0)
            outer = dict(self._aliases)
            for node in ast.walk(function):
                if isinstance(node, ast.arg):
                    self._aliases.pop(node.arg, None)
            self._visit_all(list(ast.iter_child_nodes(function)), guarded, defer=False)
            self._aliases = outer

    def _visit_all(
        self, nodes: list[ast.AST] | list[ast.stmt], guarded: bool, defer: bool = True
    ) -> None:
        # A stack of our own, since generated code can nest deeper than Python may recurse.
        pending: list[tuple[ast.AST, bool]] = [(node, guarded) for node in reversed(nodes)]
        while pending:
            node, guarded = pending.pop()
            if defer and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
                self._functions.append((node, guarded))
                continue
            guarded = guarded or _guards(node)
            pending += [(child, guarded) for child in reversed(self._visit(node, guarded))]

    def _visit(self, node: ast.AST, guarded: bool) -> list[ast.AST]:
        """Notes what `node` itself does, and returns the children that remain to be visited."""
        if isinstance(node, ast.Import):
            for each in node.names:
                root = each.name.partition(".")[0]
                self._note_import(each.name, node.lineno, guarded)
                self._bind(each.asname or root, each.name if each.asname else root)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (f"{node.module}." if node.module else "")
            for each in node.names:
                self._note_import((module + each.name).removesuffix(".*"), node.lineno, guarded)
                self._bind(each.asname or each.name, module + each.name)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            meaning = self._meaning(node.value)
            if meaning:
                self.found.uses.append(Use(meaning, node.lineno, False, guarded))
                self._bind(node.targets[0].id, meaning)
                return []
            return [node.value, *node.targets]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            self._aliases.pop(node.id, None)
        elif isinstance(node, ast.Call) and (meaning := self._meaning(node.func)):
            keywords = {each.arg: each.value for each in node.keywords if each.arg}
            self.found.uses.append(Use(meaning, node.lineno, False, guarded, keywords))
            return [*node.args, *node.keywords]
        elif isinstance(node, ast.Attribute):
            self.found.reads_dimension_value |= not guarded and _is_dimension_value(node)
            meaning = self._meaning(node)
            if meaning and isinstance(node.ctx, ast.Load):
                self.found.uses.append(Use(meaning, node.lineno, False, guarded))
                return []
        return list(ast.iter_child_nodes(node))

    def _note_import(self, name: str, line: int, guarded: bool) -> None:
        if name.partition(".")[0] in _ROOTS:
            self.found.uses.append(Use(name, line, True, guarded))
        else:
            self.found.other_imports.append(name)

    def _bind(self, alias: str, meaning: str) -> None:
        if meaning.partition(".")[0] in _ROOTS:
            # Of two spellings that a program chooses between, it gets the one that works on 2.x.
            if not (meaning == "tensorflow" and self._aliases.get(alias) == "tensorflow.compat.v1"):
                self._aliases[alias] = meaning
        else:
            self._aliases.pop(alias, None)

    def _meaning(self, node: ast.expr) -> str | None:
        path = []
        while isinstance(node, ast.Attribute):
            path.append(node.attr)
            node = node.value
        if isinstance(node, ast.Name) and node.id in self._aliases:
            return ".".join([self._aliases[node.id], *reversed(path)])
        return None


def _guards(node: ast.AST) -> bool:
    if isinstance(node, ast.Try):
        return any(
            handler.type is None or not _CATCH_A_MISSING_NAME.isdisjoint(_words(handler.type))
            for handler in node.handlers
        )
    if isinstance(node, ast.If | ast.IfExp):
        return not {"__version__", "VERSION", "hasattr"}.isdisjoint(_words(node.test))
    return False


def _is_dimension_value(node: ast.Attribute) -> bool:
    if node.attr != "value" or not isinstance(node.value, ast.Subscript):
        return False
    words = _words(node.value.value)
    return "dims" not in words and not {"shape", "get_shape"}.isdisjoint(words)


def _words(expression: ast.expr) -> set[str]:
    return {getattr(node, "id", "") or getattr(node, "attr", "") for node in ast.walk(expression)}
