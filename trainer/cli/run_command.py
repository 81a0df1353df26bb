"""`run`: an unedited program in place of a recipe."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from tpu_trainer.bootstrap import gpus, loading, options, runtime
from tpu_trainer.cli.commands import status_of
from tpu_trainer.cli.parser import Invocation
from tpu_trainer.common import json_text
from tpu_trainer.common.errors import UsageError
from tpu_trainer.experiment.metric import Metric
from tpu_trainer.experiment.program_sidecar import ProgramSidecar
from tpu_trainer.legacy import launcher
from tpu_trainer.preflight.accelerators import Accelerator


def run(call: Invocation) -> int:
    """`call.paths` is what would follow `python`. Returns the exit status."""
    flags, config = call.flags, call.config
    if not call.paths or call.paths == ["-m"]:
        raise UsageError(
            "run needs a program: `tpu-trainer run SCRIPT ...` or `run -m MODULE ...`."
        )
    if config.largest_batch and flags.preflight is None:
        raise UsageError("--largest_batch is part of a preflight. Add --preflight=v5e-8, say.")
    for name in sorted(config.given & {"best_metric", "higher_is_better", "eval_timeout"}):
        if not flags.sidecar:
            raise UsageError(f"With run, --{name} is for the sidecar. Add --sidecar.")
    if flags.check:
        return _check(call)
    with options.using(num_shards=config.num_shards, progress_hook=_progress_hook()):
        os.environ.update(options.for_child_processes())
        if flags.preflight is not None:
            return _preflight(call, Accelerator.named(flags.preflight))
        if flags.sidecar:
            _as_the_sidecar(call)
        else:
            _prepare(call)()
    return 0


def _prepare(call: Invocation) -> Callable[[], object]:
    flags = call.flags
    return launcher.prepare(call.paths, _version(flags.tensorflow), _version(flags.tf_keras))


def _version(flag: str) -> int | None:
    return None if flag == "auto" else int(flag)


def _progress_hook() -> Callable[[], Any] | None:
    """The program has loaded TensorFlow by the time that the hook is made."""

    def make() -> Any:
        from tpu_trainer.experiment.progress import ProgramProgress

        return ProgramProgress()

    return make if sys.stderr.isatty() else None


def _as_the_sidecar(call: Invocation) -> None:
    """It leaves the machine's TPU to the trainer, and its GPUs too unless some were named."""
    sidecar = ProgramSidecar(call.config.eval_timeout, Metric.of(call.config))
    runtime.leave_chips_alone()
    if not gpus.were_chosen():
        os.environ[gpus.VISIBLE_VARIABLE] = ""
    start = _prepare(call)
    try:
        with options.using(sidecar=sidecar):
            start()
    except SystemExit as ending:
        if ending.code:
            raise
    if not sidecar.has_started:
        raise UsageError(
            "--sidecar needs a call of evaluate or train_and_evaluate; the program ended without "
            "one. Pass its own flag for that, such as --do_eval."
        )


def _preflight(call: Invocation, accelerator: Accelerator) -> int:
    runtime.leave_chips_alone()
    start = _prepare(call)
    importlib.import_module("tensorflow")  # First, since the old names are put back as it loads.
    from tpu_trainer.experiment import preflight

    with preflight.diverted(accelerator, call.config.largest_batch) as result:
        start()
    print(json_text.dumps(result))
    return status_of(result["fits"])


def _check(call: Invocation) -> int:
    from tpu_trainer.legacy import installer, source_check

    installer.install_for(None, 2)
    loading.load_tensorflow(device=None)
    report = source_check.check(call.paths, _version(call.flags.tensorflow))
    summary = report.summary()
    print(*report.findings, json_text.dumps(summary), sep="\n")
    return int(bool(summary["missing"]))
