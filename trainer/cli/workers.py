"""Decides whether a command runs here, under a supervisor, or on Ray."""

import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tpu_trainer.bootstrap import cluster, loading
from tpu_trainer.cli.commands import COMMANDS
from tpu_trainer.cli.parser import Invocation
from tpu_trainer.common.errors import UsageError
from tpu_trainer.launch import supervisor
from tpu_trainer.launch.on_ray import metrics_relay


def listener() -> Callable[[Mapping[str, Any]], None] | None:
    """What is to hear the metrics, if Ray started this process."""
    return metrics_relay.send if os.environ.get(metrics_relay.VARIABLE) else None


def run_elsewhere(call: Invocation, arguments: Sequence[str]) -> int | None:
    """Returns the exit status, or None if the command is for this process to run."""
    config, flags = call.config, call.flags
    if flags.sidecar and config.is_on_ray:
        raise UsageError("--sidecar is one process, so it takes none of Ray's flags. Drop those.")
    if not call.command.has_workers or flags.check or flags.preflight or flags.sidecar:
        os.environ.pop(cluster.VARIABLE, None)
        return None
    if supervisor.is_supervised():
        supervisor.end_with_the_supervisor()
        _share_the_cores(cluster.current().neighbours)
        return None
    workers = (config.num_replicas or 1) if config.is_on_ray else cluster.current().workers
    if workers > 1 and not config.use_tpu:
        raise UsageError("--use_tpu=false means one replica. Leave it out to use several workers.")
    if config.is_on_ray:
        return _run_on_ray(call, list(arguments), workers)
    return supervisor.supervise(arguments, config.max_restarts) if workers > 1 else None


def for_this_task(call: Invocation) -> Invocation:
    """All of a cluster's tasks get one command line. The evaluator's becomes the sidecar."""
    if "Recipe" not in call.command.groups:
        return call
    tasks, config = cluster.current(), call.config
    config = config.giving(model_dir=config.model_dir or tasks.model_dir)
    command = COMMANDS["eval"] if tasks.is_evaluator else call.command
    return call._replace(command=command, config=config)


def _run_on_ray(call: Invocation, arguments: list[str], workers: int) -> int:
    from tpu_trainer.launch.on_ray import connection

    connection.check_installed()
    loading.load_tensorflow_for_a_driver()
    from tpu_trainer.launch.on_ray import commands

    config = call.config
    if call.command is not COMMANDS["run"] and config.model_dir is None:
        folder = tempfile.mkdtemp(prefix="tpu-trainer-")
        print(f"Warning: No --model_dir was given; using {folder}", file=sys.stderr)
        arguments.append(f"--model_dir={folder}")
    return commands.run_on_workers(
        arguments, config.address, workers, config.use_gpu, config.max_restarts
    )


def _share_the_cores(workers: int) -> None:
    """Each would otherwise start a thread for every core of their one machine."""
    if workers > 1:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(max(1, cores // workers)))
