"""Reads which of TensorFlow's names a source file uses, without running it."""

import ast
import builtins
import dataclasses
import pathlib
import warnings
from collections.abc import Mapping

from tpu_trainer.common.errors import UsageError
from tpu_trainer.legacy import notebook
from tpu_trainer.legacy.guards import Guards
from tpu_trainer.legacy.python_names import PYTHON_2

Span = tuple[int, int, int | None, int | None]  # First line and column, then last.

_ROOTS = ("tensorflow", "tensorflow_estimator")
# What a file may use without defining it.
_PREDEFINED = {*dir(builtins), *PYTHON_2, "display", "get_ipython"}
_PATCHERS = {"setattr", "vars", "object", "multiple"}  # The last two are `mock.patch`'s.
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
    span: Span
    is_call: bool
    is_declaration: bool  # An import, say, or a base class: the name itself may go unused.
    # The program is ready for it to be missing: it tries it, or first looks at the version.
    is_guarded: bool
    keywords: Mapping[str, ast.expr] = dataclasses.field(default_factory=dict)  # If it is called.
    is_certain: bool = True  # False if the file's name for it may mean something else.
    is_inherited: bool = False  # What is called is the program's subclass of it.

    @property
    def line(self) -> int:
        return self.span[0]


@dataclasses.dataclass
class Scan:
    uses: list[Use] = dataclasses.field(default_factory=list)
    other_imports: list[str] = dataclasses.field(default_factory=list)  # Dots lead if relative.
    assigned: list[str] = dataclasses.field(default_factory=list)  # Names it sets, with a last dot.
    patched: list[str] = dataclasses.field(default_factory=list)  # Those it may add to, likewise.
    reads_dimension_value: bool = False  # As in `shape[-1].value`.
    declared_version: int | None = None  # By a notebook's `%tensorflow_version`.


def scan_file(path: str) -> Scan:
    """Raises SyntaxError, or OSError, if Python could not run it either."""
    scan = _Scanner(parse_file(path)).scan()
    if notebook.is_notebook(path):
        scan.declared_version = notebook.read(path).tensorflow
    return scan


def scan_source(source: bytes | str, path: str = "<string>") -> Scan:
    return _Scanner(_parse(source, path)).scan()


def parse_file(path: str) -> ast.Module:
    """Of a script or a notebook. It raises what `scan_file` does."""
    if not notebook.is_notebook(path):
        return _parse(pathlib.Path(path).read_bytes(), path)
    try:
        return _parse(notebook.read(path).source, path)
    except UsageError as error:
        raise SyntaxError(str(error)) from None


def span_of(node: ast.stmt | ast.expr) -> Span:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


def _parse(source: bytes | str, path: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python will give them if it runs the file.
        try:
            return ast.parse(source, path)
        except ValueError as error:  # Null bytes.
            raise SyntaxError(str(error)) from None


class _Scanner:
    def __init__(self, tree: ast.Module) -> None:
        self.found = Scan()
        self._tree = tree
        self._guards = Guards(tree)
        self._aliases: dict[str, str] = {}
        self._bases: dict[str, str] = {}  # Of the classes that derive from one of TensorFlow's.
        self._rebound: set[str] = set()  # Names that somewhere mean something else.
        self._roots: list[str] = []  # The name with which each use starts.
        self._functions: list[tuple[ast.AST, bool]] = []

    def scan(self) -> Scan:
        self._visit_all(self._tree.body, guarded=False)
        # Functions run later, with the names that the whole module has bound.
        while self._functions:
            function, guarded = self._functions.pop(0)
            outer = dict(self._aliases)
            for node in ast.walk(function):
                if isinstance(node, ast.arg):
                    self._aliases.pop(node.arg, None)
                    self._rebound.update({node.arg} & self._bases.keys())
            self._visit_all(list(ast.iter_child_nodes(function)), guarded, defer=False)
            self._aliases = outer
        self.found.uses = [
            dataclasses.replace(use, is_certain=root not in self._rebound)
            for use, root in zip(self.found.uses, self._roots, strict=True)
        ]
        self.found.uses += _from_star_import(self._tree, self._guards)
        return self.found

    def _visit_all(
        self, nodes: list[ast.AST] | list[ast.stmt], guarded: bool, defer: bool = True
    ) -> None:
        # A stack of our own, since generated code can nest deeper than Python may recurse.
        pending: list[tuple[ast.AST, bool]] = [(node, guarded) for node in reversed(nodes)]
        while pending:
            node, guarded = pending.pop()
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                self._rebound.add(node.name)
            if defer and isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
                self._functions.append((node, guarded))
                continue
            guarded = guarded or _guards(node)
            pending += [(child, guarded) for child in reversed(self._visit(node, guarded))]

    def _visit(self, node: ast.AST, guarded: bool) -> list[ast.AST]:
        """Notes what `node` itself does, and returns the children that remain to be visited."""
        self._note_patch(node)
        if isinstance(node, ast.Import):
            for each in node.names:
                root = each.name.partition(".")[0]
                self._note_import(each.name, node, guarded)
                self._bind(each.asname or root, each.name if each.asname else root)
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (f"{node.module}." if node.module else "")
            for each in node.names:
                self._note_import((module + each.name).removesuffix(".*"), node, guarded)
                self._bind(each.asname or each.name, module + each.name)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            meaning = self._meaning(node.value)
            if meaning:
                self._note(meaning, node.value, guarded)
                self._bind(node.targets[0].id, meaning)
                return []
            return [node.value, *node.targets]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            self._bind(node.id, "")
        elif isinstance(node, ast.ClassDef):
            self._note_class(node)
        elif isinstance(node, ast.Call) and (base := self._bases.get(getattr(node.func, "id", ""))):
            self._note(base, node, guarded)
            self.found.uses[-1] = dataclasses.replace(self.found.uses[-1], is_inherited=True)
        elif isinstance(node, ast.Call) and (meaning := self._meaning(node.func)):
            self._note(meaning, node, guarded)
            if ".__dict__." in meaning:
                self.found.patched.append(meaning.partition("__dict__")[0])
            return [*node.args, *node.keywords]
        elif isinstance(node, ast.Attribute):
            self.found.reads_dimension_value |= not guarded and _is_dimension_value(node)
            meaning = self._meaning(node)
            if meaning and isinstance(node.ctx, ast.Load):
                self._note(meaning, node, guarded)
                return []
            if meaning:
                self.found.assigned.append(f"{meaning}.")
        return list(ast.iter_child_nodes(node))

    def _note(self, name: str, node: ast.stmt | ast.expr, guarded: bool) -> None:
        keywords = {each.arg: each.value for each in getattr(node, "keywords", ()) if each.arg}
        is_call, is_declaration = isinstance(node, ast.Call), self._guards.declares(node.lineno)
        self.found.uses.append(Use(name, span_of(node), is_call, is_declaration, guarded, keywords))
        root = getattr(node, "func", node)
        while isinstance(root, ast.Attribute):
            root = root.value
        self._roots.append(getattr(root, "id", ""))

    def _note_class(self, node: ast.ClassDef) -> None:
        base = self._meaning(node.bases[0]) if node.bases else None
        has_new = any(getattr(each, "name", "") == "__new__" for each in node.body)
        if (
            not base
            or has_new
            or node.decorator_list
            or {node.name} & {*self._bases, *self._aliases}
        ):
            self._rebound.add(node.name)
        if base:
            self._bases[node.name] = base

    def _note_patch(self, node: ast.AST) -> None:
        match node:
            case ast.Call(args=[target, *rest]) if not _PATCHERS.isdisjoint(_words(node.func)):
                if meaning := self._meaning(target):
                    if rest and isinstance(rest[0], ast.Constant):
                        meaning += "." + str(rest[0].value)
                    self.found.patched.append(f"{meaning}.")
            case ast.Attribute(attr="__dict__") if meaning := self._meaning(node.value):
                self.found.patched.append(f"{meaning}.")
            case ast.Subscript(value=ast.Attribute(attr="modules"), ctx=ast.Store()):
                self.found.patched.append(f"{getattr(node.slice, 'value', 'tensorflow')}.")

    def _note_import(self, name: str, node: ast.stmt, guarded: bool) -> None:
        if name.partition(".")[0] in _ROOTS:
            self._note(name, node, guarded)
        else:
            self.found.other_imports.append(name)

    def _bind(self, alias: str, meaning: str) -> None:
        if meaning.partition(".")[0] in _ROOTS:
            # Of two spellings that a program chooses between, it gets the one that works on 2.x.
            if not (meaning == "tensorflow" and self._aliases.get(alias) == "tensorflow.compat.v1"):
                self._aliases[alias] = meaning
        else:
            self._aliases.pop(alias, None)
            self._rebound.add(alias)

    def _meaning(self, node: ast.expr) -> str | None:
        path = []
        while isinstance(node, ast.Attribute):
            path.append(node.attr)
            node = node.value
        if isinstance(node, ast.Name) and node.id in self._aliases:
            return ".".join([self._aliases[node.id], *reversed(path)])
        return None


def _from_star_import(tree: ast.Module, guards: Guards) -> list[Use]:
    """The names that nothing defines, if the file's only `import *` is from TensorFlow."""
    nodes = list(ast.walk(tree))
    imports = (each for each in nodes if isinstance(each, ast.ImportFrom))
    modules = {each.module or "" for each in imports if each.names[0].name == "*"}
    if len(modules) != 1 or (module := modules.pop()).partition(".")[0] not in _ROOTS:
        return []
    names = [each for each in nodes if isinstance(each, ast.Name)]
    defined = _PREDEFINED | {each.id for each in names if isinstance(each.ctx, ast.Store)}
    for field in ("name", "asname", "arg"):
        defined |= {str(getattr(each, field, "")).partition(".")[0] for each in nodes}
    return [
        Use(
            f"{module}.{each.id}",
            span_of(each),
            is_call=False,
            is_declaration=False,
            is_guarded=guards.catches(each.lineno, NameError),
            is_certain=False,
        )
        for each in names
        if each.id not in defined and not each.id.startswith("_")
    ]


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
