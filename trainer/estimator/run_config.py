"""Where an estimator keeps its files, and how often it writes them."""

import copy
import inspect
import os
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

import tensorflow as tf

from tpu_trainer.bootstrap import cluster as clusters
from tpu_trainer.bootstrap import options
from tpu_trainer.bootstrap.cluster import TaskType
from tpu_trainer.common.errors import UnsupportedError, UsageError
from tpu_trainer.estimator.tpu_config import TPUConfig

T = TypeVar("T")

_UNSET: Any = object()
_NOT_NEGATIVE = (
    "save_summary_steps",
    "save_checkpoints_steps",
    "save_checkpoints_secs",
    "keep_checkpoint_max",
)
_POSITIVE = (
    "keep_checkpoint_every_n_hours",
    "log_step_count_steps",
    "session_creation_timeout_secs",
    "stall_warning_secs",
    "stall_timeout_secs",
)
_INTEGERS = ("tf_random_seed", "experimental_max_worker_delay_secs")


class _Setting(Generic[T]):
    """An attribute that `replace` may change.

    Its value is kept in `_name`, where old programs write it and subclasses' properties read it.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._key = f"_{name}"

    def __get__(self, config: object, owner: type | None = None) -> T:
        value: T = self if config is None else getattr(config, self._key)  # type: ignore[assignment]
        return value

    def __set__(self, config: object, value: T) -> None:
        setattr(config, self._key, value)


class BaseRunConfig:
    """The settings of a plain `Estimator`. It was `tf.estimator.RunConfig`.

    Each argument is also an attribute. By default a checkpoint is written every 600 seconds.
    Setting both `save_checkpoints_steps` and `save_checkpoints_secs` to None writes none at all,
    not even at the end. A config keeps the `TF_CONFIG` under which it was made.

    Args:
        model_dir: The folder for checkpoints and events. By default `TF_CONFIG`'s `model_dir`, or
            else the estimator's.
        tf_random_seed: The graph-level seed, which also seeds Keras's initializers and dropout.
        save_summary_steps: The steps between two TensorBoard summaries. None or 0 writes none.
        save_checkpoints_steps: The steps between two checkpoints.
        save_checkpoints_secs: The seconds between two checkpoints. Set only one of the two.
        session_config: A `tf.compat.v1.ConfigProto`. Only its settings for GPUs take effect: XLA,
            automatic mixed precision, `gpu_options` and `device_count`. In a cluster the default
            has device filters, for the program's own sessions.
        keep_checkpoint_max: How many recent checkpoints to keep. None or 0 keeps all.
        keep_checkpoint_every_n_hours: Also keeps, for good, one checkpoint from each such period.
        log_step_count_steps: The steps between two log lines with the loss and the speed. None logs
            none.
        train_distribute: A `MirroredStrategy`, `MultiWorkerMirroredStrategy`, `OneDeviceStrategy`
            or `TPUStrategy`. Training runs one replica on each of its devices.
        eval_distribute: Evaluation runs on one device. With a strategy of N devices here, each of
            `evaluate`'s `steps` is N batches.
        experimental_distribute: Must be None.
        checkpoint_save_graph_def: Whether to write the graph, as `graph.pbtxt` and for TensorBoard.
        stall_warning_secs: After this long without a step, a warning says what training is waiting
            for.
        stall_timeout_secs: After this long without a step, training raises an error. By default
            `$TPU_TRAINER_STALL_TIMEOUT`, or else never.
        device_fn, protocol: Have no effect.
        experimental_max_worker_delay_secs, session_creation_timeout_secs: Have no effect.

    Raises:
        UsageError: If both checkpoint intervals are set, a value is out of range, or `TF_CONFIG`
            contradicts itself or `model_dir`.
        UnsupportedError: For `experimental_distribute`.
    """

    model_dir = _Setting[str | None]()
    tf_random_seed = _Setting[int | None]()
    save_summary_steps = _Setting[int | None]()
    save_checkpoints_steps = _Setting[int | None]()
    save_checkpoints_secs = _Setting[float | None]()
    session_config = _Setting[Any]()
    keep_checkpoint_max = _Setting[int | None]()
    keep_checkpoint_every_n_hours = _Setting[float]()
    log_step_count_steps = _Setting[int | None]()
    train_distribute = _Setting[Any]()
    device_fn = _Setting[Any]()
    protocol = _Setting[str | None]()
    eval_distribute = _Setting[Any]()
    experimental_distribute = _Setting[Any]()
    experimental_max_worker_delay_secs = _Setting[int | None]()
    session_creation_timeout_secs = _Setting[float]()
    checkpoint_save_graph_def = _Setting[bool]()
    stall_warning_secs = _Setting[float | None]()
    stall_timeout_secs = _Setting[float | None]()

    def __init__(
        self,
        model_dir: str | os.PathLike[str] | None = None,
        tf_random_seed: int | None = None,
        save_summary_steps: int | None = 100,
        save_checkpoints_steps: int | None = _UNSET,
        save_checkpoints_secs: float | None = _UNSET,
        session_config: tf.compat.v1.ConfigProto | None = None,
        keep_checkpoint_max: int | None = 5,
        keep_checkpoint_every_n_hours: float = 10000,
        log_step_count_steps: int | None = 100,
        train_distribute: tf.distribute.Strategy | None = None,
        device_fn: Callable[..., str] | None = None,
        protocol: str | None = None,
        eval_distribute: tf.distribute.Strategy | None = None,
        experimental_distribute: Any = None,
        experimental_max_worker_delay_secs: int | None = None,
        session_creation_timeout_secs: float = 7200,
        checkpoint_save_graph_def: bool = True,
        *,
        stall_warning_secs: float | None = 60,
        stall_timeout_secs: float | None = None,
    ) -> None:
        if save_checkpoints_steps is _UNSET and save_checkpoints_secs is _UNSET:
            save_checkpoints_secs = 600
        self._first_tasks = tasks = clusters.described()
        self._master, self._evaluation_master = _masters(tasks)
        self._model_dir = _agreed_model_dir(model_dir, tasks.model_dir)
        self._tf_random_seed = tf_random_seed
        self._save_summary_steps = save_summary_steps
        self._save_checkpoints_steps = (
            None if save_checkpoints_steps is _UNSET else save_checkpoints_steps
        )
        self._save_checkpoints_secs = (
            None if save_checkpoints_secs is _UNSET else save_checkpoints_secs
        )
        self._session_config = (
            self._default_session_config() if session_config is None else session_config
        )
        self._keep_checkpoint_max = keep_checkpoint_max
        self._keep_checkpoint_every_n_hours = keep_checkpoint_every_n_hours
        self._log_step_count_steps = log_step_count_steps
        self._train_distribute = train_distribute
        self._device_fn = device_fn
        self._protocol = protocol
        self._eval_distribute = eval_distribute
        self._experimental_distribute = experimental_distribute
        self._experimental_max_worker_delay_secs = experimental_max_worker_delay_secs
        self._session_creation_timeout_secs = session_creation_timeout_secs
        self._checkpoint_save_graph_def = checkpoint_save_graph_def
        self._stall_warning_secs = stall_warning_secs
        self._stall_timeout_secs = (
            options.current().stall_timeout if stall_timeout_secs is None else stall_timeout_secs
        )
        _validate(self)

    @property
    def _tasks(self) -> clusters.Cluster:
        """A config that was made outside any cluster may be sent to a worker."""
        is_placed = self._first_tasks != clusters.Cluster()
        return self._first_tasks if is_placed else clusters.described()

    @property
    def cluster_spec(self) -> tf.train.ClusterSpec:
        """The jobs and addresses in `TF_CONFIG`. It is empty without one, and on an evaluator."""
        return tf.train.ClusterSpec({} if self._tasks.is_evaluator else dict(self._tasks.jobs))

    @property
    def task_type(self) -> str:
        """This process's job in `TF_CONFIG`: "chief", "master", "worker", "evaluator" or "ps"."""
        return self._tasks.task_type

    @property
    def task_id(self) -> int:
        """This process's index within its job."""
        return self._tasks.task_id

    @property
    def global_id_in_cluster(self) -> int | None:
        """This process's index among all tasks. The chief is 0, and an evaluator has None."""
        return None if self._tasks.is_evaluator else self._tasks.global_id

    @property
    def is_chief(self) -> bool:
        """Whether this process writes the checkpoints and summaries."""
        return self._tasks.trains and self._tasks.index == 0

    @property
    def num_worker_replicas(self) -> int:
        """The number of training processes, including the chief. It is 0 on an evaluator."""
        return 0 if self._tasks.is_evaluator else max(1, len(self._tasks.addresses))

    @property
    def num_ps_replicas(self) -> int:
        """The number of `ps` tasks, which hold nothing. It is 0 on an evaluator."""
        return 0 if self._tasks.is_evaluator else self._tasks.parameter_servers

    @property
    def master(self) -> str:
        """`TF_CONFIG`'s `session_master`, or else this task's address. A lone task has none."""
        return self._master

    @property
    def evaluation_master(self) -> str:
        """`TF_CONFIG`'s `eval_session_master`, on an evaluator or without a cluster."""
        return self._evaluation_master

    @property
    def service(self) -> Any:
        """`TF_CONFIG`'s `service` dictionary, or None."""
        return self._tasks.service

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some settings changed.

        Args:
            **changes: New values, by argument name. Setting one checkpoint interval clears the
                other.

        Raises:
            UsageError: If a name is unknown, or a value is out of range.
        """
        names = _setting_names(self)
        if unknown := sorted(changes.keys() - set(names)):
            raise UsageError(f"replace accepts {sorted(names)}; received {unknown}.")
        for given, other in (("steps", "secs"), ("secs", "steps")):
            if changes.get(f"save_checkpoints_{given}") is not None:
                changes.setdefault(f"save_checkpoints_{other}", None)
        if changes.get("model_dir") is not None:
            changes["model_dir"] = os.fspath(changes["model_dir"])
        changed = copy.copy(self)
        vars(changed).update({f"_{name}": value for name, value in changes.items()})
        _validate(changed)
        return changed

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in _setting_names(self))
        return f"{type(self).__name__}({settings})"

    def _default_session_config(self) -> tf.compat.v1.ConfigProto | None:
        """Lets a session see only the tasks with which it shares variables."""
        kind, known = self._tasks.task_type, (TaskType.WORKER, TaskType.CHIEF, TaskType.MASTER)
        if not self._tasks.jobs or kind not in (*known, TaskType.PS):
            return None
        own = f"{kind}/task:{self._tasks.task_id}" if kind == TaskType.WORKER else kind
        seen = (TaskType.PS, *(known if kind == TaskType.PS else [own]))
        config = tf.compat.v1.ConfigProto(
            allow_soft_placement=True, device_filters=[f"/job:{each}" for each in seen]
        )
        rewrites = config.graph_options.rewrite_options
        rewrites.meta_optimizer_iterations = rewrites.ONE
        return config


class RunConfig(BaseRunConfig):
    """The settings of a `TPUEstimator`: those of `BaseRunConfig`, and which TPU to use.

    With neither `master` nor `cluster`, `use_tpu=True` means the local TPU, else all GPUs, else the
    CPU.

    Args:
        tpu_config: A `TPUConfig`. By default `TPUConfig()`.
        evaluation_master: The address of another TPU for `evaluate`. By default `TF_CONFIG`'s
            `eval_session_master`, or else, except on an evaluator, `master`.
        master: A TPU's `grpc://` address. By default `TF_CONFIG`'s `session_master`.
        cluster: A `tf.distribute.cluster_resolver.TPUClusterResolver`, instead of `master`.
        **kwargs: The arguments of `BaseRunConfig`.

    Raises:
        UsageError: If both `master` and `cluster` are set.

    Example:
        config = RunConfig(
            TPUConfig(iterations_per_loop=500), model_dir="runs/a", save_checkpoints_steps=1000
        )
    """

    tpu_config = _Setting[TPUConfig]()
    cluster = _Setting[Any]()
    master = _Setting[str]()
    evaluation_master = _Setting[str]()

    def __init__(
        self,
        tpu_config: TPUConfig | None = None,
        evaluation_master: str | None = None,
        master: str | None = None,
        cluster: tf.distribute.cluster_resolver.ClusterResolver | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if master is not None and cluster is not None:
            raise UsageError(
                f"Only one of master and cluster may be set; received master={master!r} too."
            )
        self._tpu_config = tpu_config or TPUConfig()
        self._cluster = cluster
        if master is not None:
            self._master = master
        if evaluation_master is not None:
            self._evaluation_master = evaluation_master
        elif not self._evaluation_master and not self._tasks.is_evaluator:
            self._evaluation_master = self._master

    def _default_session_config(self) -> None:
        """Device filters would hide the TPU."""


def tpu_address(config: RunConfig, is_evaluation: bool) -> str:
    """The address of the TPU that `config` names, or "". A task's own address is not a TPU's."""
    address = config.evaluation_master if is_evaluation else config.master
    return "" if address == config._tasks.server else address  # noqa: SLF001


def _masters(tasks: clusters.Cluster) -> tuple[str, str]:
    for_training = tasks.server if tasks.session_master is None else tasks.session_master
    may_evaluate = tasks.is_evaluator or not tasks.jobs
    return (
        "" if tasks.is_evaluator else for_training,
        (tasks.eval_session_master or "") if may_evaluate else "",
    )


def _agreed_model_dir(given: str | os.PathLike[str] | None, in_cluster: str | None) -> str | None:
    folder = in_cluster if given is None else os.fspath(given)
    if in_cluster not in (None, folder):
        raise UsageError(
            f"model_dir is {folder!r} here but {in_cluster!r} in TF_CONFIG. Set one of them."
        )
    return folder


def _setting_names(config: BaseRunConfig) -> list[str]:
    members = (each for kind in reversed(type(config).mro()) for each in vars(kind).items())
    return [name for name, member in members if isinstance(member, _Setting)]


def _validate(config: BaseRunConfig) -> None:
    if config.save_checkpoints_steps is not None and config.save_checkpoints_secs is not None:
        raise UsageError(
            "Only one of save_checkpoints_steps and save_checkpoints_secs may be set; "
            f"received {config.save_checkpoints_steps} and {config.save_checkpoints_secs}."
        )
    if config.model_dir == "":
        raise UsageError("model_dir may not be empty. Pass None for a temporary folder.")
    for name, rule, holds in _RULES:
        value = getattr(config, name)
        if value is not None and not holds(value):
            raise UsageError(f"{name} must be {rule}, or None; received {value!r}.")
    if config.experimental_distribute is not None:
        raise UnsupportedError("experimental_distribute is not supported. Use train_distribute.")


def _takes_an_op(function: Any) -> bool:
    try:
        inspect.signature(function).bind(op=None)
    except (TypeError, ValueError):
        return False
    return True


def _needs_no_coordinator(strategy: Any) -> bool:
    return not isinstance(strategy, tf.distribute.experimental.ParameterServerStrategy)


_RULES: list[tuple[str, str, Callable[[Any], bool]]] = [
    *((name, "at least 0", lambda value: value >= 0) for name in _NOT_NEGATIVE),
    *((name, "positive", lambda value: value > 0) for name in _POSITIVE),
    *((name, "an integer", lambda value: isinstance(value, int)) for name in _INTEGERS),
    *(
        (
            name,
            "another strategy than TensorFlow 2's ParameterServerStrategy",
            _needs_no_coordinator,
        )
        for name in ("train_distribute", "eval_distribute")
    ),
    ("session_config", "a ConfigProto", lambda value: isinstance(value, tf.compat.v1.ConfigProto)),
    ("device_fn", "a function of one argument, named op", _takes_an_op),
    ("protocol", "'grpc' or 'grpc+verbs'", lambda value: value in ("grpc", "grpc+verbs")),
]
