"""Compiles a lowered step with libtpu in a subprocess, and parses the result."""

import dataclasses
import importlib.util
import json
import os
import pathlib
import re
import subprocess
import sys
import tempfile

from tpu_trainer.bootstrap import runtime
from tpu_trainer.common.errors import TrainerError
from tpu_trainer.preflight.accelerators import Accelerator

NOT_INSTALLED = (
    "The TPU compiler is not installed. It is an extra for Linux on x86-64: in your clone of "
    "tpu-trainer, run `pip install '.[preflight]'`."
)
_ENVIRONMENT = {
    # Without these, libtpu asks the cloud's metadata server what machine this is.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "JAX_PLATFORMS": "cpu",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
}
_AMOUNT = r"([0-9.]+)([KMGT]?)(?:i?B)?"


@dataclasses.dataclass(frozen=True)
class Compiled:
    """Figures for one core. A step that is too large has only its memory."""

    hbm_bytes: int
    usable_bytes: int | None = None  # Set when it does not fit.
    resident_bytes: int | None = None  # Variables and the batch. The rest is temporary.
    flops: int | None = None
    bytes_moved: int | None = None


class RejectedError(TrainerError):
    """The compiler rejected the step. The message is the compiler's own."""


def is_installed() -> bool:
    """Whether JAX and a usable libtpu are installed. tensorflow-tpu's libtpu is too old."""
    has_both = all(map(importlib.util.find_spec, ("jax", "libtpu")))
    return has_both and not runtime.version_of("tensorflow-tpu")


def compile_for(accelerator: Accelerator, module: str, cores_per_replica: int = 1) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="preflight-") as folder:
        step, result = pathlib.Path(folder, "step.mlir"), pathlib.Path(folder, "result.json")
        step.write_text(module)
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("TPU_", "XLA_"))}
        program = pathlib.Path(__file__).with_name("compiler_process.py")
        counts = map(str, (accelerator.cores, cores_per_replica))
        target = accelerator.chip.generation, accelerator.topology, *counts
        done = subprocess.run(
            [sys.executable, "-P", program, step, *target, result],
            env=inherited | _ENVIRONMENT,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        if not result.exists():
            said = done.stderr.decode(errors="replace").strip().splitlines() or ["nothing"]
            raise TrainerError(
                f"The TPU compiler failed for {accelerator.name} with status {done.returncode}, "
                f"which says nothing about the model. It said: {said[-1]}"
            )
        found = json.loads(result.read_text())
    if "error" in found:
        return too_large(found["error"])
    total = found["resident_bytes"] + found["temporary_bytes"] + found["code_bytes"]
    return Compiled(
        total,
        accelerator.memory_bytes if total > accelerator.memory_bytes else None,
        found["resident_bytes"],
        int(found["flops"]),
        int(found["bytes_moved"]),
    )


def too_large(error: str) -> Compiled:
    """Parses the sizes in an out-of-memory error. Any other error raises `RejectedError`."""
    if used := re.search(rf"Used {_AMOUNT} of {_AMOUNT} hbm", error):
        return Compiled(_bytes(*used.group(1, 2)), _bytes(*used.group(3, 4)))
    if used := re.search(rf"\({_AMOUNT}\) exceeds available HBM \({_AMOUNT}\)", error):
        return Compiled(_bytes(*used.group(1, 2)), _bytes(*used.group(3, 4)))
    if one := re.search(r"Allocation \(size=(\d+)\) would exceed memory \(size=(\d+)\)", error):
        return Compiled(int(one[1]), int(one[2]))
    raise RejectedError(error)


def _bytes(number: str, unit: str) -> int:
    return int(float(number) * 1024 ** " KMGT".index(unit or " "))
