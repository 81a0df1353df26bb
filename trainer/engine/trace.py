"""The graph in which `input_fn` and `model_fn` are called, and what we record while they run."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import garbage, tf_internals
from tpu_trainer.engine import collective_gradients, keras_equality, reference_variables
from tpu_trainer.engine.ir import collectives
from tpu_trainer.engine.ir.graph_reader import needed_ops, read_op, source_of, variable_name
from tpu_trainer.engine.ir.program import CONTROL_FLOW, Ref
from tpu_trainer.engine.ir.resource_access import writes_input
from tpu_trainer.engine.per_replica_variables import PerReplicaVariables
from tpu_trainer.engine.step import Step

_KERAS_FOLDER = os.path.dirname(keras.__file__) + os.sep
_TF_KERAS_FOLDER = f"{os.sep}tf_keras{os.sep}"
# A write made under one of these Keras methods belongs to the step, whatever its value.
_KERAS_STEP_METHODS = frozenset({"__call__", "apply", "update_state"})


class Trace:
    """A real `tf.Graph`, so that collections, names and scaffolds mean what they always did."""

    def __init__(self, seed: int | None) -> None:
        garbage.collect_if_affordable()
        keras_equality.install()
        self.graph = tf_internals.Graph()
        self.graph.seed = seed
        self.host_variables: set[str] = set()
        self.per_replica = PerReplicaVariables()
        self.keras_seed_variables: set[str] = set()
        self.keras_step_counters: set[str] = set()
        self.keras_optimizer_variables: set[str] = set()
        self.keras_optimizers: list[Any] = []
        # Variables whose ops must run in the order written, as Keras 3 expects of its own.
        self.ordered_variables: set[str] = set()
        self.first_ops: list[str] = []  # Ops that run before any other op on their variables.
        # Each path passed to `init_from_checkpoint`, and whether it initialised any variable.
        self.initial_checkpoints: dict[str, bool] = {}
        # Writes such as `set_weights`, which run once after the initializers and not at every step.
        self.keras_setup_ops: list[tf.Operation] = []
        # The tensors by which reference variables are fetched. A Session returned their live
        # storage, so a hook saw the value from after the step.
        self.reference_reads: set[Ref] = set()
        self._keras_variables: set[str] = set()
        self._initializers: set[tf.Operation] = set()
        self._ops_examined = 0
        self._on_host = False

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Makes the graph the default, with variables that we can lift."""
        with (
            self.graph.as_default(),
            tf.variable_creator_scope(self._create_variable),
            tf_internals.fresh_keras_state(self.graph.seed),
            tf_internals.watching_init_from_checkpoint(self._note_checkpoint),
            reference_variables.reaching_their_optimizers(),
            tf_internals.using_gradients(collective_gradients.GRADIENTS),
        ):
            yield

    @contextlib.contextmanager
    def on_host(self) -> Iterator[None]:
        """Variables made here exist once, on the host, not once per replica."""
        previous, self._on_host = self._on_host, True
        try:
            yield
        finally:
            self._on_host = previous

    def move_to_replicas(self, ops: Iterable[tf.Operation]) -> None:
        """Gives each replica its own copy of the host's variables that `ops` use."""
        handles = (tensor.op for op in ops for tensor in op.inputs)
        self.host_variables -= {variable_name(op) for op in handles if op.type == "VarHandleOp"}

    def leave_masters_on_host(self, step: Step) -> None:
        """Beside per-replica variables, keeps those that the replicas do not use off the devices.

        They are whole weights, from which hooks fill the slices, and may be too large for a core.
        """
        if self.per_replica.slices:
            sent = [tensor for _, tensor in step.host_inputs]
            used = {t.op for op in needed_ops([*step.replica_ops, *sent]) for t in op.inputs}
            unused = {op for op in self.graph.get_operations() if op.type == "VarHandleOp"} - used
            names = set(map(variable_name, unused - {step.global_step.handle.op}))
            self.per_replica.masters = names - self.per_replica.owners.keys() - self.host_variables
            self.host_variables |= self.per_replica.masters

    def take_keras_updates(self) -> list[tf.Operation]:
        """The writes that Keras 3 has made since the last call.

        Layers, optimizers and metrics expect every write to run, and return no op to ask for it.
        """
        ops = self.graph.get_operations()
        fresh, self._ops_examined = ops[self._ops_examined :], len(ops)
        updates: list[tf.Operation] = []
        for op in fresh:
            written = written_variables([op])
            if not written or op in self._initializers:
                continue
            methods = {f.name for f in _frames(op) if f.filename.startswith(_KERAS_FOLDER)}
            # A conditional or a tf.function hides the frames of the layers inside it.
            wraps_keras = op.type in CONTROL_FLOW and written & self._keras_variables
            if not methods and not wraps_keras:
                continue
            self.ordered_variables |= written
            if methods.isdisjoint(_KERAS_STEP_METHODS) and _assigns_a_constant(op):
                self.keras_setup_ops.append(op)
            else:
                updates.append(op)
        return updates

    def forgotten_layer_updates(self, step_ops: Iterable[tf.Operation]) -> list[str]:
        """The variables that `tf.layers` or tf-keras meant to update, but `step_ops` do not."""
        reached = needed_ops(step_ops)
        listed = [
            getattr(item, "op", item) for item in self.graph.get_collection(v1.GraphKeys.UPDATE_OPS)
        ]
        meant = written_variables(needed_ops(op for op in listed if isinstance(op, tf.Operation)))
        meant |= written_variables(
            op
            for op in self.graph.get_operations()
            if op not in self._initializers
            and written_variables([op])
            and any(_TF_KERAS_FOLDER in f.filename and f.name == "call" for f in _frames(op))
        )
        return sorted(meant - written_variables(reached))

    def summaries_with_no_writer(self) -> list[tf.Operation]:
        """Finds TF2 `tf.summary` calls made with no writer. Each leaves only a constant False."""
        return [
            op
            for op in self.graph.get_operations()
            if op.type == "Const" and op.outputs[0].dtype == tf.bool and _says_no_writer(op)
        ]

    def outside_compilation_ops(self, function: str | None) -> set[str]:
        """The ops created under `outside_compilation`, in `function` or else in the graph.

        They are found by their tracebacks, since outside a TPU context that call leaves no
        attribute.
        """
        graph = self.graph
        ops = tf_internals.ops_in_function(graph, function) if function else graph.get_operations()
        return {op.name for op in ops for f in _frames(op) if f.name == "outside_compilation"}

    def _note_checkpoint(self, path: str, gave_a_variable: bool) -> None:
        self.initial_checkpoints[path] = gave_a_variable or self.initial_checkpoints.get(
            path, False
        )

    def _create_variable(self, create: Callable[..., tf.Variable], **kwargs: Any) -> tf.Variable:
        asked = kwargs.get("use_resource")
        is_reference = not (v1.resource_variables_enabled() if asked is None else asked)
        kwargs["use_resource"] = True
        if is_reference and kwargs.get("validate_shape") is False and kwargs.get("shape") is None:
            kwargs["shape"] = tf.TensorShape(None)  # It may be assigned a value of any shape.
        owners = keras_callers()
        wrapper = next((owner for owner in owners if isinstance(owner, keras.Variable)), None)
        if wrapper is None:
            variable = create(**kwargs)
        else:
            # Name scopes are numbered by how often they were entered, which differs between
            # training and evaluation. Keras's own path does not.
            with v1.get_default_graph().name_scope(None):
                variable = create(**{**kwargs, "name": wrapper.path})
        if not tf.is_symbolic_tensor(variable.handle) or variable.graph is not self.graph:
            return variable
        name = variable_name(variable.handle.op)
        self._initializers.add(variable.initializer)
        if is_reference:
            reference_variables.stand_in(variable)
            self.reference_reads.add(Ref.of(self.graph.as_graph_element(variable)))
        if self._on_host:
            self.host_variables.add(name)
        if wrapper is not None:
            tf_internals.remember_keras_variable(variable, wrapper)
            self._note_keras_variable(variable, name, wrapper.name, owners)
        return variable

    def _note_keras_variable(
        self, variable: tf.Variable, name: str, role: str, owners: list[object]
    ) -> None:
        self._keras_variables.add(name)
        optimizers = [owner for owner in owners if isinstance(owner, tf_internals.BaseOptimizer)]
        in_optimizer = bool(optimizers)
        in_metric = any(isinstance(owner, keras.metrics.Metric) for owner in owners)
        is_seed = role == "seed_generator_state"
        if is_seed:
            self.keras_seed_variables.add(name)
        if in_optimizer:
            self.keras_optimizer_variables.add(name)
        if in_optimizer and role == "iteration":
            self.keras_step_counters.add(name)
            self.keras_optimizers.append(optimizers[0])
        # Keep these out of checkpoints. A saved learning rate would override the one that model_fn
        # sets, and the others do not exist in every mode.
        if is_seed or in_metric or (in_optimizer and role == "learning_rate"):
            saved = self.graph.get_collection_ref(v1.GraphKeys.GLOBAL_VARIABLES)
            saved[:] = [other for other in saved if other is not variable]
            self.graph.add_to_collection(v1.GraphKeys.LOCAL_VARIABLES, variable)


def written_variables(ops: Iterable[tf.Operation]) -> set[str]:
    """The names of the variables that `ops` may write."""
    return {
        variable_name(source)
        for op in ops
        if op.type not in ("ReadVariableOp", "VarIsInitializedOp") and _is_stateful(op.type)
        for index, tensor in enumerate(op.inputs)
        if tensor.dtype == tf.resource
        and (source := source_of(tensor)).type == "VarHandleOp"
        and writes_input(op.type, op.node_def.attr, index)
    }


def is_collective(op: tf.Operation) -> bool:
    """Whether `op` exchanges tensors between replicas, or has such an op in its bodies."""
    return op.type in collectives.OPS or (
        op.type in CONTROL_FLOW and collectives.holds_collective(read_op(op))
    )


@functools.cache
def _is_stateful(op_type: str) -> bool:
    definition = tf_internals.op_def(op_type)  # A `Defun` has none.
    return definition is None or bool(definition.is_stateful) or op_type in CONTROL_FLOW


def _frames(op: tf.Operation) -> Iterable[Any]:
    return op.traceback or ()  # An imported op has none.


def _says_no_writer(constant: tf.Operation) -> bool:
    names = {f.name for f in _frames(constant) if f.filename.endswith("summary_ops_v2.py")}
    return names == {"write"} and not constant.outputs[0].consumers()


def _assigns_a_constant(op: tf.Operation) -> bool:
    return op.type == "AssignVariableOp" and not any(
        source.op_def.is_stateful or source.type == "Placeholder"
        for source in needed_ops([op.inputs[1]])
    )


def keras_callers() -> list[object]:
    """The objects of Keras 3 and tf-keras whose methods are on the stack, innermost first."""
    owners = []
    frame = inspect.currentframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if path.startswith(_KERAS_FOLDER) or _TF_KERAS_FOLDER in path:
            owners.append(frame.f_locals.get("self"))
        frame = frame.f_back
    return owners
