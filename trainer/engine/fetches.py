"""Translates `Session.run`'s fetches and feeds to and from flat lists of tensors."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer.common import tf_internals
from tpu_trainer.engine.ir.program import Ref


class Fetches:
    """Any nest of tensors, variables, ops, their names, and sparse or ragged tensors."""

    def __init__(self, graph: tf.Graph, structure: Any) -> None:
        self._graph = graph
        self._structure = structure
        self.tensors: list[tf.Tensor] = []
        self.ops: list[tf.Operation] = []
        self._builders = [self._add(leaf) for leaf in tf.nest.flatten(structure)]

    def rebuild(self, values: list[Any]) -> Any:
        """Packs `values`, one for each of `tensors`, into the structure of the original fetches."""
        remaining = iter(values)
        return tf.nest.pack_sequence_as(self._structure, [b(remaining) for b in self._builders])

    def _add(self, leaf: Any) -> Callable[[Iterator[Any]], Any]:
        if leaf is None:
            raise TypeError("A fetch must be a tensor, an op or a name; received None.")
        if isinstance(leaf, tf.SparseTensor | tf.RaggedTensor | tf.IndexedSlices):
            make = _value_type(leaf)
            parts = [
                (lambda _: None) if part is None else self._add(part) for part in components(leaf)
            ]
            return lambda values: make(*(part(values) for part in parts))
        element = tf_internals.as_graph_element(self._graph, leaf)
        if isinstance(element, tf.Operation):
            self.ops.append(element)
            return lambda _: None
        self.tensors.append(self._value_of(element))
        return next

    def _value_of(self, tensor: tf.Tensor) -> tf.Tensor:
        """In TF1, fetching a variable by name gave its value. That name is now its handle's."""
        if tensor.op.type == "VarHandleOp":
            for key in (v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.LOCAL_VARIABLES):
                for variable in self._graph.get_collection(key):
                    if variable.handle is tensor:
                        return self._graph.as_graph_element(variable)
        return tensor


def convert_feeds(graph: tf.Graph, feed_dict: Mapping[Any, Any] | None) -> dict[Ref, tf.Tensor]:
    """Converts a `feed_dict` to eager tensors. Call it with eager execution on."""
    feeds: dict[Ref, tf.Tensor] = {}
    for key, value in (feed_dict or {}).items():
        if isinstance(key, tf.SparseTensor):
            feeds |= convert_feeds(graph, dict(zip(components(key), value, strict=True)))
            continue
        if isinstance(key, tf.RaggedTensor):
            feeds |= convert_feeds(
                graph, dict(zip(components(key), components(value), strict=True))
            )
            continue
        tensor = tf_internals.as_graph_element(graph, key)
        array = np.asarray(value, dtype=tensor.dtype.as_numpy_dtype)
        if not tensor.shape.is_compatible_with(array.shape):
            raise ValueError(
                f"A value fed to {tensor.name} must have shape {tensor.shape}; "
                f"received {array.shape}."
            )
        feeds[Ref.of(tensor)] = tf.constant(array, tensor.dtype)
    return feeds


def components(composite: Any) -> list[Any]:
    """The parts of a sparse or ragged tensor, or of its value. A ragged one's may be ragged."""
    if isinstance(composite, tf.SparseTensor | v1.SparseTensorValue):
        return [composite.indices, composite.values, composite.dense_shape]
    if isinstance(composite, tf.RaggedTensor | v1.ragged.RaggedTensorValue):
        return [composite.values, composite.row_splits]
    return [composite.values, composite.indices, composite.dense_shape]


def _value_type(composite: Any) -> Callable[..., Any]:
    if isinstance(composite, tf.SparseTensor):
        return v1.SparseTensorValue  # type: ignore[no-any-return]
    if isinstance(composite, tf.RaggedTensor):
        return v1.ragged.RaggedTensorValue  # type: ignore[no-any-return]
    return tf_internals.IndexedSlicesValue  # type: ignore[no-any-return]
