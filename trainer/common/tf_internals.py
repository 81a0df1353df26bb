"""Every use of TensorFlow's and Keras's private API, so that a new release breaks one file."""

import contextlib
import functools
import importlib
import math
import os
import random
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.optimizers.base_optimizer import BaseOptimizer
from keras.src.random import seed_generator
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as xla_ops
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python import tf2
from tensorflow.python.checkpoint import graph_view
from tensorflow.python.client.session import SessionInterface
from tensorflow.python.compiler.xla.experimental import xla_sharding
from tensorflow.python.distribute import distribute_lib
from tensorflow.python.eager import context, execute, executor
from tensorflow.python.feature_column import feature_column_v2 as feature_column
from tensorflow.python.framework import (
    config,
    kernels,
    op_def_registry,
    ops,
    tensor_conversion_registry,
)
from tensorflow.python.framework.indexed_slices import IndexedSlicesValue
from tensorflow.python.framework.stack import default_session
from tensorflow.python.lib.io import _pywrap_file_io, _pywrap_record_io
from tensorflow.python.ops import (
    control_flow_ops,
    control_flow_state,
    control_flow_util,
    lookup_ops,
    ref_variable,
    resource_variables_toggle,
    summary_ops_v2,
)
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.ops.resource_variable_ops import _UnreadVariable as UnreadVariable
from tensorflow.python.saved_model.model_utils import export_output, export_utils
from tensorflow.python.tpu import device_assignment, tpu_function, training_loop
from tensorflow.python.tpu.ops import tpu_ops
from tensorflow.python.training import checkpoint_utils, training_util
from tensorflow.python.training import optimizer as optimizer_module
from tensorflow.python.training.basic_session_run_hooks import NanLossDuringTrainingError
from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState
from tensorflow.python.util import lazy_loader, nest
from tensorflow.python.util.function_utils import fn_args

__all__ = [
    "BaseOptimizer",
    "CheckpointState",
    "FunctionDef",
    "IndexedSlicesValue",
    "NanLossDuringTrainingError",
    "OpDef",
    "ResourceVariable",
    "SessionInterface",
    "UnreadVariable",
    "default_session",
    "device_assignment",
    "export_output",
    "export_utils",
    "feature_column",
    "fn_args",
    "lookup_ops",
    "nest",
    "optimizer_module",
    "summary_ops_v2",
    "tpu_function",
    "tpu_ops",
    "training_loop",
    "xla_ops",
]

# Graphs


class Graph(tf.Graph):
    """A `tf.Graph` that builds faster, by skipping two redundant steps for each op."""

    has_run_in_a_session = False  # A real `Session`, which the program or tf-keras created for it.

    def _session_run_lock(self) -> Any:
        self.has_run_in_a_session = True
        return super()._session_run_lock()

    def get_collection(self, name: Any, scope: str | None = None) -> list[Any]:
        """Follows Keras 3's `trainable`, which never reaches the `tf.Variable` that it wraps."""
        found: list[Any] = super().get_collection(name, scope)
        if name != tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES:
            return found
        return [each for each in found if not _is_frozen_in_keras(each)]

    def as_default(self) -> Any:
        return _AsDefault(self, super().as_default)

    @property
    def graph_def_versions(self) -> Any:
        return _graph_def_versions()


@functools.cache
def _graph_def_versions() -> Any:
    return tf.Graph().graph_def_versions


class _AsDefault:
    def __init__(self, graph: tf.Graph, make_default: Callable[[], Any]) -> None:
        self._graph, self._make_default, self._entered = graph, make_default, None

    def __enter__(self) -> tf.Graph:
        stack = ops._default_graph_stack.stack
        if not stack or stack[-1] is not self._graph or context.executing_eagerly():
            entering = self._make_default()
            entering.__enter__()
            self._entered = entering
        return self._graph

    def __exit__(self, *error: object) -> None:
        if self._entered is not None:
            self._entered.__exit__(*error)


def op_def(op_type: str) -> OpDef | None:
    return op_def_registry.get(op_type)


def kernels_of(op_type: str) -> Sequence[Any]:
    """The op's `KernelDef`s, for every type of device."""
    return list(kernels.get_registered_kernels_for_op(op_type).kernel)


@functools.cache
def ops_compiled_for_tpus() -> frozenset[str]:
    """The ops that XLA can compile for a TPU. Empty except on the tensorflow-tpu wheel."""
    with eager(), contextlib.suppress(ValueError):  # XLA registers its kernels on first use.
        tf.function(lambda: 0, jit_compile=True, autograph=False).experimental_get_compiler_ir()()
    registered = kernels.get_all_registered_kernels().kernel
    return frozenset(each.op for each in registered if each.device_type == "XLA_TPU_JIT")


def function_def(graph: tf.Graph, name: str) -> FunctionDef:
    return graph._get_function(name).cached_definition


def op_types(graph: tf.Graph) -> set[str]:
    """Of the graph's ops, and of those in its functions."""
    nodes = (node for name in graph._functions for node in function_def(graph, name).node_def)
    return {op.type for op in graph.get_operations()} | {node.op for node in nodes}


def ops_in_function(graph: tf.Graph, name: str) -> list[tf.Operation]:
    """The ops from which a function was built, with their tracebacks. A `Defun` has none."""
    body = getattr(graph._get_function(name), "graph", None)
    return [] if body is None else list(body.get_operations())


def creation_index(op: tf.Operation) -> int:
    return int(op._id)


def control_flow_of(op: tf.Operation) -> Any:
    """The context of the TF1 branch or loop that `op` is in, if any."""
    return op._get_control_flow_context()


def create_global_step_read(graph: tf.Graph) -> None:
    """Adds the read of the step's starting value, which TensorFlow's hooks fetch."""
    training_util._get_or_create_global_step_read(graph)


def summary_writer_initializers() -> list[tf.Operation]:
    return list(summary_ops_v2.summary_writer_initializer_op())


def replace_input(op: tf.Operation, index: int, tensor: tf.Tensor) -> None:
    op._update_input(index, tensor)


def add_listeners(
    saver_hook: tf.compat.v1.train.CheckpointSaverHook, listeners: Sequence[Any]
) -> None:
    saver_hook._listeners += [each for each in listeners if each not in saver_hook._listeners]


def steps_until_due(hook: tf.compat.v1.train.LoggingTensorHook) -> tuple[int, float]:
    """The steps and the seconds until `hook` next logs, given that it is not due now."""
    timer, runs, secs = hook._timer, sys.maxsize, math.inf
    if getattr(timer, "_every_steps", None) is not None:
        runs = math.ceil(timer.last_triggered_step() + timer._every_steps - hook._iter_count)
    if getattr(timer, "_every_secs", None) is not None:
        secs = timer._last_triggered_time + timer._every_secs - time.time()
    return runs, secs


def count_runs(hook: tf.compat.v1.train.LoggingTensorHook, runs: int) -> None:
    """Tells `hook` about steps for which it was not called."""
    hook._iter_count += runs


def optimizer_divides_the_loss() -> bool:
    """Whether a TF1 optimizer has divided the default graph's loss by the number of replicas."""
    return bool(tf.compat.v1.get_default_graph()._is_loss_scaled_by_optimizer)


def note_that_the_loss_is_a_sum() -> None:
    """As `tf.losses` does with `Reduction.SUM`. TF1 optimizers then do not divide it."""
    tf.compat.v1.get_default_graph()._last_loss_reduction = "sum"


@contextlib.contextmanager
def default_replica_context(replacement: tf.distribute.ReplicaContext) -> Iterator[None]:
    """Replaces the default replica context. Entering another would break the default strategy."""
    mode = distribute_lib._get_default_replica_mode()
    previous = mode.replica_context
    mode.replica_context = distribute_lib._defaults["replica_context"] = replacement
    try:
        yield
    finally:
        mode.replica_context = distribute_lib._defaults["replica_context"] = previous


@contextlib.contextmanager
def watching_init_from_checkpoint(report: Callable[[str, bool], None]) -> Iterator[None]:
    """Reports each `init_from_checkpoint` call's path, and whether it initialised a variable.

    A call that matches no variable leaves nothing in the graph to find later.
    """
    initialize = checkpoint_utils._init_from_checkpoint

    def watched(checkpoint: Any, assignment_map: Any) -> None:
        graph = tf.compat.v1.get_default_graph()
        before = graph.version
        initialize(checkpoint, assignment_map)
        report(os.fsdecode(checkpoint), graph.version != before)

    checkpoint_utils._init_from_checkpoint = watched
    try:
        yield
    finally:
        checkpoint_utils._init_from_checkpoint = initialize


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


@contextlib.contextmanager
def tracing_for_xla(graph: tf.Graph) -> Iterator[None]:
    """Builds gradients as XLA needs them. A conditional's would otherwise use optionals.

    TensorFlow asks whether the graph, or one around it, is in an XLA context. The graph itself must
    not be, since no variable could then be initialised from a tensor.
    """
    graph.outer_graph = tf.Graph()
    graph.outer_graph._set_control_flow_context(control_flow_ops.XLAControlFlowContext())
    try:
        yield
    finally:
        del graph.outer_graph
    for op in graph.get_operations():
        if op.type == "StackPushV2":
            _bound_stack(op)


def _bound_stack(push: tf.Operation) -> None:
    """XLA needs to know how many values the gradient of a TF1 loop will keep."""
    stack = push.inputs[0].op
    while stack.type != "StackV2":
        stack = stack.inputs[0].op
    loop = control_flow_util.GetContainingWhileContext(push._get_control_flow_context())
    push.graph._set_control_flow_context(stack._get_control_flow_context())
    try:
        bound = control_flow_state._GetMaxSizeFromNestedMaximumIterations(push.inputs[1], loop)
    finally:
        push.graph._set_control_flow_context(None)
    stack._update_input(0, bound)


@contextlib.contextmanager
def replicate_context(
    graph: tf.Graph, handle_for: Callable[[Sequence[Any]], tf.Tensor]
) -> Iterator[None]:
    """Gives a program the enclosing TPU context that it asks for per-replica variables' handles."""
    graph._set_control_flow_context(_ReplicateContext(handle_for))
    try:
        yield
    finally:
        graph._set_control_flow_context(None)


class _ReplicateContext(control_flow_ops.XLAControlFlowContext):
    """Programs find it by its class. To TensorFlow it is no context at all."""

    grad_state = None
    back_prop = False

    def __init__(self, handle_for: Callable[[Sequence[Any]], tf.Tensor]) -> None:
        super().__init__()
        self._handle_for = handle_for

    def get_replicated_var_handle(self, name: str, *args: Any, **kwargs: Any) -> tf.Tensor:
        """The variables come second, or in later releases of TensorFlow, after an id."""
        given = [*args, kwargs.get("vars_")]
        return self._handle_for(next(each for each in given if isinstance(each, list | tuple)))

    def IsXLAContext(self) -> bool:
        return False

    def AddOp(self, op: tf.Operation) -> None:
        op._set_control_flow_context(None)


@contextlib.contextmanager
def using_gradients(functions: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """Overrides these ops' gradients. Unlike `gradient_override_map`, it reaches into bodies."""
    entries = {op: {"type": function, "location": None} for op, function in functions.items()}
    registry = ops._gradient_registry._registry
    usual = {op: registry[op] for op in entries if op in registry}
    registry.update(entries)
    try:
        yield
    finally:
        for op in entries:
            registry.pop(op, None)
        registry.update(usual)


def split_over_cores(tensor: tf.Tensor, parts: Sequence[int]) -> tf.Tensor:
    """Tells XLA to cut `tensor` into so many parts along each axis, one for each logical core.

    Unlike `TPUStrategy`'s method for this, it needs no TPU, so the preflight can use it too.
    """
    cores = np.arange(math.prod(parts)).reshape(parts)
    return xla_sharding.tile(tensor, cores, use_sharding_op=True)


def current_shard_count() -> int | None:
    count: int | None = tpu_function.get_tpu_context().number_of_shards
    return count


# The eager runtime

_this_thread = threading.local()


@functools.cache
def _empty_graph() -> tf.Graph:
    return tf.Graph()


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """Executes eagerly, even under a program's graph or after `disable_v2_behavior()`."""
    # Eager code still reads variable creators and strategy scopes from the default graph.
    with _empty_graph().as_default(), context.eager_mode():
        yield


def has_started_its_threads() -> bool:
    """Whether this process, or one that it was forked from, has executed an op."""
    running = context.context_safe()
    return running is not None and bool(running._initialized)


def add_function(definition: FunctionDef) -> None:
    context.ensure_initialized()
    context.context().add_function_def(definition)


def remove_function(name: str) -> None:
    context.context().remove_function(name)


def call_function(name: str, inputs: Sequence[tf.Tensor], output_count: int) -> list[tf.Tensor]:
    """Calls a function eagerly, without Grappler, which costs more than one call can win back."""
    options = tf.compat.v1.ConfigProto(allow_soft_placement=True)
    options.graph_options.rewrite_options.disable_meta_optimizer = True
    attrs = ("executor_type", "", "config_proto", options.SerializeToString())
    return list(execute.execute(name, output_count, list(inputs), attrs, context.context()))


def quick_get_next(iterator: tf.data.Iterator) -> Callable[[], list[tf.Tensor]]:
    """As `iterator.get_next`, without the Python that rebuilds an element from its tensors."""
    return functools.partial(
        tf.raw_ops.IteratorGetNext,
        iterator=iterator._iterator_resource,
        output_types=iterator._flat_output_types,
        output_shapes=iterator._flat_output_shapes,
    )


@contextlib.contextmanager
def calling_with(options: tf.compat.v1.ConfigProto | None) -> Iterator[None]:
    """Adds `options` to those of the `tf.function`s that this thread calls."""
    if options is None:
        yield
        return
    runtime = context.context()
    usual = runtime.function_call_options
    merged = tf.compat.v1.ConfigProto.FromString(usual.config_proto_serialized)
    merged.MergeFrom(options)
    runtime.function_call_options = context.FunctionCallOptions(usual.executor_type, merged)
    try:
        yield
    finally:
        runtime.function_call_options = usual


def leave_the_remote_stream() -> None:
    """Gives this thread its own executor, or its long calls would block a remote host."""
    # The runtime does not own it, and goes back to the stream once it has been collected.
    _this_thread.executor = executor.new_executor(False, enable_streaming_enqueue=False)
    context.context().executor = _this_thread.executor


def drain_the_remote_stream() -> None:
    """Waits for the remote ops sent so far, which another thread's call could overtake."""
    context.async_wait()


def set_gpu_memory_fraction(fraction: float) -> None:
    """Sets `per_process_gpu_memory_fraction`. Raises RuntimeError once the runtime is running."""
    runtime = context.context()
    if runtime.config.gpu_options.per_process_gpu_memory_fraction == fraction:
        return
    if runtime._context_handle is not None:
        raise RuntimeError("The GPUs' memory is fixed once they are initialised.")
    runtime._config = runtime._config or tf.compat.v1.ConfigProto()
    runtime._config.gpu_options.per_process_gpu_memory_fraction = fraction


def destroy_resource(handle: tf.Tensor) -> None:
    """Safe in a finalizer, which may run under any graph, or after the resource's host is lost."""
    with contextlib.suppress(tf.errors.OpError), eager(), tf.device(handle.device):
        tf.raw_ops.DestroyResourceOp(resource=handle)


def is_deterministic() -> bool:
    """Whether the program has called `enable_op_determinism`, or set its variable."""
    return bool(config.is_op_determinism_enabled())


def read_records(path: str, compression: str = "") -> Iterator[bytes]:
    """A TFRecord file's records, without the cost of a dataset."""
    yield from _pywrap_record_io.RecordIterator(path, compression)


def list_directory(folder: str) -> list[str]:
    """`gfile.listdir` without its `isdir` check, which takes any error for a missing folder."""
    return list(_pywrap_file_io.GetChildren(folder))


def is_directory(path: str) -> bool:
    """Like `gfile.isdir`, but raises an error instead of returning False."""
    try:
        return bool(_pywrap_file_io.IsDirectory(path))
    except tf.errors.NotFoundError:
        return False


def read_chunks(path: str, bytes_per_request: int, bytes_per_chunk: int) -> Iterator[bytes]:
    """Reads a file with a chosen request size, which `GFile` does not offer."""
    stream = _pywrap_file_io.BufferedInputStream(path, bytes_per_request)
    while chunk := stream.read(bytes_per_chunk):
        yield chunk


def write_file(path: str, content: bytes | str) -> None:
    """Avoids `GFile`, which retries a failed upload in its destructor while holding the GIL."""
    _pywrap_file_io.WriteStringToFile(path, content)


def cloud_client_of(resolver: Any) -> Any:
    """The Cloud TPU client of a resolver for a named TPU. Other resolvers have none."""
    client = getattr(resolver, "_cloud_tpu_client", None)
    return client if client is not None and client.api_available() else None


def own_task() -> str:
    """The device name prefix, such as `/job:worker/replica:0/task:1/`, or "" for a lone worker."""
    server = context.context()._collective_ops_server_def
    return f"/job:{server.job_name}/replica:0/task:{server.task_index}/" if server else ""


def configure_collectives(cluster: tf.train.ClusterSpec, index: int, heartbeat_secs: int) -> None:
    """Does `MultiWorkerMirroredStrategy`'s setup, which it refuses to do once any op has run."""
    runtime, leader = context.context(), "/job:worker/replica:0/task:0"
    runtime._collective_leader = leader
    runtime._collective_scoped_allocator_enabled_ops = ("CollectiveReduce",)
    runtime._collective_use_nccl_communication = False
    runtime._collective_device_filters = (f"/job:worker/task:{index}",)
    settings = tf.compat.v1.ConfigProto().experimental.coordination_config
    settings.service_type, settings.service_leader = "standalone", leader
    settings.enable_health_check = True
    settings.heartbeat_timeout_in_ms = heartbeat_secs * 1000
    settings.cluster_register_timeout_in_ms = 2 * heartbeat_secs * 1000
    settings.coordinated_job_list.add(name="worker", num_tasks=cluster.num_tasks("worker"))
    runtime._coordination_service_config = settings


# Legacy programs


def use_tf1_defaults(undo: contextlib.ExitStack) -> None:
    """`disable_v2_behavior`, but shapes go on holding integers, as code for 2.x needs them to."""
    if tf2.enabled():
        undo.callback(tf2.enable)
        undo.callback(tf.compat.v1.enable_tensor_equality)
    tf2.disable()
    tf.compat.v1.enable_v2_tensorshape()
    tf.compat.v1.disable_tensor_equality()
    _set(undo, context.context()._thread_local_data, "is_eager", False)
    _set(undo, context, "default_execution_mode", context.GRAPH_MODE)
    _set(undo, resource_variables_toggle, "_DEFAULT_USE_RESOURCE", False)
    _set(undo, control_flow_util, "ENABLE_CONTROL_FLOW_V2", False)


def _set(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def restore_private_names() -> None:
    """Puts back what tf-slim and old programs take from private modules, where it used to be."""
    v1 = tf.compat.v1
    register_conversion = tensor_conversion_registry.register_tensor_conversion_function
    moved: dict[str, dict[str, Any]] = {
        "framework.ops": {
            "IndexedSlices": tf.IndexedSlices,
            "Tensor": tf.Tensor,
            "register_tensor_conversion_function": register_conversion,
            # The registry is gone: `tf.is_tensor` now asks the object.
            "register_dense_tensor_like_type": lambda kind: setattr(kind, "is_tensor_like", True),
        },
        "ops.array_ops": {"stack": tf.stack, "unstack": tf.unstack},
        "ops.control_flow_ops": {
            name: getattr(v1, name)
            for name in ("Assert", "case", "cond", "switch_case", "while_loop")
        },
        "util.nest": {"is_sequence": nest.is_nested},
        "ops.variable_scope": {"variable": v1.Variable},
        "ops.variables": {"VariableV1": v1.Variable, "RefVariable": ref_variable.RefVariable},
    }
    for module, names in moved.items():
        for name, value in names.items():
            vars(importlib.import_module(f"tensorflow.python.{module}")).setdefault(name, value)
    training_ops = importlib.import_module("tensorflow.python.ops.gen_training_ops")
    sys.modules.setdefault("tensorflow.python.training.training_ops", training_ops)
    _restore_tracking_package()
    # TensorFlow looks for tf-slim's batch normalization where tf-keras no longer has it.
    layers = vars(importlib.import_module("tensorflow.python.layers.normalization"))
    layers["normalization"] = lazy_loader.LazyLoader(
        "normalization", layers, "tf_keras.src.legacy_tf_layers.normalization"
    )
    # Our variables are all resource variables, which no longer have this method.
    ResourceVariable.initialized_value = _initialized_value


def _restore_tracking_package() -> None:
    name = "tensorflow.python.training.tracking"
    package = sys.modules[name] = types.ModuleType(name)
    sys.modules["tensorflow.python.training"].tracking = package  # type: ignore[attr-defined]
    for old, new in {
        "base": "trackable.base",
        "data_structures": "trackable.data_structures",
        "graph_view": "checkpoint.graph_view",
        "tracking": "trackable.autotrackable",
        "util": "checkpoint.checkpoint",
    }.items():
        module = importlib.import_module(f"tensorflow.python.{new}")
        vars(package)[old] = sys.modules[f"{name}.{old}"] = module


def by_checkpoint_name(variables: Sequence[Any]) -> dict[str, Any]:
    """As a `Saver` names them. The parts of a partitioned variable come as one list."""
    names = importlib.import_module("tensorflow.python.training.saving.saveable_object_util")
    return dict(names.op_list_to_dict(variables, convert_variable_to_tensor=False))


def _initialized_value(variable: tf.Variable) -> tf.Tensor:
    is_initialized = tf.compat.v1.is_variable_initialized(variable)
    return tf.cond(is_initialized, variable.read_value, lambda: variable.initial_value)


def use_tf_keras(undo: contextlib.ExitStack) -> None:
    """Points `tf.keras` at tf-keras, if TensorFlow was imported before that was asked for."""
    if tf._tf_uses_legacy_keras:
        return
    _forget_tf_keras_modules()
    undo.callback(_forget_tf_keras_modules)
    for name, module in list(sys.modules.items()):
        if name == "tensorflow" or (
            name.startswith("tensorflow.") and name.endswith(("compat.v1", "compat.v2"))
        ):
            _point_at_tf_keras(undo, module, "v1" if name.endswith("v1") else "v2")


def _forget_tf_keras_modules() -> None:
    for name in [each for each in sys.modules if f"{each}.".startswith("tensorflow.keras.")]:
        del sys.modules[name]


def _point_at_tf_keras(undo: contextlib.ExitStack, api: Any, version: str) -> None:
    package = importlib.import_module(f"tf_keras.api._{version}")
    _set(undo, api, "__path__", [*package.__path__, *api.__path__])
    parts = {"keras": None} | {
        name: name for name in ("initializers", "losses", "metrics", "optimizers")
    }
    if version == "v1":
        parts = {"keras": None, "layers": "__internal__.legacy.layers"}
        api.nn.rnn_cell = lazy_loader.KerasLazyLoader(
            {}, version, "__internal__.legacy.rnn_cell", "rnn_cell"
        )
    for name, submodule in parts.items():
        if name in vars(api):
            undo.callback(setattr, api, name, vars(api)[name])
        setattr(api, name, lazy_loader.KerasLazyLoader({}, version, submodule, name))


# Keras models, for model_to_estimator


def tf_keras_compile_arguments(model: Any) -> dict[str, Any]:
    """Those that `compile` was given, less the optimizer."""
    arguments = model._get_compile_args()
    return {name: value for name, value in arguments.items() if name != "optimizer"}


def is_tf_keras_functional(model: Any) -> bool:
    """Whether it knows its inputs and outputs, as a `Sequential` with an input shape does too."""
    return bool(model._is_graph_network)


def set_tf_keras_inputs(model: Any, inputs: Any) -> None:
    model._set_inputs(inputs)


def weigh_tf_keras_samples(model: Any, weights: Sequence[Any]) -> None:
    """Builds a compiled model's loss and weighted metrics again, with a weight for each output."""
    model._compile_weights_loss_and_weighted_metrics(weights)


def tf_keras_learning_phase(is_training: bool) -> Any:
    backend = importlib.import_module("tf_keras.src.backend")
    return backend.deprecated_internal_learning_phase_scope(int(is_training))


def keras_layers(model: Any) -> list[Any]:
    """Those at any depth, of a tf-keras or Keras 3 model."""
    return list(model._flatten_layers())


def copy_decay_exclusions(source: Any, target: Any, pairs: Iterable[tuple[Any, Any]] = ()) -> None:
    """A Keras 3 optimizer's config lacks them. `pairs` has each variable, and then its copy."""
    source, target = (getattr(each, "inner_optimizer", each) for each in (source, target))
    if hasattr(source, "_exclude_from_weight_decay"):
        keys = source._exclude_from_weight_decay
        target.exclude_from_weight_decay([c for v, c in pairs if source._var_key(v) in keys])
        target._exclude_from_weight_decay_pattern = source._exclude_from_weight_decay_pattern


def graph_optimizer_config(optimizer: Any) -> dict[str, Any]:
    """Of one of tf-keras's newer optimizers, made in a graph, whose variables cannot be read."""
    usual = optimizer._serialize_hyperparameter

    def first_value(setting: Any) -> Any:
        if not isinstance(setting, tf.Variable):
            return usual(setting)
        constant = tf.get_static_value(setting.initial_value)
        return setting.initial_value if constant is None else constant

    optimizer._serialize_hyperparameter = first_value
    return dict(optimizer.get_config())


def object_saveables(root: Any) -> list[Any]:
    """With these a `Saver` writes what `tf.train.Checkpoint` would."""
    return list(graph_view.ObjectGraphView(root).frozen_saveable_objects())


# Keras 3

_KERAS_PER_PROCESS_STATE = ("object_name_uids", "global_seed_generator", "name_scope_stack")


@contextlib.contextmanager
def fresh_keras_state(seed: int | None) -> Iterator[None]:
    """Resets Keras's automatic layer names, and derives its default seeds from `seed`."""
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


@contextlib.contextmanager
def tensors_as_arrays(session: tf.compat.v1.Session) -> Iterator[None]:
    """Lets NumPy evaluate a graph's tensors. Keras serializes a tensor through NumPy."""

    def as_array(tensor: tf.Tensor, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(session.run(tensor), dtype)

    ops.SymbolicTensor.__array__ = as_array  # It otherwise inherits one that raises.
    try:
        yield
    finally:
        del ops.SymbolicTensor.__array__


def remember_keras_variable(variable: tf.Variable, wrapper: keras.Variable) -> None:
    variable._tpu_trainer_wrapper = wrapper


def keras_variable(variable: Any) -> Any:
    """The Keras variable that wraps a traced `tf.Variable`, if there is one."""
    return getattr(variable, "_tpu_trainer_wrapper", variable)


def _is_frozen_in_keras(variable: Any) -> bool:
    wrapper = keras_variable(variable)
    return isinstance(wrapper, keras.Variable) and not wrapper.trainable


def as_graph_element(graph: tf.Graph, value: Any) -> Any:
    """`graph.as_graph_element`, for Keras variables too."""
    return graph.as_graph_element(value.value if isinstance(value, keras.Variable) else value)
