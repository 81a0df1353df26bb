"""Every use of TensorFlow's and Keras's private API, so that a new release breaks one file."""

import contextlib
import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random import seed_generator
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python.client.session import SessionInterface
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry
from tensorflow.python.framework.indexed_slices import IndexedSlicesValue
from tensorflow.python.framework.stack import default_session
from tensorflow.python.lib.io import _pywrap_record_io
from tensorflow.python.ops import summary_ops_v2
from tensorflow.python.saved_model.model_utils import export_output, export_utils
from tensorflow.python.tpu import tpu_function
from tensorflow.python.training import training_util
from tensorflow.python.training.basic_session_run_hooks import NanLossDuringTrainingError

__all__ = [
    "BaseOptimizer",
    "FunctionDef",
    "IndexedSlicesValue",
    "NanLossDuringTrainingError",
    "OpDef",
    "SessionInterface",
    "default_session",
    "export_output",
    "export_utils",
]

# Graphs


def op_def(op_type: str) -> OpDef | None:
    return op_def_registry.get(op_type)


def function_def(graph: tf.Graph, name: str) -> FunctionDef:
    return graph._get_function(name).cached_definition


def creation_index(op: tf.Operation) -> int:
    return int(op._id)


def create_global_step_read(graph: tf.Graph) -> None:
    """Adds the read of the step's starting value, which TensorFlow's hooks fetch."""
    training_util._get_or_create_global_step_read(graph)


def summary_writer_initializers() -> list[tf.Operation]:
    return list(summary_ops_v2.summary_writer_initializer_op())


def add_listeners(
    saver_hook: tf.compat.v1.train.CheckpointSaverHook, listeners: Sequence[Any]
) -> None:
    saver_hook._listeners += [each for each in listeners if each not in saver_hook._listeners]


def loss_is_a_sum(graph: tf.Graph) -> bool:
    """Whether the graph's latest `tf.losses` call added its examples up."""
    return graph._last_loss_reduction in (tf.compat.v1.losses.Reduction.SUM, "sum")


@contextlib.contextmanager
def shard_count(count: int | None) -> Iterator[None]:
    """Tells `cross_replica_sum` and TensorFlow's `CrossShardOptimizer` how many shards exist."""
    tpu_context = tpu_function.get_tpu_context()
    previous = tpu_context.number_of_shards
    tpu_context.set_number_of_shards(count)
    try:
        yield
    finally:
        tpu_context.set_number_of_shards(previous)


def current_shard_count() -> int | None:
    count: int | None = tpu_function.get_tpu_context().number_of_shards
    return count


# The eager runtime


@functools.cache
def _empty_graph() -> tf.Graph:
    return tf.Graph()


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Executes eagerly, even under a program's graph or after `disable_v2_behavior()`."""
    # Eager code still reads variable creators and strategy scopes from the default graph.
    with _empty_graph().as_default(), context.eager_mode():
        yield


def add_function(definition: FunctionDef) -> None:
    context.ensure_initialized()
    context.context().add_function_def(definition)


def remove_function(name: str) -> None:
    context.context().remove_function(name)


def call_function(name: str, inputs: Sequence[tf.Tensor], output_count: int) -> list[tf.Tensor]:
    """Calls a function eagerly, without Grappler, which costs more than one call can win back."""
    config = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    attrs = ("executor_type", "", "config_proto", config.SerializeToString())
    return list(execute.execute(name, output_count, list(inputs), attrs, context.context()))


def read_records(path: str) -> Iterator[bytes]:
    """A TFRecord file's records, without the cost of a dataset."""
    yield from _pywrap_record_io.RecordIterator(path, "")


# Keras 3

_KERAS_PER_PROCESS_STATE = ("object_name_uids", "global_seed_generator", "name_scope_stack")


@contextlib.contextmanager
def fresh_keras_state(seed: int | None) -> Iterator[None]:
    """Restarts Keras's automatic names, and draws its default seeds from `seed`."""
    saved = {key: global_state.get_global_attribute(key) for key in _KERAS_PER_PROCESS_STATE}
    policy, source = keras.config.dtype_policy(), seed_generator.python_random
    for key in saved:
        global_state.set_global_attribute(key, None)
    if seed is not None:
        seed_generator.python_random = random.Random(seed)
    try:
        yield
    finally:
        seed_generator.python_random = source
        keras.config.set_dtype_policy(policy)
        for key, value in saved.items():
            global_state.set_global_attribute(key, value)


def remember_keras_variable(variable: tf.Variable, wrapper: keras.Variable) -> None:
    variable._tpu_trainer_wrapper = wrapper


def keras_variable(variable: Any) -> Any:
    """The Keras variable that wraps a traced `tf.Variable`, if there is one."""
    return getattr(variable, "_tpu_trainer_wrapper", variable)


def as_graph_element(graph: tf.Graph, value: Any) -> Any:
    """`graph.as_graph_element`, for Keras variables too."""
    return graph.as_graph_element(value.value if isinstance(value, keras.Variable) else value)
