"""The live state behind a traced graph: its variables, tables, iterators and writers."""

import contextlib
import dataclasses
import functools
import threading
import uuid
from collections.abc import Collection, Mapping

import tensorflow as tf

from tpu_trainer.engine import function_reuse, iterator_cleanup, variable_placement
from tpu_trainer.engine.ir import function_writer, graph_reader
from tpu_trainer.engine.ir.program import CONTROL_FLOW, AttrValue, Program, Ref, VariableSpec
from tpu_trainer.engine.passes import control_deps, device_placement, tpu_only_ops
from tpu_trainer.engine.passes.stateless_rng import PhiloxState
from tpu_trainer.engine.trace import Trace
from tpu_trainer.engine.workspace import Home, ReplicatedVariable, Workspace

_ITERATORS = ("IteratorV2", "Iterator", "OneShotIterator")
# The ops that may be the first to touch a variable that has no value yet.
_NEED_NO_VALUE = CONTROL_FLOW | {"AssignVariableOp", "VarIsInitializedOp"}


class State:
    """Creates each resource when a program first needs it. Use it with eager execution on."""

    def __init__(self, trace: Trace, workspace: Workspace) -> None:
        self.trace = trace
        self.workspace = workspace
        self.placement = workspace.placement
        self.initialized: set[str] = set()
        self.separate: set[str] = set()  # The variables of which each replica has its own copy.
        self.lock = threading.RLock()  # Queue runners use the session from threads of their own.
        self.writes = 0  # How often something other than a step has written variables.
        self.streams: list[VariableSpec] = []
        self.saved_streams: Mapping[str, tf.Tensor] = {}  # RNG state from an interrupted run.
        self._id = uuid.uuid4().hex
        self._resources: dict[tuple[str, str], tf.Tensor] = {}
        # Cached: every call of a loop needs them.
        self._resource_keys: dict[Ref, tuple[str, str]] = {}
        self._cleanup = contextlib.ExitStack()
        self._functions: list[function_writer.Lifted] = []
        self._input_acts_outside = False

    def close(self) -> None:
        self._cleanup.close()
        release = (
            iterator_cleanup.release_now
            if self._input_acts_outside
            else iterator_cleanup.release_later
        )
        iterators = [key for key in self._resources if key[0] in _ITERATORS]
        release(list(map(self._resources.pop, iterators)))
        self._resources.clear()
        self._functions.clear()
        self.workspace.end_session()

    def lift(self, program: Program, *, on_a_tpu: bool = False) -> function_writer.Lifted:
        """Lifts `program`, reusing the last session's kernels where that is known to be safe."""
        tpu_only_ops.refuse(program, self.trace.graph, on_a_tpu=on_a_tpu)
        device_placement.place_input(program, self.placement.hosts)
        if not on_a_tpu:
            device_placement.forget_tpu_cores(program)
        is_input = any("Dataset" in node.op for node in program.walk())
        self._input_acts_outside |= is_input and iterator_cleanup.acts_outside(program)
        if not function_reuse.may_be_reused(program):
            self._keep_staging_areas_apart(program)
            self._functions.append(function_writer.lift(program, salt=self._id))
            return self._functions[-1]
        lifted = function_writer.lift(program)
        return self.workspace.reuse(lifted, lambda: lifted)

    def _keep_staging_areas_apart(self, program: Program) -> None:
        """Makes `StagingArea` names unique: they have no handle, and are looked up by name."""
        for node in program.walk():
            if {"shared_name", "memory_limit"} <= node.attrs.keys():
                name = node.attrs["shared_name"].s + self._id.encode()
                node.attrs = {**node.attrs, "shared_name": AttrValue(s=name)}

    def variable(self, spec: VariableSpec) -> ReplicatedVariable:
        with self.lock:
            return self.workspace.variable(spec, self.home_of(spec))

    def storage(self, spec: VariableSpec) -> tf.Variable:
        """The copy that hooks and savers use: replica 0's, unless the variable is a slice."""
        if spec.name not in self.trace.per_replica.owners:
            return self.variable(spec).primary
        first, replica = self.trace.per_replica.owners[spec.name]
        local = replica - self.placement.first_replica
        if local not in range(self.placement.local_replicas):
            return self.mirror(spec).primary
        with self.lock:
            self.variable(first).separate()
        return self.variable(first).copy_for(local, is_separate=True)

    def mirror(self, spec: VariableSpec) -> ReplicatedVariable:
        """Our copy of a per-replica variable that another worker has."""
        with self.lock:
            return self.workspace.variable(spec, Home.HOST)

    def keep_separate(self, specs: Collection[VariableSpec]) -> None:
        """Stops the replicas of a device from sharing these variables."""
        new = [spec for spec in specs if spec.name not in self.separate]
        self.separate.update(spec.name for spec in new)
        with self.lock:
            for spec in new:
                self.variable(spec).separate()
            self._broadcast(new)

    def home_of(self, spec: VariableSpec) -> Home:
        if spec.name in self.trace.host_variables:
            return Home.HOST
        return Home.OFFLOADED if spec.name in self._offloaded else Home.DEVICES

    @functools.cached_property
    def _offloaded(self) -> frozenset[str]:
        if self.placement.kind != "GPU":
            return frozenset()
        return variable_placement.variables_off_the_gpu(self.trace.graph)

    def start_streams(self, streams: Mapping[VariableSpec, PhiloxState]) -> None:
        """Initialises each RNG variable once per session, however many step variants share it."""
        new = [spec for spec in streams if spec not in self.streams]
        for spec in new:
            value = self.saved_streams.get(spec.name, streams[spec])
            self.variable(spec).primary.assign(tf.convert_to_tensor(value, tf.int64))
        self.streams += new
        self.note_written(new)

    def note_written(self, specs: Collection[VariableSpec]) -> None:
        """Records a write to replica 0's copies, and broadcasts it to the other replicas."""
        if specs:
            self.workspace.restore_cache.invalidate()
            with self.lock:
                self.writes += 1
                self._broadcast(specs)
            self.initialized.update(spec.name for spec in specs)

    def _broadcast(self, specs: Collection[VariableSpec]) -> None:
        owners = self.trace.per_replica.owners
        whole = [self.variable(spec) for spec in specs if spec.name not in owners]
        firsts = dict.fromkeys(owners[spec.name][0] for spec in specs if spec.name in owners)
        self.workspace.broadcast(whole, sliced=list(map(self.variable, firsts)))

    def check_initialized(self, program: Program, *, is_step: bool = False) -> None:
        """Raises if `program` reads an unset variable, whose reused storage has a stale value."""
        unset = {
            ref: s.name for ref, s in program.variables().items() if s.name not in self.initialized
        }
        slices = self.trace.per_replica.slices
        missing = [
            each.name
            for spec in program.variables().values()
            for each in (slices.get(spec.name, ())[1:] if is_step else ())
            if each.name not in self.initialized
        ]
        for node in program.nodes if unset else ():
            for ref in node.inputs:
                if ref not in unset or node.op == "VarIsInitializedOp":
                    continue
                name = unset.pop(ref)
                if node.op not in _NEED_NO_VALUE:
                    missing.append(name)
        if missing:
            raise tf.errors.FailedPreconditionError(
                None,
                None,
                f"A variable must be initialized or restored before it is read; these were not: "
                f"{', '.join(missing)}. Check the Scaffold's init_op and saver.",
            )

    def resource(self, ref: Ref) -> tf.Tensor:
        """The handle of a resource other than a variable."""
        op = self.trace.graph.get_operation_by_name(ref.node)
        with self.lock:
            if ref not in self._resource_keys:
                shared_name = op.node_def.attr.get("shared_name", AttrValue()).s.decode()
                self._resource_keys[ref] = op.type, shared_name or op.name
            key = self._resource_keys[ref]
            if key not in self._resources:
                make = self._make_iterator if op.type in _ITERATORS else self._make_resource
                with tf.device(self.host_of(ref)):
                    self._resources[key] = make(op)
        return self._resources[key]

    def host_of(self, resource: Ref) -> str:
        device = self.trace.graph.get_operation_by_name(resource.node).device
        return device_placement.host_of(device, self.placement.hosts)

    def _make_iterator(self, op: tf.Operation) -> tf.Tensor:
        types, shapes = op.get_attr("output_types"), op.get_attr("output_shapes")
        handle = tf.raw_ops.AnonymousIteratorV3(output_types=types, output_shapes=shapes)
        if op.type == "OneShotIterator":
            factory = graph_reader.read_function(op.graph, op.get_attr("dataset_factory").name)
            (dataset,) = self.lift(factory).run({})
            tf.raw_ops.MakeIterator(dataset=dataset, iterator=handle)
        return handle

    def _make_resource(self, op: tf.Operation) -> tf.Tensor:
        program = graph_reader.read_graph(list(op.inputs))
        node = graph_reader.read_op(op)
        if any(attr.name == "shared_name" for attr in op.op_def.attr):
            # The runtime finds resources by name, and other sessions have the same graph.
            unique = AttrValue(s=f"{op.name}_{self._id}".encode())
            node.attrs = {**node.attrs, "shared_name": unique}
        program = dataclasses.replace(program, nodes=[*program.nodes, node], results=[node.ref])
        control_deps.order(program)
        device_placement.place_input(program, self.placement.hosts)
        self._functions.append(function_writer.lift(program, salt=self._id))
        (handle,) = self._functions[-1].run({})
        # Destroying a summary writer also flushes it.
        self._cleanup.callback(tf.raw_ops.DestroyResourceOp, resource=handle)
        return handle
