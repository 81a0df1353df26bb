"""Looks up each of TensorFlow's names that a file uses, and says what is wrong with it."""

import ast
import contextlib
import dataclasses
import enum
import functools
import importlib
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from tpu_trainer.common.errors import UnsupportedError
from tpu_trainer.legacy import notebook, scanner, typos
from tpu_trainer.legacy.dialects import unknown_keywords
from tpu_trainer.legacy.modules import LegacyModule, as_programs_spell
from tpu_trainer.legacy.scanner import Use

# Arguments that our classes accept only with one of these values.
_REFUSED_ARGUMENTS: dict[tuple[str, str], tuple[tuple[Any, ...], str]] = {
    ("TPUConfig", "experimental_feed_hook"): ((None,), "There is no infeed: leave it unset."),
    ("TPUEstimator", "embedding_config_spec"): ((None,), "Use tf.nn.embedding_lookup."),
    ("TPUEstimator", "export_to_cpu"): ((True,), "An export is for CPUs and GPUs."),
    ("RunConfig", "experimental_distribute"): ((None,), "Use train_distribute."),
}


class Fails(enum.Enum):
    """When a line that runs does fail."""

    ALWAYS = enum.auto()
    AFTER_IMPORTS = enum.auto()  # While a module is imported, the name gets a stand-in.
    DEPENDING_ON_THE_REST = enum.auto()  # On a value, or on whether what it declares is used.


class Problem(NamedTuple):
    use: Use
    name: str
    message: str
    fails: Fails


@functools.cache
def problems_in(path: str, dialect: int) -> list[Problem]:
    """Raises SyntaxError, or OSError, if Python could not run the file."""
    problems = _problems_of(scanner.scan_file(path), dialect)
    for line, source in notebook.modules_written_by(path).values():
        with contextlib.suppress(SyntaxError):  # It may be a piece of a file.
            scan = scanner.scan_source("\n" * (line - 1) + source)
            scan.uses = [dataclasses.replace(use, is_certain=False) for use in scan.uses]
            problems += _problems_of(scan, dialect)
    return problems


@functools.cache
def _names_set_by(path: str) -> list[str]:
    try:
        scan = scanner.scan_file(path)
    except (SyntaxError, OSError):
        return []
    return [name.replace(".compat.v1.", ".") for name in scan.assigned + scan.patched]


def may_be_supplied(use: Use, files: list[str]) -> bool:
    """Whether one of the program's files may add the name to TensorFlow."""
    name = f"{use.name}.".replace(".compat.v1.", ".")
    return any(name.startswith(tuple(_names_set_by(file))) for file in files)


def _problems_of(scan: scanner.Scan, dialect: int) -> list[Problem]:
    uses = [use for use in scan.uses if not f"{use.name}.".startswith(tuple(scan.assigned))]
    return [each for use in sorted(uses, key=lambda use: use.span) for each in _of(use, dialect)]


def _of(use: Use, dialect: int) -> Iterator[Problem]:
    from tpu_trainer.legacy.tf1 import tensorflow_1

    name, *path = use.name.split(".")
    found = tensorflow_1 if (name, dialect) == ("tensorflow", 1) else importlib.import_module(name)
    for part in path:
        if not isinstance(found, types.ModuleType | type):
            return  # Only running would show what an object has.
        name += f".{part}"
        try:
            found = _member(found, part)
        except (AttributeError, ImportError) as error:
            yield _missing(use, as_programs_spell(name), found, error)
            return
    if use.is_call and not use.is_inherited:  # A subclass may have its own `__init__`.
        yield from _of_call(use, as_programs_spell(name), found)


def _missing(use: Use, name: str, parent: Any, error: Exception) -> Problem:
    if isinstance(error, UnsupportedError):
        message = str(error)
    else:
        version = importlib.import_module("tensorflow").__version__
        message = typos.explain(name, dir(parent)) or f"TensorFlow {version} has no {name}."
    if use.is_call or not isinstance(parent, LegacyModule):
        return Problem(use, name, message, Fails.ALWAYS)
    fails = Fails.DEPENDING_ON_THE_REST if use.is_declaration else Fails.AFTER_IMPORTS
    return Problem(use, name, message, fails)


def _of_call(use: Use, name: str, callee: Any) -> Iterator[Problem]:
    if isinstance(callee, type) and hasattr(callee, "refusal"):
        yield Problem(use, name, callee.refusal, Fails.ALWAYS)
    for keyword in unknown_keywords(callee, use):
        yield Problem(
            use, f"{name}({keyword}=)", f"{name} has no argument {keyword}.", Fails.ALWAYS
        )
    for keyword, value in use.keywords.items():
        allowed, remedy = _REFUSED_ARGUMENTS.get((name.rpartition(".")[2], keyword), ((), ""))
        if remedy and not (isinstance(value, ast.Constant) and value.value in allowed):
            message = f"{name} takes {keyword} only as {' or '.join(map(repr, allowed))}. {remedy}"
            is_known = isinstance(value, ast.Constant | ast.List | ast.Tuple)
            fails = Fails.ALWAYS if is_known else Fails.DEPENDING_ON_THE_REST
            yield Problem(use, f"{name}({keyword}=)", message, fails)


def _member(parent: Any, part: str) -> Any:
    try:
        return getattr(parent, part)
    except AttributeError as error:
        if isinstance(parent, LegacyModule | type):
            raise
        try:
            # By its real name: under an alias, its parents would be loaded again, and lose members.
            return importlib.import_module(f"{parent.__name__}.{part}")
        except ImportError:
            raise error from None
