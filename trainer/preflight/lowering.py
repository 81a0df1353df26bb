"""Turns the program that a TPU core would run into StableHLO, the TPU compiler's input."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tpu_trainer.bootstrap import runtime
from tpu_trainer.common import tf_internals
from tpu_trainer.devices import Placement
from tpu_trainer.engine import Step, Trace, Workspace, error_messages, plan
from tpu_trainer.engine.ir import collectives, function_writer
from tpu_trainer.engine.ir.program import AttrValue, Program, Ref
from tpu_trainer.engine.passes import stateless_rng, tpu_only_ops
from tpu_trainer.engine.passes.replica_id import REPLICA_ID
from tpu_trainer.engine.state import State
from tpu_trainer.preflight import host_work, obstacles
from tpu_trainer.preflight.obstacles import ObstacleError

# We lower through XLA's kernels for the CPU, which lack these of a TPU's.
ONLY_ON_A_TPU = frozenset({
    "AllToAll", "CollectivePermute", "KthOrderStatistic", "MakeUnique",
    "ResizeNearestNeighborGrad", "TopKUnique", "TopKWithUnique",
})  # fmt: skip
# TensorFlow leaves these on updated variables, and libtpu does not read that dialect.
_COPY = re.compile(r'"?mhlo\.copy"?\(?\s*(%[\w#]+)\)?[^:\n]*: \(?(tensor<[^>]*>)[^\n]*')


class CannotLowerError(Exception):
    """The step may be sound, but cannot be lowered here. The message says why."""


def lower(trace: Trace, step: Step, placement: Placement) -> str:
    with tf_internals.eager():
        state = State(trace, Workspace(placement))
        program = core_program(state, step)
        dynamic = obstacles.dynamic_shape(program, trace.graph)
        if reason := _why_it_cannot_be_lowered(program):
            raise dynamic or CannotLowerError(reason)
        module = _stable_hlo(program, state, step)
    # XLA also marks some sizes that never vary, such as a sort's, so there must be a cause.
    if dynamic and ("set_dimension_size" in module or re.search(r"tensor<(\d+x)*\?", module)):
        raise dynamic
    return _COPY.sub(r"stablehlo.convert \1 : \2", module)


def core_program(state: State, step: Step) -> Program:
    """What XLA would be given for each core, in ops that it has for the CPU too."""
    program = plan.program_for_tpu(state, step)
    tpu_only_ops.refuse(program, state.trace.graph, on_a_tpu=True)
    host_work.leave_out(program, state.trace.graph)
    obstacles.refuse_what_cannot_run(program, state.trace.graph)
    for node in program.walk():
        # CrossReplicaSum has no kernel off a TPU. XlaAllReduce lowers to the same HLO.
        if node.op == collectives.SUM:
            node.op = "XlaAllReduce"
            node.attrs = {
                "T": node.attrs["T"],
                "reduce_op": AttrValue(s=b"Add"),
                "mode": AttrValue(s=b"CrossReplica"),
            }
    return program


def xla_function(
    program: Program, state: State, partitioned: Sequence[tuple[tf.Tensor, Sequence[int]]] = ()
) -> tuple[Any, dict[Ref, tf.TensorSpec]]:
    """A `tf.function` that XLA compiles, on `state`'s variables, and its arguments."""
    graph, lifted = state.trace.graph, function_writer.lift(program)
    variables = {ref: state.variable(spec).primary for ref, spec in program.variables().items()}
    for ref, argument in program.arguments.items():
        if argument.dtype == tf.resource and ref not in variables:
            variables[ref] = tf.Variable(0)  # A table or a writer, on its way to the host's ops.
    inputs = {ref: _spec_of(ref, graph) for ref in program.arguments if ref not in variables}

    def step(*arguments: tf.Tensor) -> list[tf.Tensor]:
        values = dict(zip(inputs, arguments, strict=True))
        values |= {ref: variable.handle for ref, variable in variables.items()}
        for placeholder, dims in partitioned:
            if (ref := Ref.of(placeholder)) in values:
                values[ref] = tf_internals.split_over_cores(values[ref], dims)
        lifted.add_call(values)
        return [values[ref] for ref in lifted.outputs]

    return tf.function(step, jit_compile=True, autograph=False), inputs


def _why_it_cannot_be_lowered(program: Program) -> str | None:
    if runtime.version_of("tensorflow-tpu"):
        return (
            "tensorflow-tpu lacks XLA's CPU backend, through which a step is lowered. For a whole "
            "preflight, make another environment with `pip install '.[preflight]'`."
        )
    if ops := sorted({node.op for node in program.walk()} & ONLY_ON_A_TPU):
        return f"A TPU has {', '.join(ops)}, which cannot be lowered without one."
    return None


def _stable_hlo(program: Program, state: State, step: Step) -> str:
    function, inputs = xla_function(program, state, step.partitioned_inputs)
    try:
        with tf.device("CPU:0"):
            return str(function.experimental_get_compiler_ir(*inputs.values())(stage="stablehlo"))
    except (ValueError, tf.errors.OpError) as error:
        message = str(error)
        problem = error_messages.cause_in(message).partition("The op is created at")[0]
        if "compile-time constant" in message:
            problem = (
                "It has a dynamic shape: one of its sizes comes from the data. "
                + obstacles.DYNAMIC_REMEDY
            )
        raise ObstacleError(problem, error_messages.failed_op(message, state.trace.graph)) from None


def _spec_of(ref: Ref, graph: tf.Graph) -> tf.TensorSpec:
    if ref == stateless_rng.POSITION:
        return tf.TensorSpec([2], tf.int64)
    if ref == REPLICA_ID:
        return tf.TensorSpec([], tf.int32)
    tensor = graph.get_tensor_by_name(str(ref))
    return tf.TensorSpec(tensor.shape, tensor.dtype)
