"""`TPUConfig`: the replicas, the loop length and the input mode, on a TPU or any other device."""

import collections
import re
import sys
from typing import Any, Final, NamedTuple, Self

from tpu_trainer.bootstrap import cluster, options
from tpu_trainer.common.errors import UnsupportedError, UsageError, check_positive_integer

_SECONDS = {"s": 1, "m": 60, "h": 3600}
_CORES_PER_REPLICA = (1, 2, 4, 8, 16, 32, 64, 128)


class InputPipelineConfig:
    """How batches get from `input_fn` to the replicas. It is a setting of `TPUConfig`.

    Attributes:
        PER_SHARD_V1: `input_fn` is called once for each replica. For training only.
        PER_HOST_V1: `input_fn` is called once for each host, and each batch is split among that
            host's replicas. The default.
        PER_HOST_V2: `input_fn` is called once for each host, with a replica's batch size, and the
            replicas take consecutive batches.
        BROADCAST: `input_fn` is called once, and every replica gets the whole batch.
        SLICED: `input_fn` is called once, and each batch is split among all replicas. For
            evaluation and prediction.
    """

    PER_SHARD_V1: Final = 1
    PER_HOST_V1: Final = 2
    PER_HOST_V2: Final = 3
    BROADCAST: Final = 4
    SLICED: Final = 5


class LoopLength(NamedTuple):
    """A number of iterations, or a time."""

    iterations: int | None = None
    secs: int | None = None

    @property
    def most_iterations(self) -> int:
        return self.iterations or sys.maxsize

    @classmethod
    def parse(cls, iterations_per_loop: int | str) -> "LoopLength":
        match = re.fullmatch(r"([1-9][0-9]*)([smh]?)", str(iterations_per_loop))
        if match is None:
            raise UsageError(
                "iterations_per_loop must be a positive integer, or a time such as '30s', '5m' "
                f"or '1h'; received {iterations_per_loop!r}."
            )
        amount, unit = int(match[1]), match[2]
        return cls(secs=amount * _SECONDS[unit]) if unit else cls(iterations=amount)


class TPUConfig(
    collections.namedtuple(
        "TPUConfig",
        "iterations_per_loop num_shards num_cores_per_replica per_host_input_for_training "
        "tpu_job_name initial_infeed_sleep_secs input_partition_dims "
        "eval_training_input_configuration experimental_host_call_every_n_steps "
        "experimental_allow_per_host_v2_parallel_get_next experimental_feed_hook",
    )
):
    """The settings of a `TPUEstimator` that apply when `use_tpu=True`, on any device.

    Args:
        iterations_per_loop: The steps between two calls of the hooks, or a time such as "60s", "5m"
            or "1h". Longer loops have less overhead; 100 to 1000 is usual on a TPU.
        num_shards: The number of replicas. On a TPU they must use all of its cores; elsewhere they
            may share a device. None means `run --num_shards`, or else one for each device.
        num_cores_per_replica: A power of two, up to 128. On a TPU each replica is spread over this
            many cores. Elsewhere it runs whole.
        per_host_input_for_training: An `InputPipelineConfig`. True means `PER_HOST_V1`, and False
            `PER_SHARD_V1`.
        input_partition_dims: How a TPU splits the inputs over a replica's cores: a list of an entry
            for the features and, if wanted, one for the labels. An entry is None, the number of
            parts along each axis, such as `[1, 2, 2, 1]`, or a dictionary of those. It needs
            `num_cores_per_replica` and `PER_HOST_V2`.
        eval_training_input_configuration: `PER_HOST_V1`, or `SLICED` to split evaluation and
            prediction batches whatever training does.
        experimental_host_call_every_n_steps: Runs a training `host_call` only once in this many
            steps.
        experimental_feed_hook: Must be None.
        tpu_job_name, initial_infeed_sleep_secs: Have no effect.
        experimental_allow_per_host_v2_parallel_get_next: Has no effect.

    Raises:
        UsageError: If a value is out of range.
        UnsupportedError: For a feed hook.
    """

    __slots__ = ()

    def __new__(
        cls,
        iterations_per_loop: int | str = 2,
        num_shards: int | None = None,
        num_cores_per_replica: int | None = None,
        per_host_input_for_training: int = True,
        tpu_job_name: str | None = None,
        initial_infeed_sleep_secs: int | None = None,
        input_partition_dims: Any = None,
        eval_training_input_configuration: int = InputPipelineConfig.PER_HOST_V1,
        experimental_host_call_every_n_steps: int = 1,
        experimental_allow_per_host_v2_parallel_get_next: bool = False,
        experimental_feed_hook: Any = None,
    ) -> Self:
        LoopLength.parse(iterations_per_loop)
        if num_shards is None:
            num_shards = options.current().num_shards
        else:
            check_positive_integer("num_shards", num_shards)
        check_positive_integer(
            "experimental_host_call_every_n_steps", experimental_host_call_every_n_steps
        )
        if experimental_feed_hook is not None:
            raise UnsupportedError(
                "experimental_feed_hook is not supported: there is no infeed. Leave it unset."
            )
        kinds = InputPipelineConfig
        if isinstance(per_host_input_for_training, bool):
            per_host_input_for_training = (
                kinds.PER_HOST_V1 if per_host_input_for_training else kinds.PER_SHARD_V1
            )
        if per_host_input_for_training not in range(kinds.PER_SHARD_V1, kinds.SLICED + 1):
            raise UsageError(
                "per_host_input_for_training must be a boolean or an InputPipelineConfig; "
                f"received {per_host_input_for_training!r}."
            )
        if eval_training_input_configuration not in (kinds.PER_HOST_V1, kinds.SLICED):
            raise UsageError(
                "eval_training_input_configuration must be PER_HOST_V1 or SLICED; "
                f"received {eval_training_input_configuration!r}."
            )
        _check_partitioning(
            num_cores_per_replica, input_partition_dims, per_host_input_for_training
        )
        return super().__new__(
            cls,
            iterations_per_loop,
            num_shards,
            num_cores_per_replica,
            per_host_input_for_training,
            tpu_job_name or (cluster.described().service or {}).get("tpu_worker_job_name"),
            initial_infeed_sleep_secs,
            input_partition_dims,
            eval_training_input_configuration,
            experimental_host_call_every_n_steps,
            experimental_allow_per_host_v2_parallel_get_next,
            experimental_feed_hook,
        )


def _check_partitioning(cores: int | None, dims: Any, input_config: int) -> None:
    if cores is not None and cores not in _CORES_PER_REPLICA:
        raise UsageError(
            f"num_cores_per_replica must be one of {_CORES_PER_REPLICA}; received {cores!r}."
        )
    if dims is None:
        return
    if not isinstance(dims, list | tuple) or len(dims) not in (1, 2):
        raise UsageError(
            "input_partition_dims must be a list with an entry for the features, and perhaps one "
            f"for the labels, such as [[1, 2, 2, 1], None]; received {dims!r}."
        )
    if cores is None or input_config != InputPipelineConfig.PER_HOST_V2:
        raise UsageError(
            "input_partition_dims needs num_cores_per_replica, and per_host_input_for_training="
            f"InputPipelineConfig.PER_HOST_V2; received {cores} and {input_config}. Set both."
        )
