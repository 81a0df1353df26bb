"""Decides whether a command runs here, under a supervisor, or on Ray."""

import os
import sys
import tempfile
from collections.abc import Sequence

from absl.flags import FlagValues

from tpu_trainer.cli.commands import COMMANDS, Command
from tpu_trainer.common.errors import UsageError
from tpu_trainer.jobs import supervising
from tpu_trainer.machine import cluster


def run_elsewhere(command: Command, flags: FlagValues, arguments: Sequence[str]) -> int | None:
    """Returns the exit status, or None if the command is for this process to run."""
    if "Workers" not in command.groups or flags.check or flags.preflight:
        os.environ.pop(cluster.VARIABLE, None)
        return None
    if supervising.is_supervised():
        supervising.end_with_the_supervisor()
        _share_the_cores(cluster.current().neighbours)
        return None
    on_ray = flags.address is not None or flags.num_replicas or flags.use_gpu
    workers = flags.num_replicas if on_ray else cluster.current().workers
    if (workers or 1) > 1 and not flags.use_tpu:
        raise UsageError("--use_tpu=false means one replica. Leave it out to use several workers.")
    if on_ray:
        return _run_on_ray(command, flags, list(arguments))
    return supervising.supervise(arguments, flags.max_restarts) if workers > 1 else None


def for_this_task(command: Command, flags: FlagValues) -> Command:
    """All of a cluster's tasks get one command line. The evaluator's becomes the sidecar."""
    if "Recipe" not in command.groups:
        return command
    tasks = cluster.current()
    flags.model_dir = flags.model_dir or tasks.model_dir
    return COMMANDS["eval"] if tasks.is_evaluator else command


def _run_on_ray(command: Command, flags: FlagValues, arguments: list[str]) -> int:
    from tpu_trainer.cli import startup
    from tpu_trainer.jobs.on_ray import connecting

    connecting.check_installed()
    startup.load_tensorflow_for_a_driver()
    from tpu_trainer.jobs.on_ray import commands

    if command is not COMMANDS["run"] and flags.model_dir is None:
        folder = tempfile.mkdtemp(prefix="tpu-trainer-")
        print(f"Warning: No --model_dir was given; using {folder}", file=sys.stderr)
        arguments.append(f"--model_dir={folder}")
    return commands.run_on_workers(
        arguments, flags.address, flags.num_replicas or 1, flags.use_gpu, flags.max_restarts
    )


def _share_the_cores(workers: int) -> None:
    """Each would otherwise start a thread for every core of their one machine."""
    if workers > 1:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(max(1, cores // workers)))
