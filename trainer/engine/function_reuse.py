"""Decides whether a program's compiled function may be reused by a later session.

A compiled function can cache state that is not in the program: a file's contents that were
constant-folded, a vocabulary that a kernel loaded, a count of log messages. A graph can refer to
such things only through strings. So a built-in op is safe if it takes no strings, or is on the
allowlists here. A stateful op must also keep its state in a resource, not in its kernel as some
samplers do.
"""

import functools

import tensorflow as tf

from tpu_trainer.engine.ir.program import CONTROL_FLOW, Node, Program, Ref, definition_of
from tpu_trainer.engine.passes.stateless_rng import is_seeded

# Name prefixes of ops that treat strings as plain data, never as a path.
_TEXT_IS_DATA = (
    "AsString", "Assert", "AudioSummary", "BiasAdd", "CheckNumerics", "Concat", "Const", "Einsum",
    "Equal", "ExpandDims", "Gather", "HistogramSummary", "Identity", "ImageSummary",
    "MergeSummary", "NotEqual", "Pack", "ParseExample", "RegexFullMatch", "Reshape",
    "ScalarSummary", "Select", "Shape", "ShardedFilename", "Size", "Slice", "SparseCross",
    "SparseFillEmptyRows", "SparseReshape", "SparseToDense", "Split", "Squeeze", "Stack",
    "StaticRegex", "StridedSlice", "String", "TensorArray", "TensorSummary", "Unpack", "Write",
    *CONTROL_FLOW,
)  # fmt: skip
_KEEP_NOTHING = (
    "AllToAll", "CollectivePermute", "CrossReplicaSum", "GuaranteeConst",
    "LogUniformCandidateSampler", "MergeV2Checkpoints", "Multinomial", "Random", "RestoreV2",
    "SaveV2", "Timestamp", "TruncatedNormal", "UniformCandidateSampler",
)  # fmt: skip


def may_be_reused(program: Program) -> bool:
    dtypes = program.dtypes()
    return all(
        _is_safe(node, dtypes) and all(map(may_be_reused, node.all_bodies()))
        for node in program.nodes
    )


def _is_safe(node: Node, dtypes: dict[Ref, tf.DType]) -> bool:
    if is_seeded(node) or "Dataset" in node.op or not hasattr(tf.raw_ops, node.op):
        return False
    if node.op.startswith(_TEXT_IS_DATA):
        return True
    if any(node.attrs[key].s for key in _free_text_attrs(node.op) if key in node.attrs):
        return False
    types = [dtypes[ref] for ref in node.inputs]
    if node.is_stateful:  # It is never constant-folded, and rereads its inputs on every run.
        return tf.resource in types or node.op.startswith(_KEEP_NOTHING)
    return tf.string not in types


@functools.cache
def _free_text_attrs(op: str) -> tuple[str, ...]:
    attrs = definition_of(op).attr
    return tuple(a.name for a in attrs if a.type == "string" and not a.allowed_values.list.s)
