"""`run --check`: lists what a code base uses that we lack, without running it."""

import ast
import dataclasses
import importlib
import os
import types
from collections.abc import Iterator, Sequence
from typing import Any

from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.legacy import scanning
from tpu_trainer.legacy.dialects import Dialects, unknown_keywords
from tpu_trainer.legacy.installing import install_for
from tpu_trainer.legacy.modules import LegacyModule, as_programs_spell
from tpu_trainer.legacy.scanning import Use

_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")
_ONE_REPLICA = "Model parallelism is out of scope: leave it unset."
# Arguments that our classes accept only with one of these values.
_REFUSED_ARGUMENTS: dict[tuple[str, str], tuple[tuple[Any, ...], str]] = {
    ("TPUConfig", "num_cores_per_replica"): ((None, 1), _ONE_REPLICA),
    ("TPUConfig", "input_partition_dims"): ((None,), _ONE_REPLICA),
    ("TPUConfig", "experimental_feed_hook"): ((None,), "There is no infeed: leave it unset."),
    ("TPUEstimator", "embedding_config_spec"): ((None,), "Use tf.nn.embedding_lookup."),
    ("TPUEstimator", "export_to_cpu"): ((True,), "An export is for CPUs and GPUs."),
    ("RunConfig", "experimental_distribute"): ((None,), "Use train_distribute."),
}


@dataclasses.dataclass(frozen=True)
class Finding:
    path: str
    line: int
    name: str
    problem: str
    is_guarded: bool = False


def check(paths: Sequence[str], tensorflow: int | None) -> tuple[int, list[Finding]]:
    """Returns the number of files read, and the findings in the order of the source."""
    files = [file for path in paths for file in _python_files(path)]
    if not files:
        raise UsageError(f"--check needs Python files; found none in {', '.join(paths)}.")
    install_for(None, 2)
    importlib.import_module("tensorflow")
    alone = {file: Dialects(file, tensorflow).program for file in files}
    dialects = Dialects(None, tensorflow or min(alone.values()))
    return len(files), [
        each for file in files for each in _check_file(file, dialects.of_file(file))
    ]


def _python_files(path: str) -> Iterator[str]:
    if not os.path.exists(path):
        raise UsageError(f"--check needs a file or a folder; {path!r} does not exist.")
    if os.path.isfile(path):
        yield path
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(n for n in subfolders if n[0] != "." and n not in _SKIPPED_FOLDERS)
        yield from (
            os.path.join(folder, n) for n in sorted(names) if n.endswith(".py") and n[0] != "."
        )


def _check_file(path: str, dialect: int) -> Iterator[Finding]:
    try:
        uses = scanning.scan_file(path).uses
    except (SyntaxError, OSError) as error:
        line = getattr(error, "lineno", None) or 1
        yield Finding(path, line, "Python 3", f"Python 3 cannot read this file: {error}.")
        return
    reported = set()
    for use in sorted(uses, key=lambda use: use.line):
        for name, problem in _problems(use, dialect):
            if (name, use.is_guarded) not in reported:
                reported.add((name, use.is_guarded))
                yield Finding(path, use.line, name, problem, use.is_guarded)


def _problems(use: Use, dialect: int) -> Iterator[tuple[str, str]]:
    from tpu_trainer.legacy.tf1 import tensorflow_1

    name, *path = use.name.split(".")
    found = tensorflow_1 if (name, dialect) == ("tensorflow", 1) else importlib.import_module(name)
    for part in path:
        if not isinstance(found, types.ModuleType | type):
            return  # Only running would show what an object has.
        name += f".{part}"
        try:
            found = _member(found, part, name)
        except (AttributeError, ImportError) as error:
            shown = as_programs_spell(name)
            is_ours = isinstance(error, UnsupportedError)
            yield shown, str(error) if is_ours else f"{shown} is not in TensorFlow any more."
            return
    name = as_programs_spell(name)
    if isinstance(found, type) and hasattr(found, "refusal") and not use.is_import:
        yield name, found.refusal
    for keyword in unknown_keywords(found, use):
        yield f"{name}({keyword}=)", f"{name} has no argument {keyword}."
    for keyword, value in use.keywords.items():
        allowed, remedy = _REFUSED_ARGUMENTS.get((name.rpartition(".")[2], keyword), ((), ""))
        if remedy and not (isinstance(value, ast.Constant) and value.value in allowed):
            shown = " or ".join(map(repr, allowed))
            yield f"{name}({keyword}=)", f"{name} takes {keyword} only as {shown}. {remedy}"


def _member(parent: Any, part: str, full_name: str) -> Any:
    try:
        return getattr(parent, part)
    except AttributeError as error:
        if isinstance(parent, LegacyModule | type):
            raise
        try:
            return importlib.import_module(full_name)
        except ImportError:
            raise error from None
