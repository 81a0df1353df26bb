"""Runs a `tpu-trainer` command on each Ray worker, and shows the chief's output on the driver.

Ray Train sets `TF_CONFIG`. The command runs in a process of its own, as it would under that
variable anywhere, so that it has the main thread, the signals and a fresh TensorFlow.
"""

import contextlib
import functools
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import IO, Any

import ray

from tpu_trainer.common import signals
from tpu_trainer.common.errors import DevicesLostError
from tpu_trainer.launch import supervisor
from tpu_trainer.launch.on_ray import group, metrics_relay

_PASSED_ON = ("TF_", "TPU_TRAINER_", "HF_", "TFDS_")
_LAST_LINES = 30


def run_on_workers(
    arguments: Sequence[str], address: str | None, workers: int, use_gpu: bool, most_restarts: int
) -> int:
    """Returns the exit status."""
    settings = {
        k: v for k, v in os.environ.items() if k.startswith(_PASSED_ON) and k != "TF_CONFIG"
    }
    work = functools.partial(_work, list(arguments), os.getcwd(), settings)
    with group.started(work, address, workers, use_gpu, most_restarts) as team:
        try:
            return _follow(team)
        except signals.Stopped:
            team.give(group.STOP)
            with contextlib.suppress(DevicesLostError):
                _follow(team)
            raise


def _follow(team: group.Group) -> int:
    status, latest = 0, {}
    for kind, content in team.messages():
        if kind == "failed" and not status:
            status, explanation = content
            sys.stderr.write(explanation)
        elif kind == "metrics":
            latest.update(content)
            _tell_tune(latest)
        elif kind in ("stdout", "stderr"):
            print(content, end="", file=getattr(sys, kind), flush=True)
    return status


def _tell_tune(metrics: Mapping[str, Any]) -> None:
    """A scheduler wants its metric in every report, so none is made before an evaluation."""
    from ray import tune

    if "loss" in metrics and ray.get_runtime_context().get_actor_id():
        with contextlib.suppress(RuntimeError):  # This actor is no trial.
            tune.report(dict(metrics))


def _work(
    arguments: list[str], folder: str, settings: Mapping[str, str], mailbox: Any, rank: int
) -> None:
    restarts = ray.get(mailbox.check_in.remote(rank))
    said: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
    if restarts and rank == 0:
        said.put(("stderr", f"tpu-trainer: restarting from the last checkpoint ({restarts})\n"))
    if ray.get(mailbox.exchange.remote([])) == group.STOP:
        return
    # Ray Train asks for tf-keras, and Ray for one thread, whatever the machine has.
    ours = {
        k: v for k, v in os.environ.items() if k not in ("TF_USE_LEGACY_KERAS", "OMP_NUM_THREADS")
    }
    child = supervisor.start(
        arguments,
        restarts,
        {**ours, **settings, metrics_relay.VARIABLE: "1", "PYTHONUNBUFFERED": "1"},
        cwd=folder if os.path.isdir(folder) else None,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    )
    try:
        log, was_stopped = _relay(child, said, mailbox, is_chief=rank == 0)
    finally:
        child.kill()
    status = child.returncode
    if status and not was_stopped:
        if supervisor.was_lost(status):
            raise RuntimeError(f"worker {rank} ended with status {status}")
        explanation = "" if rank == 0 else "".join(f"worker {rank}: {line}" for line in log)
        ray.get(mailbox.exchange.remote([("failed", (status, explanation))]))
        ray.get(mailbox.give.remote(group.STOP))


def _relay(
    child: "subprocess.Popen[str]",
    said: "queue.SimpleQueue[tuple[str, Any]]",
    mailbox: Any,
    is_chief: bool,
) -> tuple[list[str], bool]:
    """Returns the end of the child's log, and whether it was told to stop."""

    def read(kind: str, stream: IO[str]) -> None:
        for line in stream:
            text, metrics = metrics_relay.split(line)
            said.put((kind, text))
            if metrics:
                said.put(("metrics", metrics))

    streams = {"stdout": child.stdout, "stderr": child.stderr}
    readers = [threading.Thread(target=read, args=each, daemon=True) for each in streams.items()]
    for reader in readers:
        reader.start()
    log: list[str] = []
    was_stopped = has_ended = False
    while not has_ended:
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(group.POLL_SECS)
            has_ended = True
            for reader in readers:
                reader.join(5)
        messages = [said.get() for _ in range(said.qsize())]
        log = [*log, *(text for kind, text in messages if kind == "stderr" and text)][-_LAST_LINES:]
        order = ray.get(mailbox.exchange.remote(messages if is_chief else []))
        if order == group.STOP and not was_stopped:
            was_stopped = True
            child.send_signal(signal.SIGTERM)
    return log, was_stopped
