"""Replaces seeded random ops with stateless ones, whose state is in variables that we control.

A stateful op keeps its state in its kernel, out of reach: every replica would generate the same
random numbers, each variant of a step would restart the stream, and a reused function would not.
Unseeded ops are left alone, since each kernel then picks its own seed.

A single replica gets exactly the numbers that a `Session` would. With several, the Philox counters
are set at each step from (seed, op, global step, replica), so a resumed run repeats them.
"""

import hashlib
from collections.abc import Collection

import tensorflow as tf

from tpu_trainer.common.log import logger
from tpu_trainer.engine.ir.builder import Builder
from tpu_trainer.engine.ir.program import (
    CONTROL_FLOW,
    Argument,
    Node,
    Program,
    Ref,
    VariableSpec,
    make_node,
)

# The argument, an int64[2], that is different for every step of every replica.
POSITION = Ref("<random position>")

# Given the same key and counter, these give the same numbers as the op that they replace.
_EXACT_TWINS = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
}
_OTHER_TWINS = {"RandomShuffle": "StatelessShuffle", "Multinomial": "StatelessMultinomial"}
_PHILOX, _BEST_FOR_DEVICE = 1, 3
_SKIP_PER_NUMBER = 256  # How far a stateful kernel advances its counter per random number.

# Philox's state as TensorFlow lays it out: the counter's low and high halves, then the key.
PhiloxState = tuple[int, int, int]


def position(
    global_step: tf.Tensor, repeats: tf.Tensor, replica: tf.Tensor, replicas: int
) -> tf.Tensor:
    """The value of `POSITION`. `repeats` counts earlier iterations at this global step."""
    return tf.stack([repeats * 2**40, global_step * replicas + tf.cast(replica, tf.int64)])


def is_seeded(node: Node) -> bool:
    return any(key in node.attrs and node.attrs[key].i for key in ("seed", "seed2"))


def control_streams(program: Program, *, per_replica: bool) -> dict[VariableSpec, PhiloxState]:
    """Rewrites seeded ops. Returns their new variables, each with the state to start it from."""
    seeds = _rewrite(program, "random_stream", per_replica)
    streams, prelude = {}, []
    for handle, (seed, seed2) in seeds.items():
        spec = VariableSpec(handle.node, tf.int64, (3,))
        program.arguments[handle] = Argument(tf.resource, spec)
        streams[spec] = (0, seed2, seed)
        if per_replica:
            nodes = Builder(handle.node)
            key = nodes.constant([_hash(seed, seed2)], tf.int64)
            nodes.add(
                "AssignVariableOp", handle, nodes.join(POSITION, key, tf.int64), dtype=tf.int64
            )
            prelude += nodes.made
    _prepend(program, prelude)
    return streams


def key_keras_seeds(program: Program, seed_variables: Collection[str]) -> None:
    """Sets the counter of each Keras `SeedGenerator` from the step's position."""
    prelude = []
    for handle, spec in program.variables().items():
        if spec.name not in seed_variables:
            continue
        nodes = Builder(f"{handle.node}/keyed")
        own_seed = nodes.slice(
            nodes.add("ReadVariableOp", handle, dtype=spec.dtype), 0, 1, spec.dtype
        )
        counter = nodes.add(
            "StatelessRandomUniformIntV2",
            nodes.constant([1], tf.int32),
            nodes.constant([0], tf.uint64),
            nodes.add("Bitcast", POSITION, T=tf.int64, type=tf.uint64),
            nodes.constant(_PHILOX, tf.int32),
            nodes.constant(0, spec.dtype),
            nodes.constant(2**30, spec.dtype),  # Keras narrows seeds to int32 and counts upwards.
            dtype=spec.dtype,
            Tshape=tf.int32,
        )
        state = nodes.join(own_seed, counter, spec.dtype)
        nodes.add("AssignVariableOp", handle, state, dtype=spec.dtype)
        prelude += nodes.made
    _prepend(program, prelude)


def _prepend(program: Program, prelude: list[Node]) -> None:
    if prelude:
        program.arguments[POSITION] = Argument(tf.int64)
        program.nodes = prelude + program.nodes


def _hash(seed: int, seed2: int) -> int:
    digest = hashlib.sha256(f"{seed},{seed2}".encode()).digest()
    return int.from_bytes(digest[:8], "little", signed=True)


def _rewrite(program: Program, scope: str, per_replica: bool) -> dict[Ref, tuple[int, int]]:
    """Returns the handles that `program` now needs as arguments, with their ops' seeds."""
    seeds: dict[Ref, tuple[int, int]] = {}
    nodes = []
    for node in program.nodes:
        path = f"{scope}/{node.name}"
        if node.op in CONTROL_FLOW:
            inner: dict[Ref, tuple[int, int]] = {}
            for index, body in enumerate(node.all_bodies()):
                # A functionalized body keeps the graph's node names, which are the same in every
                # variant of a step.
                own_scope = scope if body.header is None else f"{path}/{index}"
                inner |= _rewrite(body, own_scope, per_replica)
            if inner:
                node.pass_into_bodies(dict.fromkeys(inner, tf.resource))
            seeds |= inner
        elif is_seeded(node):
            if node.op in _EXACT_TWINS or (per_replica and node.op in _OTHER_TWINS):
                seeds[Ref(path)] = node.attrs["seed"].i, node.attrs["seed2"].i
                nodes += _make_stateless(node, Ref(path))
            elif per_replica:
                logger.warning(
                    "%s (%s) ignores its seed, with which every replica would generate the same "
                    "numbers. Use a tf.random.stateless_* op to make it repeatable.",
                    node.name,
                    node.op,
                )
                node.attrs = {k: v for k, v in node.attrs.items() if k not in ("seed", "seed2")}
        nodes.append(node)
    program.nodes = nodes
    return seeds


def _make_stateless(node: Node, handle: Ref) -> list[Node]:
    """Turns `node` into its stateless equivalent, and returns the new nodes that it needs."""
    nodes = Builder(f"{node.name}/stream")
    first, *others = node.inputs
    first_dtype = tf.as_dtype(node.attrs["T"].type)
    if node.op in _EXACT_TWINS:
        dims = nodes.cast(first, first_dtype, tf.int64)
        size = nodes.add("Prod", dims, nodes.constant([0], tf.int32), T=tf.int64, Tidx=tf.int32)
    else:
        size = nodes.constant(2**20, tf.int64)
    state = nodes.add("ReadVariableOp", handle, dtype=tf.int64)
    skip = nodes.add("Mul", size, nodes.constant([_SKIP_PER_NUMBER, 0, 0], tf.int64), T=tf.int64)
    nodes.add("AssignAddVariableOp", handle, skip, dtype=tf.int64)
    counter, key = (
        nodes.add("Bitcast", nodes.slice(state, start, size, tf.int64), T=tf.int64, type=tf.uint64)
        for start, size in ((0, 2), (2, 1))
    )
    source = [key, counter, nodes.constant(_BEST_FOR_DEVICE, tf.int32)]

    if node.op in _EXACT_TWINS:
        twin = make_node(
            node.name, _EXACT_TWINS[node.op], [first, *source, *others],
            dtype=node.outputs[0], Tshape=first_dtype,
        )  # fmt: skip
    elif node.op == "RandomShuffle":
        twin = make_node(node.name, _OTHER_TWINS[node.op], [first, *source], T=first_dtype)
    else:
        pair = nodes.constant([2], tf.int32)
        seed = nodes.add(
            "StatelessRandomUniformFullIntV2", pair, *source, dtype=tf.int32, Tshape=tf.int32
        )
        twin = make_node(
            node.name, _OTHER_TWINS[node.op], [first, *others, seed],
            T=first_dtype, Tseed=tf.int32, output_dtype=node.outputs[0],
        )  # fmt: skip
    node.op, node.inputs, node.attrs = twin.op, twin.inputs, twin.attrs
    return nodes.made
