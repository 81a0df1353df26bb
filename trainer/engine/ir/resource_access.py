"""Which resources an op or a program may change."""

from collections.abc import Mapping

import tensorflow as tf

from tpu_trainer.engine.ir.program import (
    BRANCHES,
    CONTROL_FLOW,
    LOOPS,
    AttrValue,
    Node,
    Program,
    Ref,
)

READ_ONLY_INPUTS = "_read_only_resource_inputs"
ALIASES = frozenset({"Identity", "IdentityN"})
_READS = frozenset({
    "ReadVariableOp", "_ReadVariablesOp", "ResourceGather", "ResourceGatherNd", "VariableShape",
    "VarIsInitializedOp", "DisableCopyOnRead",
    "LookupTableFindV2", "LookupTableSizeV2", "LookupTableExportV2",
})  # fmt: skip


def writes_input(op: str, attrs: Mapping[str, AttrValue], index: int) -> bool:
    """Whether an op may change the resource that is its input number `index`."""
    if op in _READS or op in ALIASES:
        return False
    return READ_ONLY_INPUTS not in attrs or index not in attrs[READ_ONLY_INPUTS].list.i


def writes_through(node: Node, index: int) -> bool:
    """As `writes_input`, but it looks at what a control-flow node's bodies really do."""
    if node.op not in CONTROL_FLOW:
        return writes_input(node.op, node.attrs, index)
    position = index - (node.op in BRANCHES)
    return any(
        list(body.arguments)[position] in written_resources(body) for body in node.all_bodies()
    )


def written_resources(program: Program) -> set[Ref]:
    """The arguments that a program may change."""
    resources = {ref: ref for ref, each in program.arguments.items() if each.dtype == tf.resource}
    written = set()
    for node in program.nodes:
        for index, ref in enumerate(node.inputs):
            if ref not in resources:
                continue
            if node.op in ALIASES or node.op in LOOPS:
                resources.setdefault(Ref(node.name, index), resources[ref])
            if writes_input(node.op, node.attrs, index):
                written.add(resources[ref])
    return written
