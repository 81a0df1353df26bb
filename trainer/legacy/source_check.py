"""`run --check`: says what would stop a program, and what might, without running it."""

import ast
import contextlib
import dataclasses
import enum
import fnmatch
import importlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tpu_trainer.common.errors import UsageError
from tpu_trainer.legacy import control_flow, name_check, notebook
from tpu_trainer.legacy.call_graph import CallGraph
from tpu_trainer.legacy.dialects import Dialects
from tpu_trainer.legacy.import_graph import ImportGraph, tree_of
from tpu_trainer.legacy.installer import install_for
from tpu_trainer.legacy.name_check import Fails

_SKIPPED_FOLDERS = ("__pycache__", "node_modules", "site-packages")
_NOT_PROGRAMS = ("*_test.py", "test_*.py", "setup.py", "conftest.py", "__init__.py")


class Verdict(enum.StrEnum):
    """From the worst to the mildest."""

    WILL_FAIL = "will fail"
    MAY_FAIL = "may fail"
    HANDLED = "the program is ready for this"


@dataclasses.dataclass(frozen=True)
class Finding:
    path: str
    line: int
    name: str
    problem: str
    verdict: Verdict

    def __str__(self) -> str:
        path = os.path.relpath(self.path)
        path = self.path if path.startswith(os.pardir) else path
        place: int | str = self.line
        if notebook.is_notebook(path):
            with contextlib.suppress(UsageError):
                place = notebook.read(path).place(self.line)
        return f"{path}:{place}: {self.verdict}: {self.problem}"


@dataclasses.dataclass
class Report:
    files: set[str] = dataclasses.field(default_factory=set)
    findings: list[Finding] = dataclasses.field(default_factory=list)
    failing_scripts: list[str] = dataclasses.field(default_factory=list)
    not_installed: set[str] = dataclasses.field(default_factory=set)

    def names(self, verdict: Verdict) -> list[str]:
        return sorted({each.name for each in self.findings if each.verdict is verdict})

    def summary(self) -> dict[str, Any]:
        missing = self.names(Verdict.WILL_FAIL)
        return {
            "files": len(self.files),
            "missing": missing,
            "may_fail": [name for name in self.names(Verdict.MAY_FAIL) if name not in missing],
            "failing_scripts": self.failing_scripts,
            "not_installed": sorted(self.not_installed),
        }


def check(paths: Sequence[str], tensorflow: int | None) -> Report:
    """Each path is a script, a notebook or a folder. `-m MODULE` is a script too."""
    paths = [_file_of_module(paths[1])] if paths[0] == "-m" else paths
    files = {path: list(_source_files(path)) for path in paths}
    if empty := [path for path in paths if not files[path]]:
        raise UsageError(f"--check needs Python files; found none in {', '.join(empty)}.")
    install_for(None, 2)
    importlib.import_module("tensorflow")
    report = Report()
    for path in paths:
        if notebook.is_notebook(path) and os.path.isfile(path):
            notebook.read(path)  # Refuses it as `run` would.
        _check_programs_in(path, files[path], tensorflow, report)
    report.findings = _worst_of_each_name(report.findings)
    return report


def _check_programs_in(path: str, files: list[str], forced: int | None, report: Report) -> None:
    """We cannot know which of a folder's scripts is meant, so it fails only if they all do."""
    scripts = _scripts_among(files)
    findings, failing, read = [], [], set()
    for script in scripts:
        imports = ImportGraph(script)
        found = _check_program(imports, forced)
        if any(each.verdict is Verdict.WILL_FAIL for each in found):
            failing.append(script)
        findings += found
        read.update(imports.files)
        report.not_installed |= imports.not_installed
    if len(failing) < len(scripts):
        findings = [_in_doubt(each) for each in findings]
    if unreached := [file for file in files if file not in read]:
        dialects = Dialects(None, forced or min(Dialects(file, None).program for file in files))
        for file in unreached:
            findings += _check_file(file, dialects.of_file(file), None)
    report.files.update(read, files)
    report.findings += findings
    folder = os.path.realpath(path)
    report.failing_scripts += [
        os.path.normpath(os.path.join(path, os.path.relpath(script, folder))) for script in failing
    ]


def _check_program(imports: ImportGraph, forced: int | None) -> list[Finding]:
    calls, usual_path = CallGraph(imports), sys.path[:]
    sys.path.insert(0, imports.folders[0])  # As under `run`, where dialects follow imports too.
    try:
        dialects = Dialects(imports.script, forced)
        by_file = {file: dialects.of_file(file) for file in imports.files}
    finally:
        sys.path[:] = usual_path
    return [each for file in by_file for each in _check_file(file, by_file[file], calls)]


def _check_file(path: str, dialect: int, calls: CallGraph | None) -> Iterator[Finding]:
    try:
        problems = name_check.problems_in(path, dialect)
    except (SyntaxError, OSError) as error:
        verdict = Verdict.WILL_FAIL if calls and path in calls.files else Verdict.MAY_FAIL
        reason = str(getattr(error, "msg", error)).rstrip(".")
        line = getattr(error, "lineno", None) or 1
        yield Finding(path, line, "Python 3", f"Python 3 cannot read this file: {reason}.", verdict)
        return
    for use, name, message, fails in problems:
        verdict = Verdict.HANDLED if use.is_guarded else Verdict.MAY_FAIL
        is_sure = use.is_certain and fails is not Fails.DEPENDING_ON_THE_REST
        if calls and is_sure and not name_check.may_be_supplied(use, calls.imports.files):
            reached = calls.reached if fails is Fails.ALWAYS else calls.reached_after_imports
            verdict = Verdict.WILL_FAIL if (path, use.span) in reached else verdict
        yield Finding(path, use.line, name, message, verdict)


def _in_doubt(finding: Finding) -> Finding:
    if finding.verdict is not Verdict.WILL_FAIL:
        return finding
    return dataclasses.replace(finding, verdict=Verdict.MAY_FAIL)


def _worst_of_each_name(findings: Iterable[Finding]) -> list[Finding]:
    """One for each name in each file, with those that will fail last, where they are seen."""
    rank = list(Verdict).index
    worst: dict[tuple[str, str], Finding] = {}
    for each in sorted(findings, key=lambda each: (rank(each.verdict), each.line)):
        worst.setdefault((each.path, each.name), each)
    return sorted(worst.values(), key=lambda each: (-rank(each.verdict), each.path, each.line))


def _scripts_among(files: list[str]) -> list[str]:
    """Those with a main guard, and those that no other imports but which do something."""
    candidates = [
        file
        for file in files
        if not any(fnmatch.fnmatch(os.path.basename(file), each) for each in _NOT_PROGRAMS)
    ] or files
    imported = {each for file in candidates for each in ImportGraph(file).files[1:]}
    roots = [file for file in candidates if file not in imported]
    scripts = [
        file
        for file in candidates
        if any(map(control_flow.is_main_guard, tree_of(file).body))
        or (file in roots and any(map(_does_something, tree_of(file).body)))
    ]
    return scripts or roots or candidates


def _does_something(statement: ast.stmt) -> bool:
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    return is_call or isinstance(statement, ast.For | ast.While | ast.With)


def _file_of_module(name: str) -> str:
    sys.path.insert(0, os.getcwd())
    for folder in sys.path:
        stem = os.path.join(folder, *name.split("."))
        for file in filter(os.path.isfile, (os.path.join(stem, "__main__.py"), f"{stem}.py")):
            return file
    raise UsageError(f"The module must be importable; {name!r} was not found. Check PYTHONPATH.")


def _source_files(path: str) -> Iterator[str]:
    if not os.path.exists(path):
        raise UsageError(f"--check needs a file or a folder; {path!r} does not exist.")
    if os.path.isfile(path):
        yield os.path.realpath(path)
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = sorted(n for n in subfolders if n[0] != "." and n not in _SKIPPED_FOLDERS)
        for name in sorted(names):
            if name[0] != "." and (name.endswith(".py") or notebook.is_notebook(name)):
                yield os.path.realpath(os.path.join(folder, name))
