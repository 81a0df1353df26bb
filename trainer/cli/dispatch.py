"""Finds the command, runs it, and turns its outcome into a last line and an exit status."""

import os
import pkgutil
import sys
from collections.abc import Sequence

import tpu_trainer
from tpu_trainer.cli import failing, parsing, usage
from tpu_trainer.cli.flags import COMMANDS
from tpu_trainer.common import signals


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with signals.catching():
            return _run(arguments)
    except signals.Stopped as stopped:
        print("tpu-trainer: stopped by a signal", file=sys.stderr)
        return int(stopped.code or 1)
    except Exception as error:
        return failing.report(error, from_a_program=arguments[:1] == ["run"])


def _run(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        print(f"tpu-trainer {tpu_trainer.__version__}")
        return 0
    arguments, program = parsing.split_off_program(arguments)
    if not arguments or usage.is_asked_for(arguments):
        print(usage.help_text(arguments), file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    command, flags = parsing.parse(arguments)
    if flags.stall_timeout:
        os.environ["TPU_TRAINER_STALL_TIMEOUT"] = str(flags.stall_timeout)
    if command is COMMANDS["run"]:
        return int(pkgutil.resolve_name(command.function)(flags, program))
    # Everything above is quick. From here on TensorFlow is loaded.
    from tpu_trainer.cli import startup

    if command is COMMANDS["eval"] and not flags.tpu:
        startup.leave_accelerators_to_the_trainer()
    startup.load_tensorflow(flags.device)
    from tpu_trainer.common import json_files

    print(json_files.dumps(pkgutil.resolve_name(command.function)(flags)), flush=True)
    return 0
