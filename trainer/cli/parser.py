"""Turns arguments into a command and its flags, or into one clear complaint."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from absl import flags as absl_flags

from tpu_trainer.cli.commands import COMMANDS, Command
from tpu_trainer.cli.flags import COMMAND_FLAGS, FLAGS, MODES, CommandFlags, define_flags
from tpu_trainer.common.errors import UsageError
from tpu_trainer.experiment.config import ExperimentConfig, nearest

_WAYS_TO_RUN = ("check", "preflight", "sidecar")  # A program is run in one at most.


class Invocation(NamedTuple):
    command: Command
    config: ExperimentConfig
    flags: CommandFlags
    paths: list[str]  # The arguments that are not flags. For `run`, the program and its own.


def split_off_program(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """For `run`, parts our arguments from the program and its own. Other commands have none."""
    if arguments[:1] != ["run"]:
        return list(arguments), []
    end = 1
    while end < len(arguments) and arguments[end].startswith("-") and arguments[end] != "-m":
        if arguments[end] == "--":
            return list(arguments[:end]), list(arguments[end + 1 :])
        name = _with_underscores(arguments[end]).lstrip("-")
        end += 2 if name in FLAGS and FLAGS[name].kind is not bool else 1
    return list(arguments[:end]), list(arguments[end:])


def parse(arguments: Sequence[str], program: Sequence[str] = ()) -> Invocation:
    values = define_flags()
    words, paths = _parse_flags(values, arguments), list(program)
    given = {name: values[name].value for name in FLAGS if values[name].present}
    own = {k: COMMAND_FLAGS[k].checked(k, v) for k, v in given.items() if k in COMMAND_FLAGS}
    flags = CommandFlags(**own)
    verb = words[0] if words and words[0] in COMMANDS else flags.mode
    if verb and verb != "run" and COMMANDS[verb].arguments:
        words, paths = [verb], words[1:] if words[:1] == [verb] else words
    name = _command_name(words, flags.mode)
    for flag in sorted(given.keys() - set(COMMANDS[name].flags)):
        raise UsageError(f"{name} has no flag --{flag}. See `tpu-trainer {name} --help`.")
    if len(ways := [f"--{each}" for each in _WAYS_TO_RUN if own.get(each)]) > 1:
        raise UsageError(f"Only one of {' and '.join(ways)} may be given; received them all.")
    config = ExperimentConfig.of(**{k: v for k, v in given.items() if k not in own})
    return Invocation(COMMANDS[name], config, flags, paths)


def _parse_flags(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> list[str]:
    """Returns the arguments that are not flags."""
    try:
        return list(flags(["tpu-trainer", *map(_with_underscores, arguments)])[1:])
    except absl_flags.UnrecognizedFlagError as error:
        hint = _suggest(error.flagname, flags, prefix="--")
        raise UsageError(f"There is no flag --{error.flagname}. {hint}") from None
    except absl_flags.Error as error:
        raise UsageError(f"{str(error).rstrip('.')}. See `tpu-trainer --help`.") from None


def _with_underscores(argument: str) -> str:
    if argument.partition("=")[0] == "-n":
        return "--num_replicas" + argument[2:]
    if not argument.startswith("--"):
        return argument
    name, equals, value = argument[2:].partition("=")
    name = name.replace("-", "_")
    return f"--{'no' + name[3:] if name.startswith('no_') else name}{equals}{value}"


def _command_name(words: list[str], mode: str | None) -> str:
    name = " ".join(words).replace("-", "_") or mode or "train_and_eval"
    if name not in COMMANDS:
        if words[-1].lower() in ("true", "false"):
            raise UsageError(f"A switch takes its value after `=`, as in --use_tpu={words[-1]}.")
        raise UsageError(f"There is no command {' '.join(words)!r}. {_suggest(name, COMMANDS)}")
    is_free = name == "preflight" or (name not in MODES and mode == "train_and_eval")
    if mode not in (None, name) and not is_free:
        raise UsageError(f"--mode must agree with the command; received {name} and --mode={mode}.")
    return name


def _suggest(given: str, known: Iterable[str], prefix: str = "") -> str:
    return nearest(given, known, prefix, cutoff=0.5) or "See `tpu-trainer --help`."
