"""Finds the command, runs it, and turns its outcome into a last line and an exit status."""

import contextlib
import os
import pkgutil
import sys
from collections.abc import Iterator, Sequence

import tpu_trainer
from tpu_trainer.bootstrap import loading, options
from tpu_trainer.cli import error_report, help_text, parser, startup, workers
from tpu_trainer.cli.commands import COMMANDS, status_of
from tpu_trainer.common import json_text, log, signals
from tpu_trainer.legacy import installer


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a `tpu-trainer` command, and returns its exit status.

    Args:
        arguments: What would follow `tpu-trainer`; the process is then left as it was found, but
            for having loaded TensorFlow. By default the process's own.
    """
    with contextlib.nullcontext() if arguments is None else _restoring_the_process():
        arguments = list(sys.argv[1:] if arguments is None else arguments)
        try:
            with signals.catching():
                return _run(arguments)
        except signals.Stopped as stopped:
            print("tpu-trainer: stopped by a signal", file=sys.stderr)
            return error_report.leave(int(stopped.code or 1))
        except Exception as error:
            return error_report.leave(
                error_report.report(error, from_a_program=arguments[:1] == ["run"])
            )


def _run(arguments: list[str]) -> int:
    if arguments == ["--version"]:
        print(f"tpu-trainer {tpu_trainer.__version__}")
        return 0
    own, program = parser.split_off_program(arguments)
    if not own or help_text.is_asked_for(own):
        print(help_text.help_text(own), file=sys.stdout if own else sys.stderr)
        return 0 if own else 2
    call = parser.parse(own, program)
    with options.using(**call.config.runtime_options(), metrics_listener=workers.listener()):
        if (status := workers.run_elsewhere(call, arguments)) is not None:
            return status
        call = workers.for_this_task(call)
        command, function = call.command, f"{__package__}.{call.command.function}"
        if command is COMMANDS["run"]:
            return int(pkgutil.resolve_name(function)(call))
        with log.shown_plainly():
            if command.loads_tensorflow:
                startup.claim_devices(call)
                loading.load_tensorflow(
                    call.config.device, lambda: startup.trainer_needs_gpus(call)
                )
            result = pkgutil.resolve_name(function)(call)
    print(json_text.dumps(result), flush=True)
    return status_of(result[command.verdict]) if command.verdict else 0


@contextlib.contextmanager
def _restoring_the_process() -> Iterator[None]:
    """A command sets variables for TensorFlow's start, and `run` takes Python's place."""
    variables, path, argv = dict(os.environ), sys.path[:], sys.argv[:]
    main_module = sys.modules["__main__"]
    try:
        with installer.undoing_afterwards():
            yield
    finally:
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update({k: v for k, v in variables.items() if os.environ.get(k) != v})
        sys.path[:], sys.argv[:], sys.modules["__main__"] = path, argv, main_module
