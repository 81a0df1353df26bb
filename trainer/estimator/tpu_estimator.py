"""`TPUEstimator`: an estimator that decides the batch sizes and the replicas."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

from tpu_trainer import devices
from tpu_trainer.bootstrap import options
from tpu_trainer.common import storage
from tpu_trainer.common.errors import UnsupportedError, UsageError, check_positive_integer
from tpu_trainer.common.log import logger
from tpu_trainer.devices import ALONE
from tpu_trainer.estimator import assumed_replicas, dry_run
from tpu_trainer.estimator.estimator import Estimator, InputFn, Path
from tpu_trainer.estimator.graph.model_fn import parameter_names
from tpu_trainer.estimator.graph.replication import InputMode, Replication
from tpu_trainer.estimator.modes import ModeKeys
from tpu_trainer.estimator.run_config import RunConfig, tpu_address
from tpu_trainer.estimator.tpu_config import InputPipelineConfig, LoopLength, TPUConfig

_RESERVED_PARAMS = ("batch_size", "context")
_BATCH_ARGUMENTS = {
    ModeKeys.TRAIN: "train_batch_size",
    ModeKeys.EVAL: "eval_batch_size",
    ModeKeys.PREDICT: "predict_batch_size",
}


class TPUEstimator(Estimator):
    """An `Estimator` that runs `model_fn` on several replicas, and splits the batch among them.

    `model_fn` describes one replica, wraps its optimizer in `CrossShardOptimizer`, and returns a
    `TPUEstimatorSpec`. Batch sizes here are global. `model_fn` and `input_fn` must take `params`,
    and each finds its own batch size in `params["batch_size"]`. With `use_tpu=True`,
    `params["context"]` has `num_replicas`, `num_hosts`, `device_assignment` and, in `input_fn`,
    `current_host`.

    The methods are those of `Estimator`.

    Args:
        model_fn, model_dir, warm_start_from: As for `Estimator`.
        config: A `RunConfig`. Required.
        params: As for `Estimator`. It may not have the keys `batch_size` or `context`.
        use_tpu: True runs under a TPU's rules, such as static shapes: on the config's TPU, else the
            local TPU, else all GPUs, else the CPU. False runs one replica, with the whole batch.
        train_batch_size: The global batch size for `train`. With `use_tpu=True` it must be set, and
            divisible by the number of replicas.
        eval_batch_size: The same, for `evaluate`.
        predict_batch_size: The same, for `predict`. A short last batch is padded for you.
        batch_axis: The axis along which to split each input: a pair for features and labels, or one
            for each tensor. By default 0.
        eval_on_tpu: False evaluates and predicts on one replica, as with `use_tpu=False`.
        export_to_tpu: Has no effect. An export holds one graph, for CPUs and GPUs.
        export_to_cpu: Must be True.
        embedding_config_spec: Must be None. TPU embeddings are not supported.
        export_saved_model_api_version: Has no effect.

    Raises:
        UsageError: If `config` is not a `RunConfig`, `model_fn` does not take `params`, or `params`
            has a reserved key.
        UnsupportedError: For `embedding_config_spec`, or `export_to_cpu=False`.

    Example:
        def input_fn(params):
            x = np.random.rand(256, 4).astype("float32")
            rows = tf.data.Dataset.from_tensor_slices((x, x.sum(1, keepdims=True)))
            return rows.repeat().batch(params["batch_size"], drop_remainder=True)

        def model_fn(features, labels, mode, params):
            loss = tf.reduce_mean(tf.square(keras.layers.Dense(1)(features) - labels))
            optimizer = CrossShardOptimizer(keras.optimizers.SGD(0.1))
            train_op = optimizer.minimize(loss, tf.compat.v1.train.get_global_step())
            return TPUEstimatorSpec(mode, loss=loss, train_op=train_op)

        config = RunConfig(TPUConfig(iterations_per_loop=100), model_dir="runs/replicated")
        TPUEstimator(model_fn, config=config, train_batch_size=64).train(input_fn, max_steps=500)
    """

    def __init__(
        self,
        model_fn: Callable[..., Any] | None = None,
        model_dir: Path | None = None,
        config: RunConfig | None = None,
        params: Any = None,
        use_tpu: bool = True,
        train_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        predict_batch_size: int | None = None,
        batch_axis: Sequence[int] | None = None,
        eval_on_tpu: bool = True,
        export_to_tpu: bool = True,
        export_to_cpu: bool = True,
        warm_start_from: Any = None,
        embedding_config_spec: Any = None,
        export_saved_model_api_version: Any = 1,
    ) -> None:
        if not isinstance(config, RunConfig):
            raise UsageError(f"config must be a tpu_trainer.RunConfig; received {config!r}.")
        if not callable(model_fn):
            raise UsageError(f"model_fn must be a function; received {model_fn!r}.")
        _require_params("model_fn", model_fn)
        for key in _RESERVED_PARAMS:
            if params is not None and key in params:
                raise UsageError(
                    f"params may not hold {key!r}, which TPUEstimator sets. Rename it."
                )
        if embedding_config_spec is not None:
            raise UnsupportedError(
                "TPU embeddings (embedding_config_spec) are not supported. "
                "Use tf.nn.embedding_lookup."
            )
        if not export_to_cpu:
            raise UnsupportedError(
                "export_to_cpu=False is not supported: an export is for CPUs and GPUs."
            )
        self._batch_sizes = {
            ModeKeys.TRAIN: train_batch_size,
            ModeKeys.EVAL: eval_batch_size,
            ModeKeys.PREDICT: predict_batch_size,
        }
        for mode, size in self._batch_sizes.items():
            if use_tpu and size is not None:
                check_positive_integer(_BATCH_ARGUMENTS[mode], size)
        super().__init__(model_fn, model_dir, config, params, warm_start_from)
        self._tpu_run_config = config
        self._use_tpu = use_tpu
        self._eval_on_tpu = eval_on_tpu
        self._batch_axis = batch_axis
        self._may_use_local_tpu = True

    def without_local_tpu(self) -> Self:
        other = copy.copy(self)
        vars(other).update(_may_use_local_tpu=False, lease=self.lease)
        return other

    def _replication(self, mode: str, input_fn: InputFn) -> Replication:
        _require_params("input_fn", input_fn)
        if self._use_tpu and (self._eval_on_tpu or mode == ModeKeys.TRAIN):
            size = self._required_batch_size(mode)
            return self._tpu_replication(self._tpu_placement(mode), mode, size)
        return self._plain_replication(mode, input_fn)

    def _plain_replication(self, mode: str, input_fn: InputFn) -> Replication:
        """As with `use_tpu=False`."""
        size, replication = self._batch_sizes[mode], super()._replication(mode, input_fn)
        batch = {} if size is None else {"batch_size": size}
        return dataclasses.replace(
            replication,
            global_batch_size=size and size * replication.replicas,
            input_params=batch,
            model_params={**batch, "use_tpu": False},
        )

    def _export_params(self) -> dict[str, Any]:
        return {"use_tpu": False}

    def _dry_run(self, mode: str, input_fn: InputFn) -> None:
        diverted = options.current().dry_run
        if diverted and self._use_tpu:
            _require_params("input_fn", input_fn)
            config = self._tpu_run_config.tpu_config
            imagined = diverted.placement(config.num_cores_per_replica or 1)
            placement = devices.with_shards(imagined, config.num_shards)
            replication_at = functools.partial(self._tpu_replication, placement, mode)
            size = self._required_batch_size(mode)
            diverted.examine(dry_run.Call(mode, self._model, input_fn, size, replication_at))
        super()._dry_run(mode, input_fn)

    def _required_batch_size(self, mode: str) -> int:
        size = self._batch_sizes[mode]
        if size is None:
            raise UsageError(
                f"With use_tpu=True, {_BATCH_ARGUMENTS[mode]} must be set; received None."
            )
        return size

    def _tpu_placement(self, mode: str) -> devices.Placement:
        config = self._tpu_run_config
        address = tpu_address(config, is_evaluation=mode == ModeKeys.EVAL)
        if self._workers.count > 1:
            return self._on_workers(config.cluster or address, mode)
        find = functools.partial(
            _find_devices,
            config.cluster or address,
            self._place,
            config.tpu_config.num_cores_per_replica or 1,
            self._may_use_local_tpu,
            self._model_dir,
        )
        return self._placement(f"tpu {address}", find)

    def _place(self, find: Callable[[int | None], devices.Placement]) -> devices.Placement:
        config = self._tpu_run_config.tpu_config
        return assumed_replicas.place(find, config, self._params, self._batch_sizes.values())

    def _on_workers(self, named_tpu: Any, mode: str) -> devices.Placement:
        """Workers train together. Each evaluates and predicts with its own replicas."""
        if named_tpu:
            raise UnsupportedError(
                "A TPU has one coordinator, but TF_CONFIG names several workers. Unset it, or "
                "name no TPU."
            )

        config = self._tpu_run_config.tpu_config

        def find(workers: devices.Workers, shards: int | None) -> devices.Placement:
            cores = config.num_cores_per_replica or 1
            return dataclasses.replace(devices.on_workers(workers, shards), cores_per_replica=cores)

        def find_together() -> devices.Placement:
            placement = self._place(functools.partial(find, self._workers))
            logger.info("Running %s.", placement.describe())
            return placement

        together = self._placement("workers", find_together)
        if mode == ModeKeys.TRAIN:
            return together
        # These are the marks of a model that is split over its replicas, and needs them all.
        if config.num_cores_per_replica or _feeding(config, mode) is InputMode.BROADCAST:
            return self._placement("one worker", lambda: find(ALONE, together.replicas))
        return dataclasses.replace(together, workers=ALONE)

    def _tpu_replication(self, placement: devices.Placement, mode: str, size: int) -> Replication:
        config, argument = self._tpu_run_config, _BATCH_ARGUMENTS[mode]
        replicas, input_mode = placement.replicas, _feeding(config.tpu_config, mode)
        if size % replicas and input_mode is not InputMode.BROADCAST:
            raise UsageError(
                f"{argument} must be divisible by the {replicas} replicas; received {size}. "
                f"Use {size + -size % replicas}, or change num_shards."
            )
        shard = size // replicas
        # One host reads for evaluation and prediction, so that each example counts once, in order.
        is_spread = mode == ModeKeys.TRAIN and input_mode is not InputMode.BROADCAST
        hosts = len(placement.hosts) if is_spread else 1
        readers = placement.workers if is_spread else ALONE
        return Replication(
            placement,
            input_mode,
            loop_length=LoopLength.parse(config.tpu_config.iterations_per_loop),
            global_batch_size=size,
            input_params={
                "batch_size": size // hosts // readers.count
                if input_mode in (InputMode.SPLIT, InputMode.BROADCAST)
                else shard
            },
            model_params={
                "batch_size": size if input_mode is InputMode.BROADCAST else shard,
                "use_tpu": True,
            },
            batch_axis=self._batch_axis,
            partition_dims=config.tpu_config.input_partition_dims,
            host_call_every_n_steps=config.tpu_config.experimental_host_call_every_n_steps,
            input_hosts=hosts,
            readers=readers,
        )


def _feeding(config: TPUConfig, mode: str) -> InputMode:
    kind, training = config.per_host_input_for_training, mode == ModeKeys.TRAIN
    if not training and config.eval_training_input_configuration == InputPipelineConfig.SLICED:
        return InputMode.SPLIT
    if kind == InputPipelineConfig.PER_SHARD_V1 and training:
        return InputMode.OWN_INPUT
    if kind == InputPipelineConfig.PER_HOST_V2:
        return InputMode.IN_TURN
    return InputMode.BROADCAST if kind == InputPipelineConfig.BROADCAST else InputMode.SPLIT


def _find_devices(
    named_tpu: Any,
    place: Callable[..., devices.Placement],
    cores_per_replica: int,
    may_use_local_tpu: bool,
    model_dir: str,
) -> devices.Placement:
    placement = place(
        lambda shards: devices.tpu_or_fallback(
            named_tpu, shards, may_use_local_tpu, cores_per_replica
        )
    )
    if placement.is_tpu or not may_use_local_tpu:
        logger.info("Running %s.", placement.describe())
    else:
        logger.warning("No TPU found: running %s.", placement.describe())
    if placement.is_remote and storage.is_local(model_dir):
        logger.warning(
            "A remote TPU reads checkpoints itself, and %s is on this machine. Unless it is "
            "mounted there too, use a gs:// model_dir, or this run cannot be resumed.",
            model_dir,
        )
    return placement


def _require_params(name: str, function: Callable[..., Any]) -> None:
    if "params" not in parameter_names(function):
        raise UsageError(
            f'{name} must take `params`, in which TPUEstimator passes params["batch_size"]; '
            f"it takes {sorted(parameter_names(function))}."
        )
