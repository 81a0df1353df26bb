"""Finds a graph's `tf.data` pipelines: each iterator, and the ops that build its dataset."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterable

import tensorflow as tf

from tpu_trainer.engine.ir import graph_reader
from tpu_trainer.engine.ir.program import Program, Ref

# The index of the input that gives each one's start.
_STARTS = {"RangeDataset": 0, "SkipDataset": 1}


@dataclasses.dataclass(frozen=True)
class Pipeline:
    iterator: Ref
    program: Program  # Without the placeholders and resources that it uses.
    # `program` is the dataset of the last initializer. A one-shot iterator has no initializers.
    initializers: tuple[tf.Operation, ...] = ()

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the pipeline's ops, constants and shapes, and not with their names."""
        digest = hashlib.sha256()
        for node in self.program.walk():
            digest.update(node.op.encode())
            for key in node.attrs.keys() & {"value", "output_shapes"}:
                digest.update(node.attrs[key].SerializeToString(deterministic=True))
        return digest.hexdigest()

    @property
    def starts_from_the_global_step(self) -> bool:
        """Whether it starts or skips by the global step, and so needs no saved position."""
        if not self.initializers:
            return False
        step = tf.compat.v1.train.get_global_step(self.initializers[-1].graph).handle
        ops = graph_reader.needed_ops(self.initializers[-1:])
        starts = [op.inputs[_STARTS[op.type]] for op in ops if op.type in _STARTS]
        return any(each is step for op in graph_reader.needed_ops(starts) for each in op.inputs)

    def has_op(self, start: str) -> bool:
        """Whether the type of any of its ops begins with `start`."""
        return any(node.op.startswith(start) for node in self.program.walk())


def pipelines_of(graph: tf.Graph) -> list[Pipeline]:
    found: dict[str, Pipeline] = {}
    for op in graph.get_operations():
        if op.type == "OneShotIterator":
            factory = graph_reader.read_function(graph, op.get_attr("dataset_factory").name)
            found[op.name] = Pipeline(Ref(op.name), factory)
        elif op.type == "MakeIterator" and graph_reader.is_resource_source(op.inputs[1].op):
            name, program = (
                op.inputs[1].op.name,
                graph_reader.read_ops(graph_reader.needed_ops([op.inputs[0]])),
            )
            earlier = found[name].initializers if name in found else ()
            found[name] = Pipeline(Ref(name), program, (*earlier, op))
    return list(found.values())


def pipeline_of(ops: Iterable[tf.Operation]) -> Pipeline:
    """A pipeline for dataset ops that have no iterator yet."""
    return Pipeline(Ref(""), graph_reader.read_ops(ops))
