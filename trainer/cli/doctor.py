"""`doctor`. TensorFlow is loaded in another process, since a wrong install may abort it."""

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import tpu_trainer
from tpu_trainer.bootstrap import chips, runtime
from tpu_trainer.cli.parser import Invocation
from tpu_trainer.common.errors import TrainerError
from tpu_trainer.preflight import compiler

_PACKAGES = (
    "tensorflow", "tensorflow-tpu", "libtpu", "keras", "tf-keras", "tensorflow-datasets",
    "cloud-tpu-client", "jax", "ray",
)  # fmt: skip
_PATIENCE_SECS = 600
_FATAL = re.compile(r"F\d{4} |[-\d]+ [:.\d]+: F ")  # As Abseil and TensorFlow log it.


def doctor(call: Invocation) -> dict[str, Any]:
    versions = {"tpu-trainer": tpu_trainer.__version__, "python": platform.python_version()}
    versions |= {name: found for name in _PACKAGES if (found := runtime.version_of(name))}
    problems = list(dict.fromkeys(_problems_with_packages(versions)))
    seen = {} if problems else _look_with_tensorflow(call.flags.selftest)
    problems += seen.get("problems", [])
    rows = {
        **versions,
        "TPU chips": chips.find() or "none",
        "Named TPU": runtime.tpu_in_environment() or "none",
        "Devices": ", ".join(seen.get("devices", ["unknown"])),
        "Preflight": "ready" if compiler.is_installed() else "no compiler, so no memory check",
        "Self-test": seen.get("selftest", {}).get("summary", "not run"),
    }
    print(*(f"{name + ':':<22}{value}" for name, value in rows.items()), sep="\n")
    print(*(f"Fix: {problem}" for problem in problems or ["nothing."]), sep="\n")
    return {**seen, "ok": not problems, "versions": versions, "problems": problems}


def _problems_with_packages(versions: dict[str, str]) -> Iterator[str]:
    try:
        runtime.set_variables()
        runtime.check_chips_are_ours()
    except TrainerError as error:
        yield str(error)
    found = runtime.chips_to_use()
    if found and (problem := runtime.problem_with(found)):
        yield problem
    tensorflow = versions.get("tensorflow-tpu") or versions.get("tensorflow")
    series = ".".join((tensorflow or "").split(".")[:2])
    if tensorflow and not versions.get("tf-keras", "").startswith(f"{series}."):
        yield (
            f"Legacy programs need the tf-keras of TensorFlow {series}; this environment has "
            f"{versions.get('tf-keras')}. Run: pip install --no-deps 'tf-keras=={series}.*'"
        )


def _look_with_tensorflow(trains: bool) -> dict[str, Any]:
    command = [sys.executable, "-m", f"{__package__}.selftest", *(["train"] if trains else [])]
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PATIENCE_SECS)
    except subprocess.TimeoutExpired:
        return {"problems": [f"TensorFlow hung for {_PATIENCE_SECS} s. Is the device in use?"]}
    if done.returncode:
        cause = _cause_in(os.fsdecode(done.stderr))
        return {"problems": [f"TensorFlow failed with status {done.returncode}: {cause}"]}
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _cause_in(stderr: str) -> str:
    """An exception comes last, but an abort's reason is followed by its stack."""
    lines = stderr.strip().splitlines() or ["nothing"]
    return next(filter(_FATAL.match, lines), lines[-1])
