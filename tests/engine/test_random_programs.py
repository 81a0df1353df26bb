"""Seeded property tests: random steps give the same variables as a plain NumPy interpreter."""

import random

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tpu_trainer import devices
from tpu_trainer.engine import Loop, Session, Step, Trace, Workspace

VARIABLES, WIDTH, STEPS = 3, 2, 4


def random_block(rng, size, depth=0, in_loop=False):
    """Instructions for a machine with one accumulator, a batch, and a few variables."""
    kinds = ["read", "write", "add", "batch", "tanh"] + ["sum"] * 2 * (not in_loop)
    kinds += ["cond", "loop"] * (depth < 2)
    block = []
    for kind in rng.choices(kinds, k=size):
        if kind == "cond":
            branches = [random_block(rng, 3, depth + 1, in_loop) for _ in range(2)]
            block.append((kind, branches))
        elif kind == "loop":
            block.append((kind, random_block(rng, 2, depth + 1, in_loop=True)))
        else:
            block.append((kind, rng.randrange(VARIABLES)))
    return block


def interpret(block, value, variables, batch, step):
    """Every array has one row for each replica."""
    for kind, operand in block:
        if kind == "read":
            value = value / 2 + variables[operand]
        elif kind == "write":
            variables[operand] = value
        elif kind == "add":
            variables[operand] = variables[operand] + value
        elif kind == "batch":
            value = value + batch
        elif kind == "tanh":
            value = np.tanh(value)
        elif kind == "sum":
            value = np.broadcast_to(value.mean(0), value.shape)
        elif kind == "cond":
            value = interpret(operand[step % 2], value, variables, batch, step)
        else:
            value = interpret(operand * 2, value, variables, batch, step)
    return value


def build(block, value, variables, batch, step, replicas):
    def nested(inner, start):
        return build(inner, tf.identity(start), variables, batch, step, replicas)

    for kind, operand in block:
        with tf.control_dependencies([value]):
            if kind == "read":
                value = value / 2 + variables[operand].read_value()
            elif kind in ("write", "add"):
                variable = variables[operand]
                write = variable.assign if kind == "write" else variable.assign_add
                with tf.control_dependencies([write(value, read_value=False)]):
                    value = tf.identity(value)
            elif kind == "batch":
                value = value + batch
            elif kind == "tanh":
                value = tf.tanh(value)
            elif kind == "sum":
                value = tf.tpu.cross_replica_sum(value, [list(range(replicas))]) / replicas
            elif kind == "cond":
                even, odd = (lambda b=b, v=value: nested(b, v) for b in operand)
                value = tf.cond(tf.equal(step % 2, 0), even, odd)
            else:
                body = lambda i, v, b=operand: (i + 1, nested(b, v))  # noqa: E731
                value = tf.while_loop(lambda i, _: i < 2, body, (0, value))[1]
    return value


@pytest.mark.parametrize("seed", range(12))
def test_a_random_step_matches_the_interpreter(seed):
    rng = random.Random(seed)
    replicas = [1, 2, 3, 5][seed % 4]  # 5 share a device; 2 and 3 have one each.
    block = [("batch", 0), *random_block(rng, 8), ("add", 0)]
    data = np.random.RandomState(seed).randn(STEPS, replicas, WIDTH).astype("float32")

    expected = [np.full((replicas, WIDTH), index, "float32") for index in range(VARIABLES)]
    for number, batch in enumerate(data):
        last = interpret(block, np.zeros_like(batch), expected, batch, number)

    trace = Trace(seed=None)
    with trace.building():
        counter = tf.train.create_global_step()
        variables = [tf.Variable([float(index)] * WIDTH) for index in range(VARIABLES)]
        iterator = tf.data.make_initializable_iterator(tf.data.Dataset.from_tensor_slices(data))
        batch = tf.placeholder(tf.float32, [WIDTH])
        value = build(block, tf.zeros([WIDTH]), variables, batch, counter.read_value(), replicas)
        with tf.control_dependencies([value]):
            advance = counter.assign_add(1, read_value=False)
        joined = tf.placeholder(tf.float32, [replicas * WIDTH])
        step = Step(
            counter,
            replica_ops=[advance],
            replica_inputs=[(batch, tf.unstack(iterator.get_next()))],
            host_inputs=[(joined, value)],
            reports=[tf.reshape(joined, [replicas, WIDTH])],
        )
        setup = [tf.global_variables_initializer(), iterator.initializer]

    with Session(trace, Workspace(devices.tpu_or_fallback(None, replicas))) as session:
        session.run(setup)
        loop = Loop(session, step)
        first = rng.randint(1, STEPS - 1)
        assert loop.run(first).global_step == first
        result = loop.run(100)
        assert (result.iterations, result.global_step) == (STEPS - first, STEPS)
        assert result.input_ended
        np.testing.assert_allclose(result.reports[0], last, rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(session.run(variables), np.array(expected)[:, 0], 1e-4, 1e-5)
