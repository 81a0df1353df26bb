"""`--help`."""

import textwrap
from collections.abc import Sequence

from absl import flags as absl_flags

from tpu_trainer.cli.commands import COMMANDS
from tpu_trainer.cli.flags import define_flags

_WIDTH = 100
_INDENT = 30


def is_asked_for(arguments: Sequence[str]) -> bool:
    return arguments[0] == "help" or not {"-h", "--help", "--helpfull"}.isdisjoint(arguments)


def help_text(arguments: Sequence[str]) -> str:
    """Describes the command that `arguments` name, or else all of them."""
    flags, groups = define_flags()
    name = " ".join(word for word in arguments if word != "help" and not word.startswith("-"))
    if name in COMMANDS:
        lines = [f"Usage: tpu-trainer {name} [--flag=value ...]", "", COMMANDS[name].summary]
        groups = {group: groups[group] for group in COMMANDS[name].groups}
    else:
        lines = ["Usage: tpu-trainer COMMAND [--flag=value ...]", "", "Commands:"]
        lines += [_entry(name, command.summary) for name, command in COMMANDS.items()]
    for group, names in groups.items():
        lines += ["", f"{group}:", *(_describe(flags[name]) for name in names)]
    return "\n".join(lines)


def _describe(flag: absl_flags.Flag[object]) -> str:
    default = "" if flag.default is None else f"={str(flag.default).lower()}"
    return _entry(f"--{flag.name}{default}", flag.help or "")


def _entry(term: str, meaning: str) -> str:
    return textwrap.fill(
        meaning,
        _WIDTH,
        initial_indent=f"  {term} ".ljust(_INDENT),
        subsequent_indent=" " * _INDENT,
        break_on_hyphens=False,
    )
