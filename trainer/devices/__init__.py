"""Finds the TPU, the GPUs or the CPU, and makes the strategy that runs on them.

Other packages import only the names below.
"""

from tpu_trainer.devices import cloud, session_config, topology, tpu, workers
from tpu_trainer.devices.collectives import Channel
from tpu_trainer.devices.cross_device import all_reduce
from tpu_trainer.devices.placement import (
    Placement,
    best_local_device,
    from_strategy,
    on_workers,
    tpu_or_fallback,
    with_shards,
)
from tpu_trainer.devices.workers import ALONE, Workers, joined

__all__ = [
    "ALONE",
    "Channel",
    "Placement",
    "Workers",
    "all_reduce",
    "best_local_device",
    "cloud",
    "from_strategy",
    "joined",
    "on_workers",
    "session_config",
    "topology",
    "tpu",
    "tpu_or_fallback",
    "with_shards",
    "workers",
]
