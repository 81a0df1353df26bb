"""Shares a machine's GPUs among the tasks of `TF_CONFIG` that run on it.

Left alone, each would take nearly all the memory of every GPU.
"""

import os
import pathlib

from tpu_trainer.bootstrap import cluster
from tpu_trainer.common.errors import UsageError

VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
_DEVICE_FILES = pathlib.Path("/dev")


def count() -> int:
    """A container has a device file only for each GPU that it was given."""
    return len(list(_DEVICE_FILES.glob("nvidia[0-9]*")))


def were_chosen() -> bool:
    """Whether the user, Ray or a batch system has named this process's GPUs."""
    return bool(os.environ.get(VISIBLE_VARIABLE))


def allocate_on_demand() -> None:
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")


def share(may_hide: bool = True) -> None:
    """Call before TensorFlow loads. Workers get equal shares, and other tasks beside them none."""
    try:
        tasks = cluster.current()
    except UsageError:
        return  # It is reported when an estimator needs the cluster.
    beside, present = tasks.local_addresses, count()
    if not (tasks.most_neighbours > 1 if tasks.trains else beside):
        return
    if not may_hide or not present or VISIBLE_VARIABLE in os.environ:
        allocate_on_demand()  # The others may have been given the same ones.
    elif not tasks.trains:
        os.environ[VISIBLE_VARIABLE] = ""
    else:
        # A worker with a machine to itself gets no more, since all must have as many replicas.
        rank, each = beside.index(tasks.addresses[tasks.index]), present // tasks.most_neighbours
        mine = range(rank * each, (rank + 1) * each) or [rank % present]
        os.environ[VISIBLE_VARIABLE] = ",".join(map(str, mine))
        if not each:
            allocate_on_demand()
