"""Makes the replica's number an argument of the step, and per-replica inputs a lookup by it."""

import tensorflow as tf

from tpu_trainer.common.errors import UsageError
from tpu_trainer.engine.ir.builder import Builder
from tpu_trainer.engine.ir.program import CONTROL_FLOW, Argument, Node, Program, Ref, attr_value

# The argument, an int32 scalar. Replicas are numbered across all the workers.
REPLICA_ID = Ref("<replica id>")


def pass_replica_id(program: Program, replicas: int) -> None:
    """Replaces `XlaReplicaId` and `TPUReplicatedInput`, which mean nothing in a function."""
    handles = {ref for node in program.nodes if _is_a_handle(node) for ref in node.inputs}
    if _rewrite(program, replicas):
        program.arguments[REPLICA_ID] = Argument(tf.int32)
    for ref in handles - {ref for node in program.nodes for ref in node.inputs}:
        program.arguments.pop(ref, None)


def _rewrite(program: Program, replicas: int) -> bool:
    """Returns whether `program` now needs the argument."""
    nodes = []
    for node in program.nodes:
        if node.op == "XlaReplicaId":
            _make_identity(node, REPLICA_ID)
        elif node.op == "TPUReplicatedInput":
            nodes += _pick_own_input(node, replicas)
        elif node.op in CONTROL_FLOW and sum(_rewrite(b, replicas) for b in node.all_bodies()):
            node.pass_into_bodies({REPLICA_ID: tf.int32})
        nodes.append(node)
    program.nodes = nodes
    return any(REPLICA_ID in node.inputs for node in nodes)


def _pick_own_input(node: Node, replicas: int) -> list[Node]:
    """Turns `node` into the identity of its replica's input. Returns the nodes that pick it."""
    inputs, dtype = node.inputs, node.outputs[0]
    is_packed = "is_packed" in node.attrs and node.attrs["is_packed"].b
    if len(inputs) != replicas and not is_packed:
        raise UsageError(
            f"{node.name!r} must have an input for each of the {replicas} replicas; received "
            f"{len(inputs)}. Set num_shards to the number that the program expects."
        )
    # The step reaches a per-replica variable through replica 0's handle.
    if len(inputs) == 1 or _is_a_handle(node):
        _make_identity(node, inputs[0])
        return []
    nodes = Builder(node.name)
    stacked = nodes.add("Pack", *inputs, N=len(inputs), T=dtype)
    axis = nodes.constant(0, tf.int32)
    types = {"Tparams": dtype, "Tindices": tf.int32, "Taxis": tf.int32}
    _make_identity(node, nodes.add("GatherV2", stacked, REPLICA_ID, axis, **types))
    return nodes.made


def _is_a_handle(node: Node) -> bool:
    return node.op == "TPUReplicatedInput" and node.outputs == [tf.resource]


def _make_identity(node: Node, source: Ref) -> None:
    node.op, node.inputs, node.attrs = "Identity", [source], {"T": attr_value(node.outputs[0])}
