"""Connects to a Ray cluster, and checks that it has resources for the workers."""

import contextlib
import importlib.util
import logging
import os
import re
import socket
from collections.abc import Iterator

from tpu_trainer.bootstrap import options
from tpu_trainer.common.background import Background
from tpu_trainer.common.errors import UnreachableError, UsageError

LOCAL = "local"


def check_installed() -> None:
    """Call before importing the rest of this package."""
    if importlib.util.find_spec("ray") is None:
        raise UsageError(
            "Running on Ray needs an extra. In your clone of tpu-trainer, run "
            "`pip install '.[ray]'`."
        )
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_worker_niceness", "0")  # Or any other process would starve them.


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connects for the block, unless the process is already connected, as a Tune trial is."""
    _check_address(address or LOCAL)
    import ray

    if ray.is_initialized():
        yield
        return
    is_local = address in (None, LOCAL)
    arguments = {"include_dashboard": False} if is_local else {}

    def connect() -> None:
        ray.init(address or LOCAL, logging_level=logging.ERROR, log_to_driver=False, **arguments)

    # On the main thread Ray would take over SIGTERM. Its processes live only as long as the thread
    # that started them.
    thread = Background("Ray")
    try:
        thread.submit(connect).result(None if is_local else options.current().join_timeout)
    except (ConnectionError, TimeoutError) as error:
        raise _unreachable(address, error) from None
    try:
        yield
    finally:
        ray.shutdown()
        thread.close()


def check_room(workers: int, use_gpu: bool, may_grow: bool) -> None:
    """Raises unless the workers fit. The request also makes an autoscaler add nodes."""
    import ray

    need = {"GPU": 1} if use_gpu else {"CPU": 1}
    (kind,) = need
    if may_grow or ray.cluster_resources().get(kind, 0) >= workers:
        group = ray.util.placement_group([need] * workers)
        is_ready = group.wait(options.current().join_timeout * 2 / 3)
        ray.util.remove_placement_group(group)
        if is_ready:
            return
    raise UsageError(
        f"{workers} workers need a free {kind} each; the Ray cluster has "
        f"{ray.available_resources().get(kind, 0):g} free, of "
        f"{ray.cluster_resources().get(kind, 0):g}. Lower --num_replicas, add machines, or raise "
        "TPU_TRAINER_JOIN_TIMEOUT while an autoscaler does."
    )


def _check_address(address: str) -> None:
    if address in (LOCAL, "auto"):
        return
    match = re.fullmatch(r"\[?([\w.:-]+?)\]?:([0-9]{1,5})", address)
    if not match or int(match[2]) >= 2**16:
        raise UsageError(f"--address must be local, auto or HOST:PORT; received {address!r}.")
    try:  # Ray would try for minutes.
        socket.create_connection((match[1], int(match[2])), timeout=10).close()
    except (OSError, UnicodeError) as error:
        raise _unreachable(address, error) from None


def _unreachable(address: str | None, error: Exception) -> UnreachableError:
    reason = str(error).partition(". ")[0] or "no answer"
    return UnreachableError(
        f"No Ray cluster answers at --address={address} ({reason}). Check it with `ray status`, "
        "or use --address=local."
    )
