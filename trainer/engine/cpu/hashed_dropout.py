"""Generates dropout's random numbers in a form that XLA can fuse with the ops that use them.

`RandomUniform` cannot be fused, and writes its whole output to memory. Here it is replaced by a few
random keys per step, and each number is a hash of its index under those keys. A seeded op is left
alone, because it must keep producing the same numbers.
"""

import math
from collections.abc import Mapping

import tensorflow as tf

from tpu_trainer.engine.ir.builder import Builder
from tpu_trainer.engine.ir.program import Node, Program, Ref, Shape, make_node

# (shift, multiplier) per round. The xor-shift mixes high bits into low ones, and the odd multiplier
# mixes low bits into high ones. The first two are MurmurHash3's, and the last is 2**32 over the
# golden ratio.
_ROUNDS = ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 0x9E3779B1))
_FRACTION_BITS = 23  # The same precision as `RandomUniform`.


def replaceable_shape(op: tf.Operation) -> Shape | None:
    """The output shape of a `RandomUniform` that can be replaced, or None for any other op."""
    if op.type != "RandomUniform" or op.get_attr("seed") or op.get_attr("seed2"):
        return None
    (drawn,) = op.outputs
    if drawn.dtype != tf.float32 or not 0 < (drawn.shape.num_elements() or 0) < 2**31:
        return None
    return tuple(drawn.shape.as_list())


def replace_with_hashes(program: Program, shapes: Mapping[str, Shape]) -> set[str]:
    """Replaces the random ops named in `shapes`. Returns the names of the new nodes to fuse."""
    to_fuse: set[str] = set()

    def hashed(node: Node) -> list[Node]:
        keys, hashing = Builder(f"{node.name}/keys"), Builder(f"{node.name}/hash")
        drawn = _random_keys(keys, node)
        shape = shapes[node.name]
        inputs = [_uniform(hashing, drawn, math.prod(shape)), hashing.constant(shape, tf.int32)]
        hashing.made.append(make_node(node.name, "Reshape", inputs, T=tf.float32, Tshape=tf.int32))
        to_fuse.update(each.name for each in hashing.made)
        return keys.made + hashing.made

    program.replace_nodes(shapes, hashed)
    return to_fuse


def _random_keys(nodes: Builder, replaced: Node) -> Ref:
    shape = nodes.constant([len(_ROUNDS)], tf.int32)
    bounds = nodes.constant(0, tf.int64), nodes.constant(2**32, tf.int64)
    keys = nodes.add("RandomUniformInt", shape, *bounds, Tout=tf.int64, T=tf.int32)
    nodes.made[-1].after = replaced.after
    return keys


def _uniform(nodes: Builder, keys: Ref, count: int) -> Ref:
    def on_bits(op: str, bits: Ref, other: Ref | int) -> Ref:
        other = nodes.constant(other, tf.uint32) if isinstance(other, int) else other
        return nodes.add(op, bits, other, T=tf.uint32)

    limits = [nodes.constant(each, tf.int32) for each in (0, count, 1)]
    bits = nodes.cast(nodes.add("Range", *limits, Tidx=tf.int32), tf.int32, tf.uint32)
    for number, (shift, factor) in enumerate(_ROUNDS):
        key = nodes.cast(nodes.slice(keys, number, 1, tf.int64), tf.int64, tf.uint32)
        bits = on_bits("BitwiseXor", bits, key)
        bits = on_bits("BitwiseXor", bits, on_bits("RightShift", bits, shift))
        bits = on_bits("Mul", bits, factor)
    # Processors convert only signed integers quickly.
    top = nodes.cast(on_bits("RightShift", bits, 32 - _FRACTION_BITS), tf.uint32, tf.int32)
    scale = nodes.constant(2.0**-_FRACTION_BITS, tf.float32)
    return nodes.add("Mul", nodes.cast(top, tf.int32, tf.float32), scale, T=tf.float32)
