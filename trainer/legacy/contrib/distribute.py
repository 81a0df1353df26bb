"""`tf.contrib.distribute`, for `RunConfig(train_distribute=...)`, which uses only the devices."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common.errors import UsageError


class MirroredStrategy(tf.compat.v1.distribute.MirroredStrategy):
    def __init__(
        self,
        devices: Sequence[str] | None = None,
        num_gpus: int | None = None,
        num_gpus_per_worker: int | None = None,
        cross_device_ops: Any = None,
        auto_shard_dataset: bool = False,  # It concerned only clusters.
        cross_tower_ops: Any = None,
    ) -> None:
        count = num_gpus_per_worker if num_gpus is None else num_gpus
        if devices is None and count is not None:
            devices = [f"GPU:{index}" for index in range(count)] or ["CPU:0"]
        elif count is not None:
            raise UsageError(
                f"Only one of devices and num_gpus may be set; received {devices} and {count}."
            )
        super().__init__(devices, cross_device_ops or cross_tower_ops)


class AllReduceCrossDeviceOps(tf.distribute.NcclAllReduce):
    """Every algorithm gives the same sums, so which one is named makes no difference."""

    def __init__(
        self,
        all_reduce_alg: str = "nccl",
        num_packs: int = 1,
        agg_small_grads_max_bytes: int = 0,
        agg_small_grads_max_group: int = 10,
    ) -> None:
        super().__init__(num_packs)
