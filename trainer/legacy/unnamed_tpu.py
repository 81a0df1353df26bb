"""Lets a program that looks for a TPU go on without one, and with no network call."""

import collections
import functools
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tpu_trainer.bootstrap import options, runtime
from tpu_trainer.common.log import logger
from tpu_trainer.devices import cloud, tpu
from tpu_trainer.legacy import guards

_Resolver = tf.distribute.cluster_resolver.TPUClusterResolver
_NOT_GIVEN: Any = object()


class _NoCluster(tf.train.ClusterSpec):
    """Empty. Notebooks print `as_dict()["worker"]`, from when every TPU was another machine."""

    def __init__(self) -> None:
        super().__init__({})

    def as_dict(self) -> dict[str, list[str]]:
        return collections.defaultdict(list)


class _NoTpu(_Resolver):  # type: ignore[misc, valid-type]
    """What a resolver becomes when nothing names a TPU, or in a preflight. It is false."""

    task_type, task_id, tpu_hardware_feature = "worker", 0, None

    def __bool__(self) -> bool:
        return False

    def master(self, *_: Any, **__: Any) -> str:
        return ""

    def cluster_spec(self) -> tf.train.ClusterSpec:
        return _NoCluster()

    def get_job_name(self) -> None:
        return None

    def num_accelerators(self, *_: Any, **__: Any) -> dict[str, int]:
        return {"TPU": len(tf.config.list_physical_devices("TPU"))}


def allow() -> None:
    """Patches the resolver, and whatever a program hands one to."""
    _allow_in_resolver()
    system = tf.tpu.experimental
    connect = tf.config.experimental_connect_to_cluster
    for function in (connect, system.initialize_tpu_system, system.shutdown_tpu_system):
        _replace_in_api(function, _harmless_without_a_tpu(function))
    for api in (tf.distribute, tf.distribute.experimental, tf.compat.v1.distribute.experimental):
        _fall_back(api.TPUStrategy)


def _allow_in_resolver() -> None:
    initialize, connect = _Resolver.__init__, _Resolver.connect

    @functools.wraps(initialize)
    def initialize_if_named(self: Any, tpu: Any = _NOT_GIVEN, *args: Any, **kwargs: Any) -> None:
        name = _name_in(tpu)
        if tpu is _NOT_GIVEN and not name:
            caller = sys._getframe(1)  # noqa: SLF001
            if _has_local_tpu():
                name, self.cluster_spec = runtime.LOCAL, _NoCluster
            elif guards.of_frame(caller).catches(caller.f_lineno, ValueError):
                # The program is asking whether there is one, and has its own answer to a no.
                raise ValueError("No TPU is attached, and none is named by TPU_NAME.")
        if name and not options.current().dry_run:
            cloud.locate(name, lambda: initialize(self, name, *args, **kwargs))
        else:
            self.__class__, self.unresolved_name = _NoTpu, name

    @functools.wraps(connect)
    def connect_if_named(tpu: Any = None, zone: Any = None, project: Any = None) -> Any:
        name = _name_in(tpu) or (runtime.LOCAL if _has_local_tpu() else "")
        return (
            connect(name, zone, project)
            if name and not options.current().dry_run
            else _Resolver(name)
        )

    _Resolver.__init__, _Resolver.connect = initialize_if_named, staticmethod(connect_if_named)


def _name_in(argument: Any) -> Any:
    name = argument[0] if isinstance(argument, list | tuple) and len(argument) == 1 else argument
    # "" is how programs say "no TPU", whatever machine they are on.
    return runtime.tpu_in_environment() if name is None or name is _NOT_GIVEN else name


def _has_local_tpu() -> bool:
    return not options.current().dry_run and tpu.is_attached()


def _stands_for_no_tpu(*arguments: Any) -> bool:
    """On a machine with chips, TensorFlow takes an unnamed resolver to mean those."""
    return any(isinstance(each, _NoTpu) for each in arguments) and not _has_local_tpu()


def _harmless_without_a_tpu(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _stands_for_no_tpu(*args, *kwargs.values()):
            return None
        args = tuple(map(_local_if_unnamed, args))
        return function(*args, **{key: _local_if_unnamed(each) for key, each in kwargs.items()})

    return call


def _local_if_unnamed(argument: Any) -> Any:
    return _Resolver(runtime.LOCAL) if isinstance(argument, _NoTpu) else argument


def _fall_back(strategy_class: Any) -> None:
    def create(cls: type, *args: Any, **kwargs: Any) -> Any:
        if not _stands_for_no_tpu(*args, *kwargs.values()):
            return object.__new__(cls)
        gpus = tf.config.get_visible_devices("GPU")
        logger.warning("There is no TPU, so TPUStrategy runs on the %s.", "GPUs" if gpus else "CPU")
        return tf.distribute.MirroredStrategy() if len(gpus) > 1 else tf.distribute.get_strategy()

    strategy_class.__init__ = _harmless_without_a_tpu(strategy_class.__init__)
    strategy_class.__new__ = staticmethod(create)


def _replace_in_api(function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """TensorFlow exports a function from several modules, under names of their own."""
    for name, module in list(sys.modules.items()):
        if name.startswith("tensorflow.") and name.endswith((".config", ".tpu.experimental")):
            names = vars(module)
            names.update({key: replacement for key, each in names.items() if each is function})
