"""Makes the nodes that a pass adds to a program."""

import tensorflow as tf

from tpu_trainer.engine.ir.program import AttrValue, Node, Ref, Shape, make_constant, make_node


def make_filler(name: str, dtype: tf.DType) -> Node:
    """A dummy output for a branch, in place of a tensor that only another branch computes."""
    if dtype == tf.variant:
        return make_node(name, "OptionalNone")
    if dtype == tf.resource:
        scalar = AttrValue(shape=tf.TensorShape([]).as_proto())
        return make_node(name, "FakeParam", dtype=dtype, shape=scalar)
    return make_constant(name, {tf.string: b"", tf.bool: False}.get(dtype, 0), dtype)


class Builder:
    """Creates uniquely named nodes under one scope, and collects them in `made`."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self.made: list[Node] = []

    def add(self, op: str, *inputs: Ref, **attrs: object) -> Ref:
        self.made.append(make_node(f"{self._scope}/{op}_{len(self.made)}", op, inputs, **attrs))
        return self.made[-1].ref

    def constant(self, value: object, dtype: tf.DType) -> Ref:
        self.made.append(make_constant(f"{self._scope}/Const_{len(self.made)}", value, dtype))
        return self.made[-1].ref

    def slice(self, vector: Ref, start: int, size: int, dtype: tf.DType) -> Ref:
        bounds = self.constant([start], tf.int32), self.constant([size], tf.int32)
        return self.add("Slice", vector, *bounds, T=dtype, Index=tf.int32)

    def join(self, left: Ref, right: Ref, dtype: tf.DType) -> Ref:
        axis = self.constant(0, tf.int32)
        return self.add("ConcatV2", left, right, axis, N=2, T=dtype, Tidx=tf.int32)

    def reshape(self, value: Ref, shape: Shape, dtype: tf.DType) -> Ref:
        return self.add("Reshape", value, self.constant(shape, tf.int32), T=dtype, Tshape=tf.int32)

    def cast(self, value: Ref, source: tf.DType, target: tf.DType) -> Ref:
        return self.add("Cast", value, SrcT=source, DstT=target)
