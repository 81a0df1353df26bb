"""Reads a Jupyter notebook as one Python program. `magics.py` runs what its magics become."""

import ast
import dataclasses
import json
import pathlib
import re
import warnings

from tpu_trainer.common.errors import UnsupportedError, UsageError

MAGICS = "__magics__"  # The name under which the program finds `magics.py`.

# They change only what a notebook shows, or how its kernel reloads code.
_WITHOUT_EFFECT = {"autoreload", "config", "load_ext", "matplotlib", "reload_ext", "tensorboard"}
_SHELL_COMMANDS = {"cat", "conda", "cp", "ls", "mkdir", "mv", "pip", "pwd", "rm"}
_PYTHON_CELLS = {"capture", "time"}
_SHELL_CELLS = {"bash", "sh", "shell"}
_TEXT_CELLS = {"html", "javascript", "latex", "markdown"}
_MAGIC = re.compile(r"(\s*)([\w, ]+=\s*)?(!|% *\w+|(?:pip|cd|ls)(?= ))\s*(.*)", re.DOTALL)
_HELP = re.compile(r"(\s*)(\?+[\w.]+|[\w.]+\?+)\s*")


@dataclasses.dataclass
class Notebook:
    """The code cells, in order. Each keeps its lines, after a comment that gives its number."""

    lines: list[str] = dataclasses.field(default_factory=list)
    first_lines: dict[int, int] = dataclasses.field(default_factory=dict)  # By cell number.
    tensorflow: int | None = None  # What `%tensorflow_version` asks for.
    # By path, the first line and the text of what `%%writefile` writes.
    written: dict[str, tuple[int, str]] = dataclasses.field(default_factory=dict)

    @property
    def source(self) -> str:
        return "".join(f"{line}\n" for line in self.lines)

    def place(self, line: int) -> str:
        """Where a line of `source` is in the notebook."""
        cell = max((n for n, first in self.first_lines.items() if first <= line), default=1)
        return f"cell {cell}:{line - self.first_lines.get(cell, 1) + 1}"


def is_notebook(path: str) -> bool:
    return path.lower().endswith(".ipynb")


def read(path: str) -> Notebook:
    """Raises a `UsageError` if it is no notebook, or has a magic that we cannot run.

    A cell that Python cannot read is left as it is, for the caller's parser to report.
    """
    notebook = Notebook()
    for number, text in _code_cells(path).items():
        notebook.lines.append(f"# Cell {number}")
        notebook.first_lines[number] = len(notebook.lines) + 1
        try:
            notebook.lines += _Cell(notebook).translate(text)
        except UnsupportedError as error:
            raise UnsupportedError(f"Cell {number} of the notebook {path}: {error}") from None
    return notebook


def modules_written_by(path: str) -> dict[str, tuple[int, str]]:
    """The Python files among `Notebook.written`. Empty for a script, or what `read` refuses."""
    try:
        written = read(path).written if is_notebook(path) else {}
    except (UsageError, OSError):
        return {}
    return {name: each for name, each in written.items() if name.endswith(".py")}


def translate(cell: str) -> str:
    """One cell's text as Python."""
    return "\n".join(_Cell(Notebook()).translate(cell))


def _code_cells(path: str) -> dict[int, str]:
    try:
        cells = json.loads(pathlib.Path(path).read_bytes())["cells"]
        code = {
            number: "".join(cell["source"])
            for number, cell in enumerate(cells, start=1)
            if cell["cell_type"] == "code"
        }
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"A notebook must be JSON in nbformat 4; {path} is not ({error!r}). Save it again "
            "from Jupyter."
        ) from None
    if not any(map(str.strip, code.values())):
        raise UsageError(f"A notebook must have code to run; {path} has none.")
    return code


class _Cell:
    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook

    def translate(self, text: str) -> list[str]:
        lines = re.split(r"\r\n?|\n", text)
        first = next((i for i, line in enumerate(lines) if line.strip()[:1] not in ("", "#")), 0)
        # As in IPython, every line that has the first one's indent loses it.
        indent = lines[first].removesuffix(lines[first].lstrip())
        lines = [line.removeprefix(indent) for line in lines]
        if lines[first].startswith("%%"):
            name, _, argument = lines[first][2:].strip().partition(" ")
            if name not in _PYTHON_CELLS:
                body = "\n".join(lines[first + 1 :]).removesuffix("\n") + "\n"
                call = _cell_magic(name, argument.strip(), body)
                if name == "writefile":
                    line = len(self._notebook.lines) + first + 2
                    self._notebook.written[argument.split()[-1].strip("'\"")] = line, body
                return [*lines[:first], call, *[""] * (len(lines) - first - 1)]
            lines[first] = ""
        # Only Python's parser knows whether a line that starts with % is in a string or brackets.
        while (index := _first_bad_line(lines)) is not None and self._replace_magic(lines, index):
            pass
        return lines

    def _replace_magic(self, lines: list[str], index: int) -> bool:
        if question := _HELP.fullmatch(lines[index]):
            lines[index] = f"{question[1]}pass"
            return True
        end = index + 1
        while end < len(lines) and lines[end - 1].endswith("\\"):
            end += 1
        magic = _MAGIC.fullmatch("\n".join(lines[index:end]).replace("\\\n", " "))
        if magic is None:
            return False
        indent, target, name, argument = magic.groups("")
        statement = self._line_magic(name.lstrip("% "), argument.strip(), bool(target))
        lines[index:end] = [indent + target + statement, *[""] * (end - index - 1)]
        return True

    def _line_magic(self, name: str, argument: str, is_assigned: bool) -> str:
        if name == "!" or name in _SHELL_COMMANDS:
            command = argument if name == "!" else f"{name} {argument}"
            return f"{MAGICS}.shell({command!r}, globals() | locals(), capture={is_assigned})"
        if name in ("cd", "env", "set_env"):
            return f"{MAGICS}.{name.removeprefix('set_')}({argument!r}, globals() | locals())"
        if name == "time":
            return argument or "None"
        if name == "tensorflow_version":
            if argument[:1] not in ("", "1", "2"):
                raise UnsupportedError(
                    f"%tensorflow_version must be 1.x or 2.x; received {argument!r}."
                )
            self._notebook.tensorflow = int(argument[0]) if argument else self._notebook.tensorflow
        elif name not in _WITHOUT_EFFECT:
            raise UnsupportedError(_needs_ipython(f"%{name}"))
        return "None"


def _cell_magic(name: str, argument: str, body: str) -> str:
    if name in _SHELL_CELLS and not argument:
        return f"{MAGICS}.script({body!r})"
    if name == "writefile" and argument:
        return f"{MAGICS}.writefile({argument!r}, {body!r}, globals())"
    if name.lower() in _TEXT_CELLS:
        return ""
    raise UnsupportedError(_needs_ipython(f"%%{name} {argument}".strip()))


def _needs_ipython(magic: str) -> str:
    return (
        f"{magic} needs IPython. Remove it, or run the notebook in Jupyter after "
        "tpu_trainer.legacy.install()."
    )


def _first_bad_line(lines: list[str]) -> int | None:
    with warnings.catch_warnings(action="ignore"):
        try:
            ast.parse("\n".join(lines))
        except SyntaxError as error:
            return min(error.lineno or 1, len(lines)) - 1
        except ValueError:  # Null bytes.
            return None
    return None
