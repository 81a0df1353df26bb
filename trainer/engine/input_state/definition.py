"""A hash of everything that determines a pipeline's elements, except its files and Python code."""

import hashlib
import os
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from tpu_trainer.common import storage
from tpu_trainer.engine.input_state.pipelines import Pipeline, pipeline_of
from tpu_trainer.engine.ir import graph_reader
from tpu_trainer.engine.ir.program import Program, Ref

# Attributes that differ from one trace to the next.
_NAMES = {"token", "metadata", "shared_name", "container", "config", "config_proto"}


def digest(pipeline: Pipeline, graph: tf.Graph, fed: Mapping[Ref, tf.Tensor]) -> str:
    """Hashes the pipeline's ops, attributes and edges, its table initializers, and its feeds."""
    inputs = dict.fromkeys(ref for node in pipeline.program.nodes for ref in node.inputs)
    fillers = [
        op
        for op in graph.get_collection(tf.compat.v1.GraphKeys.TABLE_INITIALIZERS)
        if isinstance(op, tf.Operation) and op.inputs and Ref.of(op.inputs[0]) in inputs
    ]
    result = hashlib.sha256()
    for parts in (
        _structure(pipeline.program),
        _structure(pipeline_of(graph_reader.needed_ops(fillers)).program),
        map(_vocabulary, fillers),
        (_content(fed[ref]) for ref in inputs if ref in fed),
    ):
        for part in parts:
            result.update(part)
    return result.hexdigest()


def _structure(program: Program) -> Iterator[bytes]:
    names = [*(ref.node for ref in program.arguments), *(node.name for node in program.nodes)]
    numbers = {name: number for number, name in enumerate(names)}

    def wiring(refs: list[Ref]) -> bytes:
        return repr([(numbers.get(ref.node), ref.output) for ref in refs]).encode()

    for node in program.nodes:
        yield node.op.encode() + wiring(node.inputs)
        for key, value in sorted(node.attrs.items()):
            if key not in _NAMES and key not in node.bodies and not key.startswith("_"):
                yield key.encode() + value.SerializeToString(deterministic=True)
        for body in node.all_bodies():
            yield from _structure(body)
    yield wiring(program.results)


def _vocabulary(filler: tf.Operation) -> bytes:
    reads_a_file = filler.type.startswith("InitializeTableFromTextFile")
    path = tf.get_static_value(filler.inputs[1]) if reads_a_file else None
    return b"" if path is None else storage.read(os.fsdecode(np.asarray(path).item())) or b""


def _content(tensor: tf.Tensor) -> bytes:
    value = tensor.numpy()
    if tensor.dtype != tf.string:
        return bytes(value.tobytes())
    return b"\0".join(tf.reshape(tensor, [-1]).numpy())
