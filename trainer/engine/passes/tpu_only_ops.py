"""Refuses, by name, the TPU's ops that cannot run where a program has put them."""

import functools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UnsupportedError
from tpu_trainer.engine.ir import collectives, graph_reader
from tpu_trainer.engine.ir.program import Node, Program
from tpu_trainer.engine.source_lines import shown, users_line

_REPLICA_OPS = collectives.OPS | {"XlaReplicaId", "TPUReplicatedInput"}
# These have kernels for the CPU, which compile the op alone. That cannot work.
_NEED_A_WHOLE_PROGRAM = ("XlaSend", "XlaRecv", "XlaSpmd")
_IN_THE_STEP = (
    "runs only as part of the replicas' step, and not in an input_fn, a host_call, a metric or "
    "what a hook or a scaffold fetches on its own. Use a tensor that the step already computes."
)


def refuse(program: Program, graph: tf.Graph, *, on_a_tpu: bool) -> None:
    """Raises for the first such op. The step's own replica ops are gone by now, unless on a TPU."""
    for node, function, is_compiled in _walk(program):
        if problem := _problem_with(node.op, on_a_tpu, is_compiled):
            raise UnsupportedError(f"{node.op} {problem}{_place(node, graph, function)}")


def refuse_in_an_export(ops: Sequence[tf.Operation]) -> None:
    """Raises if `ops` include a replica op, which nothing that loads a SavedModel can run."""
    for node, function, _ in _walk(graph_reader.read_ops(ops)):
        if node.op in _REPLICA_OPS:
            raise UnsupportedError(
                f"An export runs without replicas, so it may not hold a {node.op}. Skip that op "
                f"when params has no 'context'.{_place(node, ops[0].graph, function)}"
            )


def _walk(
    program: Program, function: str | None = None, is_compiled: bool = False
) -> Iterator[tuple[Node, str | None, bool]]:
    """Each node, the function that it is in, and whether the program asked XLA to compile it."""
    for node in program.nodes:
        must_compile = "_XlaMustCompile" in node.attrs and node.attrs["_XlaMustCompile"].b
        compiles = is_compiled or must_compile or "_xla_compile_id" in node.attrs
        yield node, function, compiles
        for key, bodies in node.bodies.items():
            names = [each.name for each in node.attrs[key].list.func or [node.attrs[key].func]]
            for body, name in zip(bodies, names, strict=True):
                yield from _walk(body, name, compiles)


@functools.cache
def _problem_with(op: str, on_a_tpu: bool, is_compiled: bool) -> str | None:
    if "TPUEmbedding" in op or op.startswith(("XlaSparse", "EnqueueTPU")):
        return "is part of TPU embeddings, which are not supported. Use tf.nn.embedding_lookup."
    if op.startswith(("Infeed", "Outfeed")):
        return "is not supported. Take input from input_fn, and send results through host_call."
    if op in ("TPUReplicateMetadata", "TPUReplicatedOutput", "TPUPartitionedCall"):
        return (
            "starts a TPU program of its own, which is not supported. The estimator already "
            "replicates model_fn: call the function without tpu.rewrite or tpu.replicate."
        )
    if on_a_tpu:
        return None
    if op in _REPLICA_OPS:
        return _IN_THE_STEP
    if op.startswith(_NEED_A_WHOLE_PROGRAM) or (_lacks_a_kernel(op) and not is_compiled):
        return "runs only on a TPU, and this program is not on one. Use an ordinary TensorFlow op."
    return None


def _lacks_a_kernel(op: str) -> bool:
    if op == "XlaClusterOutput":  # The runtime replaces it, as it compiles the cluster.
        return False
    if "TPU" not in op and not op.startswith(("Xla", "KthOrder", "MakeUnique", "TopKU", "TopKW")):
        return False
    return not {each.device_type for each in tf_internals.kernels_of(op)} & {"CPU", "DEFAULT"}


def _place(node: Node, graph: tf.Graph, function: str | None) -> str:
    # A body that was made from TF1's control flow has the graph's own ops.
    ops = [*tf_internals.ops_in_function(graph, function or ""), *graph.get_operations()]
    op = next((each for each in ops if (each.name, each.type) == (node.name, node.op)), None)
    line = op and shown(users_line(op))
    return f"\n  {line}" if line else f" It is {node.name!r}."
