"""The number of replicas that a program assumes, when its `TPUConfig` leaves that to the TPU.

Such a program may still be told the TPU's size, and pass it to its `model_fn` in `params`, to work
out the global batch and the learning rate. On any other number of replicas those would be wrong.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tpu_trainer.common.log import logger
from tpu_trainer.devices import Placement
from tpu_trainer.estimator.tpu_config import TPUConfig


def place(
    find: Callable[[int | None], Placement],
    config: TPUConfig,
    params: Any,
    batch_sizes: Iterable[int | None],
) -> Placement:
    """`find` places a number of replicas, or one on each device if it is given None."""
    placement = find(config.num_shards)
    key, assumed = _in_params(params, config.num_cores_per_replica or 1)
    if config.num_shards or not assumed or assumed == placement.replicas:
        return placement
    divisible = all((size or 0) % assumed == 0 for size in batch_sizes)
    if divisible and not placement.is_tpu and assumed % placement.workers.count == 0:
        logger.warning(
            "TPUConfig sets no num_shards, so params[%r] gives the replicas: %d. If it means "
            "something else, set num_shards, or use `run --num_shards`.",
            key,
            assumed,
        )
        return find(assumed)
    logger.warning(
        "params[%r] implies %d replica(s), but %d will run. If the program works out its batch or "
        "learning rate from it, make the two agree.",
        key,
        assumed,
        placement.replicas,
    )
    return placement


def _in_params(params: Any, cores_per_replica: int) -> tuple[str, int]:
    """The key that gives the replicas, and their number; 0 if none does."""
    for key, per_replica in (("num_shards", 1), ("num_cores", cores_per_replica)):
        value = params.get(key) if isinstance(params, Mapping) else getattr(params, key, None)
        if type(value) is int and value > 0:
            return key, value // per_replica
    return "", 0
