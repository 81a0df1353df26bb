"""Runs a copy of part of a pipeline to inspect its elements, without advancing its iterator."""

import contextlib
import dataclasses
import uuid
from collections.abc import Container, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.common import bucket_errors
from tpu_trainer.common.errors import TransientError
from tpu_trainer.engine.input_state.pipelines import Pipeline
from tpu_trainer.engine.ir import function_writer, graph_reader
from tpu_trainer.engine.ir.program import CONTROL_FLOW, Argument, Node, Program, Ref, make_node
from tpu_trainer.engine.state import State

SHUFFLES = ("ShuffleDataset", "ShuffleAndRepeatDataset")
# Left out of a copy, since they change only the order or timing of elements.
_BYPASSED = (*SHUFFLES, "RandomShuffle", "CacheDataset", "PrefetchDataset", "OptionsDataset")
# After a shuffle these could select any element, so a copy leaves them out too.
_PICKERS = ("TakeDataset", "SkipDataset", "ShardDataset")
_NEVER_COPIED = (
    "PyFunc", "EagerPyFunc", "GeneratorDataset", "Snapshot", "DataService", "Placeholder",
    "Switch", "Enter",
)  # fmt: skip
_ONLY_READ = CONTROL_FLOW | {
    "MatchingFiles", "ReadVariableOp", "ResourceGather", "LookupTableFindV2", "LookupTableSizeV2",
}  # fmt: skip


class CannotProbeError(Exception):
    """That part of the pipeline calls Python, has side effects, needs a feed, or fails."""


class Probe:
    """Evaluates tensors and datasets of one pipeline. Use it with eager execution on."""

    def __init__(self, state: State, pipeline: Pipeline) -> None:
        self._state, self._pipeline = state, pipeline
        self._known: dict[Ref, tf.Tensor] = {}  # So that a bucket is listed only once.

    def value(self, ref: Ref) -> Any:
        nodes = self._pipeline.program.nodes
        constant = next((n for n in nodes if n.op == "Const" and n.ref == ref), None)
        if constant is not None and len(self._pipeline.initializers) <= 1:
            return tf.make_ndarray(constant.attrs["value"].tensor)
        if ref not in self._known:
            with self._running(nodes, ref, is_a_sample=False) as value:
                self._known[ref] = value
        return self._known[ref].numpy()

    @contextlib.contextmanager
    def dataset(
        self, nodes: Sequence[Node], ref: Ref, specs: Any, *, is_a_sample: bool = False
    ) -> Iterator[tf.data.Dataset]:
        """The unshuffled dataset at `ref`. Only a sample may run random ops or read images."""
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        with self._running(nodes, ref, is_a_sample) as variant:
            yield tf.data.experimental.from_variant(variant, specs).with_options(options)

    @contextlib.contextmanager
    def _running(self, nodes: Sequence[Node], ref: Ref, is_a_sample: bool) -> Iterator[tf.Tensor]:
        if len(self._pipeline.initializers) > 1:  # Any of them may have been run.
            raise CannotProbeError
        program = needed(Program({}, list(nodes), [ref], []), self._known)
        for node in program.nodes:
            _check(node, is_a_sample, is_in_a_body=False)
        values = {each: self._argument(each, program) for each in free_inputs(program)}
        try:
            lifted = function_writer.lift(program, salt=uuid.uuid4().hex)
            with tf.device(self._state.host_of(self._pipeline.iterator)):
                yield lifted.run(values)[0]
        except tf.errors.OpError as error:
            raise_if_transient(error)
            raise CannotProbeError from error

    def _argument(self, ref: Ref, program: Program) -> tf.Tensor:
        state, variable = self._state, None
        if ref in self._known:
            value = self._known[ref]
        else:
            op = state.trace.graph.get_operation_by_name(ref.node)
            if op.type == "VarHandleOp":
                variable = graph_reader.variable_spec(op)
                value = state.variable(variable).primary.handle
            elif "Table" in op.type:
                value = state.resource(ref)
            else:
                raise CannotProbeError
        program.arguments[ref] = Argument(value.dtype, variable)
        return value


def raise_if_transient(error: tf.errors.OpError) -> None:
    """Re-raises a storage outage, which says nothing about the data or the saved position."""
    if isinstance(failure := bucket_errors.behind(error), TransientError):
        raise failure from None


def needed(program: Program, known: Container[Ref] = ()) -> Program:
    """Prunes `program` to what its results need, without side effects, devices or `_BYPASSED`."""
    nodes: dict[str, Node] = {}
    shuffled: set[str] = set()
    for node in program.nodes:
        follows_a_shuffle = any(ref.node in shuffled for ref in node.inputs)
        if follows_a_shuffle or "Shuffle" in node.op:
            shuffled.add(node.name)
        is_bypassed = node.op.startswith(_BYPASSED) or (follows_a_shuffle and node.op in _PICKERS)
        nodes[node.name] = (
            make_node(node.name, "Identity", node.inputs[:1], T=node.outputs[0])
            if is_bypassed
            else node
        )
    kept, pending = set(), list(program.results)
    while pending:
        ref = pending.pop()
        if ref.node in nodes and ref.node not in kept and ref not in known:
            kept.add(ref.node)
            pending += nodes[ref.node].inputs
    copies = [
        dataclasses.replace(
            node,
            after=[],
            device="",
            bodies={key: list(map(needed, bodies)) for key, bodies in node.bodies.items()},
        )
        for node in nodes.values()
        if node.name in kept
    ]
    return Program(dict(program.arguments), copies, program.results, [], program.header)


def free_inputs(program: Program) -> list[Ref]:
    """The tensors that `program` uses but none of its nodes produces."""
    names = {node.name for node in program.nodes}
    refs = [*(ref for node in program.nodes for ref in node.inputs), *program.results]
    return [ref for ref in dict.fromkeys(refs) if ref.node not in names]


def _check(node: Node, is_a_sample: bool, is_in_a_body: bool) -> None:
    if node.op == "ReadFile":  # In a body, that is a request for each element.
        is_allowed = is_a_sample or not is_in_a_body
    elif "seed2" in node.attrs or node.op.startswith("RandomDataset"):
        is_allowed = is_a_sample
    else:
        is_allowed = not node.is_stateful or "Dataset" in node.op or node.op in _ONLY_READ
    if not is_allowed or node.op.startswith(_NEVER_COPIED):
        raise CannotProbeError
    for body in node.all_bodies():
        for inner in body.nodes:
            _check(inner, is_a_sample, is_in_a_body=True)
