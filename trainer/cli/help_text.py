"""`--help`."""

import textwrap
from collections.abc import Sequence

from tpu_trainer.cli.commands import COMMANDS
from tpu_trainer.cli.flags import FLAGS
from tpu_trainer.models.catalog import RECIPES

_WIDTH = 100
_INDENT = 30
_HEADINGS = {"Params": "Short for --params, where the recipe has a param of that name"}


def is_asked_for(arguments: Sequence[str]) -> bool:
    return arguments[0] == "help" or not {"-h", "--help", "--helpfull"}.isdisjoint(arguments)


def help_text(arguments: Sequence[str]) -> str:
    """Describes the command that `arguments` name, or else all of them."""
    words = [word for word in arguments if word != "help" and not word.startswith("-")]
    names = (" ".join(words[:count]).replace("-", "_") for count in (2, 1))
    name = next((each for each in names if each in COMMANDS), None)
    if name:
        command = COMMANDS[name]
        usage = f"Usage: tpu-trainer {name} [--flag=value ...] {command.arguments}"
        lines, groups = [usage.rstrip(), "", command.summary], command.groups
    else:
        lines = ["Usage: tpu-trainer COMMAND [--flag=value ...]", "", "Commands:"]
        lines += [_entry(name, command.summary) for name, command in COMMANDS.items()]
        groups = tuple(dict.fromkeys(each.group for each in FLAGS.values()))
    for group in groups:
        lines += ["", f"{_HEADINGS.get(group, group)}:"]
        lines += [_describe(name) for name, each in FLAGS.items() if each.group == group]
    return "\n".join(lines)


def _describe(name: str) -> str:
    flag = FLAGS[name]
    default = "" if flag.default is None else f"={str(flag.default).lower()}"
    ours = f" Ours are {', '.join(RECIPES)}." if name == "config" else ""
    return _entry(f"--{name}{default}", flag.help + ours)


def _entry(term: str, meaning: str) -> str:
    return textwrap.fill(
        meaning,
        _WIDTH,
        initial_indent=f"  {term} ".ljust(_INDENT),
        subsequent_indent=" " * _INDENT,
        break_on_hyphens=False,
    )
