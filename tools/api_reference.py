"""Writes docs/reference.md from the docstrings of what `tpu_trainer` exports.

Run it with `make reference`. tests/test_api_reference.py fails if the page is stale.
"""

import dataclasses
import functools
import inspect
import pathlib
import textwrap
import types
from collections.abc import Iterator
from typing import Any

import docstring_parser

import tpu_trainer

PAGE = pathlib.Path(__file__).parent.parent / "docs" / "reference.md"

_INTRODUCTION = """\
# API reference

<!-- Generated from the docstrings by `make reference`. Edit those, not this page. -->

Everything here can be imported from `tpu_trainer`. [Python API](api.md) explains how the parts fit
together, and the [glossary](glossary.md) has the terms. Examples assume `import keras`,
`import numpy as np` and `import tensorflow as tf`. Short ones use `estimator`, `input_fn` and
`receiver_fn` from those under [`Estimator`](#estimator)."""
_EXAMPLE = "\nExample:\n"
_WIDTH = 100


@dataclasses.dataclass(frozen=True)
class Entry:
    """A public module, class, function, method or property."""

    name: str  # Such as "Estimator.train".
    value: Any

    @functools.cached_property
    def docstring(self) -> str:
        return inspect.cleandoc(self.value.__doc__ or "")

    @functools.cached_property
    def parsed(self) -> docstring_parser.Docstring:
        text, _, _ = self.docstring.partition(_EXAMPLE)
        return docstring_parser.parse(text, docstring_parser.DocstringStyle.GOOGLE)

    @property
    def example(self) -> str:
        """The code under `Example:`, which comes last. The parser would lose its indentation."""
        return textwrap.dedent(self.docstring.partition(_EXAMPLE)[2])

    @functools.cached_property
    def signature(self) -> inspect.Signature | None:
        """Without annotations or `self`. None for what is not called with arguments of its own."""
        value = self.value
        if not callable(value) or (inspect.isclass(value) and not _has_own_constructor(value)):
            return None
        parameters = [
            each.replace(annotation=each.empty, default=_shown(each.default))
            for each in inspect.signature(value).parameters.values()
            if each.name != "self"
        ]
        return inspect.Signature(parameters)

    def described(self, kind: str) -> list[docstring_parser.DocstringParam]:
        """The items under Args ("param") or Attributes ("attribute")."""
        return [each for each in self.parsed.params if each.args[0] == kind]


def entries() -> Iterator[Entry]:
    """Everything that is documented, in the page's order."""
    for name in sorted(tpu_trainer.__all__, key=str.lower):
        yield from _entries_of(name, getattr(tpu_trainer, name))


def render() -> str:
    found = list(entries())
    rows = [
        f"| [`{each.name}`](#{each.name.lower()}) | {_summary(each)} |"
        for each in found
        if "." not in each.name
    ]
    index = "\n".join(["| Name | Summary |", "|---|---|", *rows])
    blocks = [block for each in found for block in blocks_of(each)]
    return "\n\n".join([_INTRODUCTION, index, *blocks]) + "\n"


def blocks_of(entry: Entry) -> Iterator[str]:
    """The Markdown paragraphs of one entry."""
    parsed = entry.parsed
    yield f"{'###' if '.' in entry.name else '##'} `{entry.name}`"
    if entry.signature is not None:
        yield _code(_call(entry.name.rpartition(".")[2], entry.signature))
    yield from filter(None, [parsed.short_description, parsed.long_description])
    for heading, kind in (("Argument", "param"), ("Attribute", "attribute")):
        if items := entry.described(kind):
            yield _table(heading, "Meaning", [(each.arg_name, each.description) for each in items])
    for result in parsed.many_returns:
        verb = "Yields" if result.is_generator else "Returns"
        yield f"**{verb}:** {_one_line(result.description)}"
    if parsed.raises:
        rows = [(each.type_name, each.description) for each in parsed.raises]
        yield _table("Raises", "When", rows)
    if entry.example:
        yield _code(entry.example)


def _entries_of(name: str, value: Any) -> Iterator[Entry]:
    yield Entry(name, value if _is_ours(value) else _stand_in(name))
    if inspect.ismodule(value):
        for member, item in vars(value).items():
            is_defined_here = getattr(item, "__module__", "").startswith(value.__name__)
            is_repeated = member in tpu_trainer.__all__
            if is_defined_here and not is_repeated and not member.startswith("_"):
                yield from _entries_of(f"{name}.{member}", item)
    elif inspect.isclass(value) and _is_ours(value):
        # A base class that is not public has no entry of its own.
        hidden = [
            b for b in value.__bases__ if _is_ours(b) and b.__name__ not in tpu_trainer.__all__
        ]
        for member, item in (each for kind in (value, *hidden) for each in vars(kind).items()):
            if isinstance(item, classmethod | staticmethod):
                item = getattr(value, member)
            kinds = types.FunctionType | types.MethodType | property | functools.cached_property
            if member.startswith("_") or not isinstance(item, kinds):
                continue
            is_override = any(hasattr(base, member) for base in value.__bases__)
            if item.__doc__ or not is_override:  # Otherwise its base class describes it.
                yield Entry(f"{name}.{member}", item)


def _stand_in(name: str) -> types.ModuleType:
    """Describes a class of TensorFlow's, whose own docstring changes with its version."""
    return types.ModuleType(name, f"TensorFlow's own `{name}`. See [`export`](#export).")


def _is_ours(value: Any) -> bool:
    module = value.__name__ if inspect.ismodule(value) else value.__module__
    return module.startswith("tpu_trainer")


def _has_own_constructor(kind: type) -> bool:
    ours = filter(_is_ours, kind.__mro__)
    return any("__init__" in vars(each) or "__new__" in vars(each) for each in ours)


class _Ellipsis:
    def __repr__(self) -> str:
        return "..."


def _shown(default: Any) -> Any:
    """A default with no literal form, such as a sentinel or a function, is shown as `...`."""
    is_literal = default is inspect.Parameter.empty or not repr(default).startswith("<")
    return default if is_literal else _Ellipsis()


def _call(name: str, signature: inspect.Signature) -> str:
    if len(line := f"{name}{signature}") <= _WIDTH:
        return line
    arguments = textwrap.fill(str(signature)[1:-1], _WIDTH - 4, break_on_hyphens=False)
    return f"{name}(\n{textwrap.indent(arguments, '    ')}\n)"


def _summary(entry: Entry) -> str:
    return _one_line(entry.parsed.short_description)


def _table(left: str, right: str, rows: list[tuple[str, str]]) -> str:
    lines = [f"| {left} | {right} |", "|---|---|"]
    for names, text in rows:
        quoted = ", ".join(f"`{name.strip()}`" for name in names.split(","))
        lines.append(f"| {quoted} | {_one_line(text)} |")
    return "\n".join(lines)


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", r"\|")


def _code(text: str) -> str:
    return f"```python\n{text}\n```"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
