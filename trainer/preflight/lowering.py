"""Turns the program that a TPU core would run into StableHLO, the TPU compiler's input."""

import re

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.devices import Placement
from tpu_trainer.engine import Step, Trace, Workspace, failures, planning
from tpu_trainer.engine.passes import randomness, staging
from tpu_trainer.engine.program import lifting
from tpu_trainer.engine.program.model import Argument, AttrValue, Node, Program, Ref
from tpu_trainer.engine.state import State

_PYTHON = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
# The size of their output depends on the values of their input.
_DATA_DEPENDENT = (
    "Where", "Unique", "DynamicPartition", "NonMaxSuppression", "ListDiff", "SegmentSum",
)  # fmt: skip
_DYNAMIC = "Keep the shape fixed, and mask with tf.where(condition, x, y) or with weights."
# TensorFlow leaves these on updated variables, and libtpu does not read that dialect.
_COPY = re.compile(r'"?mhlo\.copy"?\(?\s*(%[\w#]+)\)?[^:\n]*: \(?(tensor<[^>]*>)[^\n]*')


class ObstacleError(Exception):
    """What keeps a step from compiling, and the op at fault if that is known."""

    def __init__(self, problem: str, op: tf.Operation | None) -> None:
        super().__init__(problem)
        self.op = op


def lower(trace: Trace, step: Step, placement: Placement) -> str:
    with tf_internals.eager():
        state = State(trace, Workspace(placement))
        program = planning.program_for_tpu(state, step)
        _leave_out_host_work(program)
        _refuse_what_cannot_run(program, trace.graph)
        for node in program.walk():
            if node.op == staging.SUM:  # It has no kernel off a TPU; this lowers to the same.
                node.op = "XlaAllReduce"
                node.attrs = {
                    "T": node.attrs["T"],
                    "reduce_op": AttrValue(s=b"Add"),
                    "mode": AttrValue(s=b"CrossReplica"),
                }
        module = _stable_hlo(program, state)
    # XLA also marks some sizes that never vary, such as a sort's, so there must be a cause.
    cause = next(filter(_has_data_dependent_shape, program.nodes), None)
    if cause and ("set_dimension_size" in module or re.search(r"tensor<(\d+x)*\?", module)):
        raise ObstacleError(
            f"It has a dynamic shape, one that depends on the data. {_DYNAMIC}",
            _op_of(cause, trace.graph),
        )
    return _COPY.sub(r"stablehlo.convert \1 : \2", module)


def _stable_hlo(program: Program, state: State) -> str:
    graph, lifted = state.trace.graph, lifting.lift(program)
    variables = {ref: state.variable(spec).primary for ref, spec in program.variables().items()}
    inputs = {ref: _spec_of(ref, graph) for ref in program.arguments if ref not in variables}

    def step(*arguments: tf.Tensor) -> list[tf.Tensor]:
        values = dict(zip(inputs, arguments, strict=True))
        values |= {ref: variable.handle for ref, variable in variables.items()}
        lifted.add_call(values)
        return [values[ref] for ref in lifted.outputs]

    function = tf.function(step, jit_compile=True, autograph=False)
    try:
        with tf.device("CPU:0"):
            return str(function.experimental_get_compiler_ir(*inputs.values())(stage="stablehlo"))
    except (ValueError, tf.errors.OpError) as error:
        message = str(error)
        problem = failures.cause_in(message).partition("The op is created at")[0]
        if "compile-time constant" in message:
            problem = f"It has a dynamic shape: one of its sizes comes from the data. {_DYNAMIC}"
        raise ObstacleError(problem, failures.failed_op(message, graph)) from None


def _spec_of(ref: Ref, graph: tf.Graph) -> tf.TensorSpec:
    if ref == randomness.POSITION:
        return tf.TensorSpec([2], tf.int64)
    tensor = graph.get_tensor_by_name(str(ref))
    if not tensor.shape.is_fully_defined():
        raise ObstacleError(
            f"It gives the TPU a tensor of dynamic shape {tensor.shape}. Call tf.ensure_shape.",
            tensor.op,
        )
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _leave_out_host_work(program: Program) -> None:
    """Summaries, lookups and `outside_compilation` run on the host, which sends back results."""
    dtypes = program.dtypes()
    on_host = {node.name for node in program.nodes if _runs_on_host(node)}
    for node in reversed(program.nodes):  # The strings that they use are made there too.
        if node.name in on_host:
            on_host.update(ref.node for ref in node.inputs if dtypes[ref] == tf.string)
    left, program.nodes = program.nodes, [n for n in program.nodes if n.name not in on_host]
    for node in program.nodes:
        node.after = [name for name in node.after if name not in on_host]
    program.effects = [name for name in program.effects if name not in on_host]
    sent = (ref for node in left if node.name in on_host for ref in node.inputs)
    results = [r for r in (*program.results, *sent) if r.node not in on_host]
    program.results = [r for r in dict.fromkeys(results) if r not in program.arguments]
    used = dict.fromkeys(ref for node in program.nodes for ref in node.inputs)
    program.arguments = {
        ref: program.arguments.get(ref, Argument(dtypes[ref]))
        for ref in used
        if ref in program.arguments or ref.node in on_host
    }


def _runs_on_host(node: Node) -> bool:
    return "_xla_outside_compilation" in node.attrs or any(
        "Summary" in each.op or each.op.startswith(("LookupTable", "Print"))
        for each in _with_bodies(node)
    )


def _refuse_what_cannot_run(program: Program, graph: tf.Graph) -> None:
    dtypes = program.dtypes()
    for node in program.nodes:
        problem = None
        if any(each.op in _PYTHON for each in _with_bodies(node)):
            problem = "It calls Python (py_func), which a TPU cannot. Move it to input_fn."
        # An assertion's message is a string too, but XLA drops assertions.
        elif node.op not in ("Const", "Identity", "Assert", "If", "StatelessIf") and tf.string in (
            *node.outputs,
            *(dtypes[ref] for ref in node.inputs),
        ):
            problem = "It works on strings, which a TPU cannot. Move it to input_fn."
        if problem:
            raise ObstacleError(problem, _op_of(node, graph))
    for ref, argument in program.arguments.items():
        if argument.dtype == tf.string:
            raise ObstacleError(
                "It gives the TPU strings. Turn them into numbers in input_fn, or leave them out.",
                graph.get_operation_by_name(ref.node),
            )


def _has_data_dependent_shape(node: Node) -> bool:
    return any(each.op.startswith(_DATA_DEPENDENT) for each in _with_bodies(node))


def _with_bodies(node: Node) -> list[Node]:
    return [node, *(each for body in node.all_bodies() for each in body.walk())]


def _op_of(node: Node, graph: tf.Graph) -> tf.Operation | None:
    return failures.failed_op(f"{{{{node {node.name}}}}}", graph)
