"""Turns a `Step` into a `Plan`: lifted functions, and the wiring between them."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UnsupportedError
from tpu_trainer.engine import cpu
from tpu_trainer.engine.ir import graph_reader, resource_access
from tpu_trainer.engine.ir.function_writer import Lifted
from tpu_trainer.engine.ir.program import Node, Program, Ref, VariableSpec
from tpu_trainer.engine.overlap import Overlap, find_overlap
from tpu_trainer.engine.passes import pipeline, stateless_rng
from tpu_trainer.engine.passes.split_at_collectives import Schedule
from tpu_trainer.engine.state import State
from tpu_trainer.engine.step import Step
from tpu_trainer.engine.workspace import Home, ReplicatedVariable

_KEEP_THEIR_PLACE = ("QueueDequeue", "ReaderRead", "IteratorGetNext")
# The ops that can signal the end of the input with an OutOfRangeError.
_MAY_RUN_OUT = (*_KEEP_THEIR_PLACE, "ResourceCountUpTo", "PyFunc", "EagerPyFunc")
_AWAITS_INPUT = VariableSpec("<awaits input>", tf.int64, ())
_INTERRUPTED = VariableSpec("<interrupted>", tf.int64, ())


@dataclasses.dataclass(frozen=True)
class Source:
    """An iterator's `get_next`. The loop calls it itself, so as to detect the end of input."""

    iterator: Ref
    outputs: tuple[tuple[Ref, tf.TensorSpec], ...]
    host: str

    @property
    def structure(self) -> dict[str, Any]:
        """The `output_types` and `output_shapes` attributes for ops that read it."""
        return {
            "output_types": [spec.dtype for _, spec in self.outputs],
            "output_shapes": [spec.shape for _, spec in self.outputs],
        }


@dataclasses.dataclass(frozen=True)
class Watched:
    """A tensor whose last value the loop returns."""

    ref: Ref
    dtype: tf.DType
    on_replica: bool
    is_report: bool  # Otherwise it is for a hook.


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything that a compiled loop depends on. It holds no graph, and equal plans share code."""

    sources: tuple[Source, ...]
    input: Lifted | None
    scattered: tuple[tuple[Ref, tuple[Ref, ...]], ...]  # As `Step.replica_inputs`.
    partitioned: tuple[tuple[Ref, tuple[int, ...]], ...]  # As `Step.partitioned_inputs`.
    model: Schedule
    gathered: tuple[tuple[Ref, Ref], ...]  # As `Step.host_inputs`.
    host: Lifted | None
    watched: tuple[Watched, ...]
    stop_if: Ref | None  # One of `watched`.
    global_step: ReplicatedVariable
    variables: tuple[tuple[Ref, ReplicatedVariable], ...]
    separate: frozenset[str]  # The variables that the replicas of a device do not share.
    # Each per-replica variable that the step writes, and our mirrors of other workers' replicas.
    mirrors: tuple[tuple[ReplicatedVariable, tuple[tuple[int, ReplicatedVariable], ...]], ...]
    externals: tuple[tuple[Ref, tf.TensorSpec], ...]  # Feeds, iterators, tables: passed per call.
    shapes: tuple[tuple[Ref, tf.TensorSpec], ...]  # Of the tensors that pass between functions.
    awaits_input: ReplicatedVariable  # The loop keeps it at 1 while it waits for its sources.
    interrupted: ReplicatedVariable  # Set it to 1, and the loop ends as soon as it can.
    # Ops whose position or seeded random numbers are in their kernels, where we cannot save them.
    unsaveable_ops: tuple[str, ...]
    may_run_out: bool  # Whether other input, such as a queue, may raise OutOfRangeError mid-step.
    overlap: Overlap | None  # None if the input, the step and the host's part must run serially.
    is_unthreaded: bool  # Whether each op runs on one thread.
    is_deterministic: bool

    def handle(self, variable: ReplicatedVariable, replica: int) -> tf.Tensor:
        """The handle by which a local replica uses `variable`."""
        return variable.copy_for(replica, is_separate=variable.spec.name in self.separate).handle


class Parts:
    """Which of a step's ops run before the replicas, on them, and after them."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.host_placeholders = {Ref.of(placeholder) for placeholder, _ in step.host_inputs}
        self.batches = [tensor for _, tensors in step.replica_inputs for tensor in tensors]
        self.sent = [tensor for _, tensor in step.host_inputs]
        self.reports = [*step.reports, *([] if step.stop_if is None else [step.stop_if])]
        self.input_ops = set(graph_reader.needed_ops(self.batches))
        self.replica_ops = set(graph_reader.needed_ops([*step.replica_ops, *self.sent]))
        self.replica_ops.update(placeholder.op for placeholder, _ in step.replica_inputs)
        self.host_ops = set(graph_reader.needed_ops([*step.host_ops, *self.reports]))
        self.host_ops.update(placeholder.op for placeholder, _ in step.host_inputs)
        self.all_ops = self.input_ops | self.replica_ops | self.host_ops

    def on_replica(self, tensor: tf.Tensor) -> bool:
        op = tensor.op
        return self._step.is_unreplicated or (
            (op in self.replica_ops or _shares_control_flow(op, self.replica_ops))
            and op not in self.host_ops
        )


def frontier(
    wanted: Iterable[tf.Tensor | tf.Operation], already_run: Collection[tf.Operation]
) -> list[tf.Tensor]:
    """The outputs of `already_run` ops from which `wanted` can be computed.

    An extra result of a TF1 loop or conditional that has already run counts as one of them, since
    it can only be computed along with the others.
    """
    found: dict[Ref, tf.Tensor] = {}
    seen: set[tf.Operation] = set()
    pending = list(wanted)
    while pending:
        item = pending.pop()
        op = item if isinstance(item, tf.Operation) else item.op
        if op in already_run and op.type != "Const":
            if item is not op:
                found[Ref.of(item)] = item
        elif _shares_control_flow(op, already_run):
            found[Ref.of(op.outputs[0])] = op.outputs[0]
        elif op not in seen:
            seen.add(op)
            pending += [*op.inputs, *op.control_inputs]
    return [found[ref] for ref in sorted(found)]


def _shares_control_flow(result: tf.Operation, already_run: Collection[tf.Operation]) -> bool:
    if result.type not in ("Exit", "Merge"):
        return False
    context = tf_internals.control_flow_of(result.inputs[0].op)
    return context is not None and context.pivot.op in already_run


def make_plan(
    state: State,
    step: Step,
    parts: Parts,
    watch: Sequence[tf.Tensor],
    extra_ops: Sequence[tf.Operation],
    fed: Collection[Ref],
) -> Plan:
    """Plans `step` so that it also returns `watch`, runs `extra_ops` and accepts `fed`."""
    watch = [*parts.reports, *watch]
    from_replica = [tensor for tensor in watch if parts.on_replica(tensor)]
    from_host = [tensor for tensor in watch if not parts.on_replica(tensor)]
    replica_ops = [*step.replica_ops, *extra_ops]
    pulls = _pulls([*replica_ops, *watch] if step.is_unreplicated else parts.batches, fed)
    sources = tuple(
        _source(state, op, trusts_declared_shapes=not step.is_unreplicated) for op in pulls
    )
    pulled = [ref for source in sources for ref, _ in source.outputs]

    before = after = None
    if step.is_unreplicated:
        scattered: list[tuple[Ref, tuple[Ref, ...]]] = [(ref, (ref,)) for ref in pulled]
    else:
        scattered = [(Ref.of(p), tuple(map(Ref.of, ts))) for p, ts in step.replica_inputs]
        passed_on = frontier([*step.host_ops, *from_host], parts.input_ops)
        before = graph_reader.read_graph([*parts.batches, *passed_on], fed={*fed, *pulled})
        given = {*fed, *parts.host_placeholders, *map(Ref.of, passed_on)}
        after = graph_reader.read_graph(
            from_host, step.host_ops, given, already_run=parts.input_ops
        )
        for on_host in (before, after):
            pipeline.order(on_host, state.trace)
            state.check_initialized(on_host)
    given = {*fed, *(ref for ref, _ in scattered)}
    model = graph_reader.read_graph([*parts.sent, *from_replica], replica_ops, given)
    # A shape that a program declares for its batches may be wrong for the last of them.
    is_declared = step.is_unreplicated and any(
        tensor.shape != shape
        for op in pulls
        for tensor, shape in zip(op.outputs, _output_shapes(op), strict=True)
    )
    tuning = cpu.choose_tuning(
        state.placement, state.trace.graph, parts.replica_ops, step.is_training and not is_declared
    )
    _rewrite(state, model, tuning)
    for on_host in filter(None, (before, after)):
        _check_host_writes(state, model, on_host)
    may_run_out = any(map(_may_run_out, (before or model).walk()))
    overlap = None
    if state.placement.kind != "CPU" and scattered and not may_run_out:
        overlap = find_overlap(step.global_step, before, model, after)
    if overlap and state.placement.workers.count > 1:
        # Workers end their calls at different steps, and their hosts all-gather at every step, so
        # the host's part cannot lag.
        overlap = dataclasses.replace(overlap, lags_host=False)
    varying = [ref for ref, by_replica in scattered if len(set(by_replica)) > 1]
    schedule = pipeline.split_into_stages(model, state, varying, tuning)

    programs = [program for program in (before, model, after) if program is not None]
    variables = {ref: spec for program in programs for ref, spec in program.variables().items()}
    state.trace.per_replica.check_usable_in_a_step(variables.values())
    resources = {source.iterator for source in sources} | {
        ref
        for program in programs
        for ref, argument in program.arguments.items()
        if argument.dtype == tf.resource and ref not in variables
    }
    crossing = [each.value for stage in schedule.stages for each in stage.collectives]
    crossing += map(Ref.of, [*parts.batches, *parts.sent])
    reports = set(map(Ref.of, parts.reports))
    other_input = _KEEP_THEIR_PLACE if sources else _MAY_RUN_OUT
    return Plan(
        sources=sources,
        input=None if before is None else state.lift(before),
        scattered=tuple(scattered),
        partitioned=tuple((Ref.of(p), dims) for p, dims in step.partitioned_inputs),
        model=schedule,
        gathered=tuple((Ref.of(p), Ref.of(tensor)) for p, tensor in step.host_inputs),
        host=None if after is None else state.lift(after),
        watched=tuple(
            Watched(Ref.of(t), t.dtype, parts.on_replica(t), Ref.of(t) in reports) for t in watch
        ),
        stop_if=None if step.stop_if is None else Ref.of(step.stop_if),
        global_step=state.variable(graph_reader.variable_spec(step.global_step.handle.op)),
        variables=tuple((ref, state.variable(spec)) for ref, spec in variables.items()),
        separate=frozenset(state.separate),
        mirrors=tuple(_mirrors(state, model)),
        externals=_specs(state.trace.graph, sorted({*resources, *fed})),
        shapes=(*_specs(state.trace.graph, crossing), *(o for s in sources for o in s.outputs)),
        awaits_input=state.workspace.variable(_AWAITS_INPUT, Home.HOST),
        interrupted=state.workspace.variable(_INTERRUPTED, Home.HOST),
        unsaveable_ops=tuple(
            node.name
            for program in programs
            for node in program.walk()
            if stateless_rng.is_seeded(node) or node.op.startswith(other_input)
        ),
        may_run_out=may_run_out,
        overlap=overlap,
        is_unthreaded=tuning.unthreaded,
        is_deterministic=tf_internals.is_deterministic(),
    )


def _mirrors(
    state: State, model: Program
) -> Iterator[tuple[ReplicatedVariable, tuple[tuple[int, ReplicatedVariable], ...]]]:
    placement, written = state.placement, resource_access.written_resources(model)
    local = range(placement.first_replica, placement.first_replica + placement.local_replicas)
    for ref, spec in model.variables().items():
        slices = enumerate(state.trace.per_replica.slices.get(spec.name, ()))
        mirrors = tuple((n, state.mirror(each)) for n, each in slices if n not in local)
        if mirrors and ref in written:
            yield state.variable(spec), mirrors


def _may_run_out(node: Node) -> bool:
    return node.op.startswith(_MAY_RUN_OUT) and node.op != "IteratorGetNextAsOptional"


def _pulls(wanted: Sequence[tf.Tensor | tf.Operation], fed: Collection[Ref]) -> list[tf.Operation]:
    """The `IteratorGetNext` ops that `wanted` depends on."""
    return [
        op
        for op in graph_reader.needed_ops(wanted, fed)
        if op.type in ("IteratorGetNext", "IteratorGetNextSync")
        and graph_reader.is_resource_source(op.inputs[0].op)
        and not any(Ref.of(tensor) in fed for tensor in op.outputs)
    ]


def _source(state: State, pull: tf.Operation, *, trusts_declared_shapes: bool) -> Source:
    """A `Session` never checked shapes from `set_shape`, so only replicated steps trust them."""
    outputs = tuple(
        (Ref.of(each), tf.TensorSpec(each.shape if trusts_declared_shapes else shape, each.dtype))
        for each, shape in zip(pull.outputs, _output_shapes(pull), strict=True)
    )
    iterator = Ref.of(pull.inputs[0])
    return Source(iterator, outputs, state.host_of(iterator))


def _output_shapes(pull: tf.Operation) -> list[tf.TensorShape]:
    return list(map(tf.TensorShape, pull.get_attr("output_shapes")))


def _specs(graph: tf.Graph, refs: Iterable[Ref]) -> tuple[tuple[Ref, tf.TensorSpec], ...]:
    """The static shape and dtype of each tensor. Tensors that a pass created are skipped."""
    specs = []
    for ref in refs:
        try:
            tensor = graph.get_tensor_by_name(str(ref))
        except KeyError:
            continue
        specs.append((ref, tf.TensorSpec(tensor.shape, tensor.dtype)))
    return tuple(specs)


def program_for_tpu(state: State, step: Step) -> Program:
    """The program that each TPU core would run, with its batch and variables as arguments."""
    parts = Parts(step)
    results = [*parts.sent, *filter(parts.on_replica, parts.reports)]
    given = {Ref.of(placeholder) for placeholder, _ in step.replica_inputs}
    model = graph_reader.read_graph(results, step.replica_ops, given)
    state.initialized.update(spec.name for spec in model.variables().values())
    state.initialized.update(state.trace.per_replica.owners)
    _rewrite(state, model, cpu.Tuning())
    return model


def _rewrite(state: State, model: Program, tuning: cpu.Tuning) -> None:
    state.start_streams(pipeline.rewrite(model, state.trace, state.placement, tuning))
    state.check_initialized(model, is_step=True)


def _check_host_writes(state: State, model: Program, host: Program) -> None:
    written = resource_access.written_resources(host)
    shared = [
        spec.name
        for ref, spec in model.variables().items()
        if ref in written and state.home_of(spec) is not Home.HOST
    ]
    if shared and state.placement.replicas > 1:
        raise UnsupportedError(
            "An input_fn, host_call or metric_fn may not write a variable that the model uses, "
            f"since only one replica would see it; it writes {sorted(shared)}. "
            "Make the write part of train_op."
        )
