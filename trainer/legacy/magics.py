"""Runs a notebook's code, and its magics without IPython."""

import ast
import contextlib
import linecache
import os
import re
import shlex
import subprocess
import sys
import traceback
import types
from collections.abc import Mapping
from typing import Any

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.legacy import notebook
from tpu_trainer.legacy.shell_script import without_installs

# As in IPython, `$name` between single quotes is left for the shell.
_VARIABLE = re.compile(r"\{\{|\}\}|\$\$|\{([^{}]+)\}|\$(\w+)(?=(?:[^']*'[^']*')*[^']*$)")


class Output(list[str]):
    """The lines that `lines = !command` gives, with IPython's other views of them."""

    s = spstr = property(" ".join)
    n = nlstr = property("\n".join)
    l = property(list)  # noqa: E741


class Kernel:
    """What `get_ipython()` gives: the calls that an exported notebook has in place of magics."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.user_ns = namespace

    def system(self, command: str) -> None:
        shell(command, self.user_ns | sys._getframe(1).f_locals, capture=False)  # noqa: SLF001

    def getoutput(self, command: str) -> Output:
        return shell(command, self.user_ns | sys._getframe(1).f_locals, capture=True)  # noqa: SLF001

    def magic(self, line: str) -> None:
        exec(notebook.translate(f"%{line.removeprefix('%')}"), self.user_ns)

    def run_line_magic(self, name: str, line: str) -> None:
        self.magic(f"{name} {line}")

    def run_cell_magic(self, name: str, line: str, cell: str) -> None:
        exec(notebook.translate(f"%%{name} {line}\n{cell}"), self.user_ns)


def compile_notebook(path: str, namespace: dict[str, Any]) -> types.CodeType:
    """Returns all its cells as one module's code, and adds what that needs to `namespace`."""
    cells = notebook.read(path)
    try:
        tree = ast.parse(cells.source, path)
    except SyntaxError as error:
        place = cells.place(error.lineno or 1)
        raise UsageError(
            f"Python 3 cannot read {place} of the notebook {path}: {error.msg}."
        ) from None
    # Any cell may import from `__future__`, but only the top of a module may.
    tree.body.sort(key=lambda statement: getattr(statement, "module", None) != "__future__")
    # Tracebacks and AutoGraph would otherwise show the notebook's JSON.
    lines = [f"{line}\n" for line in cells.lines]
    linecache.cache[path] = len(cells.source), None, lines, path
    sys.excepthook = traceback.print_exception  # Python's own hook does not look there.
    namespace |= {notebook.MAGICS: sys.modules[__name__], "display": print}
    kernel = Kernel(namespace)
    namespace["get_ipython"] = lambda: kernel
    return compile(tree, path, "exec")


def shell(command: str, variables: Mapping[str, Any], capture: bool) -> Output:
    """`!command`. As in a notebook, its failure does not stop the program."""
    command = _expand(command, variables)
    done = _bash(command, capture)
    if done.returncode:
        logger.warning("The notebook's `%s` exited with status %d.", command, done.returncode)
    return Output((done.stdout or "").splitlines())


def script(body: str) -> None:
    """`%%bash`, whose failure does."""
    _bash(body).check_returncode()


def cd(folder: str, variables: Mapping[str, Any]) -> None:
    """`%cd folder`. Imports follow, as they do in a notebook."""
    folder = _expand(folder, variables).removeprefix("-q ").strip("'\"")
    os.chdir(os.path.expanduser(folder or "~"))
    sys.path.insert(0, os.getcwd())


def env(setting: str, variables: Mapping[str, Any]) -> Any:
    """`%env NAME=value` or `%env NAME value` sets a variable, and `%env NAME` reads it."""
    name, *value = re.split(r"\s*=\s*|\s+", _expand(setting, variables), maxsplit=1)
    if value:
        os.environ[name] = value[0]
    return os.environ.get(name) if name else dict(os.environ)


def writefile(arguments: str, body: str, variables: Mapping[str, Any]) -> None:
    """`%%writefile [-a] path`."""
    *options, path = shlex.split(_expand(arguments, variables))
    with open(os.path.expanduser(path), "a" if options else "w", encoding="utf-8") as file:
        file.write(body)


def _bash(command: str, capture: bool = False) -> subprocess.CompletedProcess[str]:
    sys.stdout.flush()
    output = subprocess.PIPE if capture else None
    return subprocess.run(["bash", "-c", without_installs(command)], stdout=output, text=True)


def _expand(text: str, variables: Mapping[str, Any]) -> str:
    """Fills in `{expression}` and `$name`. What Python cannot evaluate is left for the shell."""

    def value(match: re.Match[str]) -> str:
        expression, name = match.groups()
        if name:
            return str(variables.get(name, match[0]))
        if not expression:
            return match[0][0]
        with contextlib.suppress(NameError, SyntaxError):
            return str(eval(expression, dict(variables)))
        return match[0]

    return _VARIABLE.sub(value, text)
