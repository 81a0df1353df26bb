"""Finds the command, runs it, and turns its outcome into a last line and an exit status."""

import pkgutil
import signal
import sys
from collections.abc import Sequence

import tpu_trainer
from tpu_trainer.cli import parsing, usage
from tpu_trainer.cli.flags import COMMANDS
from tpu_trainer.common.errors import TrainerError, UsageError


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except TrainerError as error:
        print(f"tpu-trainer: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        print("tpu-trainer: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT


def _run(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        print(f"tpu-trainer {tpu_trainer.__version__}")
        return 0
    arguments, program = parsing.split_off_program(arguments)
    if not arguments or usage.is_asked_for(arguments):
        print(usage.help_text(arguments), file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    command, flags = parsing.parse(arguments)
    if command is COMMANDS["run"]:
        return int(pkgutil.resolve_name(command.function)(flags, program))
    # Everything above is quick. From here on TensorFlow is loaded.
    from tpu_trainer.cli import startup

    startup.load_tensorflow(flags.device)
    from tpu_trainer.common import json_files

    print(json_files.dumps(pkgutil.resolve_name(command.function)(flags)), flush=True)
    return 0
