"""The bound on how far a run moves the global step, which lets a loop stop without seeing it."""

import itertools
import random

import pytest
import tensorflow.compat.v1 as tf

from tpu_trainer.engine import Trace, overlap
from tpu_trainer.engine.ir import graph_reader
from tpu_trainer.engine.ir.program import Ref
from tpu_trainer.engine.passes import control_deps


def traced(advance):
    """Returns the bound, and the most that a real `Session` moved the step in a dozen runs."""
    trace = Trace(seed=None)
    with trace.building():
        step = tf.train.create_global_step()
        runs = tf.get_variable("runs", initializer=tf.constant(0, tf.int64))
        train_op = tf.group(advance(step, runs.assign_add(1) + 0))
        program = graph_reader.read_graph([], [train_op])
        with tf.Session() as session:
            session.run(tf.global_variables_initializer())
            steps = [0] + [session.run(train_op) or session.run(step) for _ in range(12)]
    control_deps.order(program)
    moved = max(after - before for before, after in itertools.pairwise(steps))
    return overlap.stride_of(program, Ref.of(step.handle)), moved


def in_a_loop(step, _):
    def body(index):
        with tf.control_dependencies([step.assign_add(1)]):
            return index + 1

    return tf.while_loop(lambda index: index < 2, body, [0])


@pytest.mark.parametrize(
    ("advance", "stride"),
    [
        (lambda step, _: step.assign_add(1), 1),
        (lambda step, _: step.assign(step + 1), 1),
        (lambda step, _: step.assign(tf.cast(1 + tf.cast(step, tf.int32), tf.int64)), 1),
        (lambda step, _: [step.assign_add(1), step.assign_add(1)], 2),
        (lambda step, runs: step.assign(tf.cond(runs > 2, lambda: step + 1, lambda: step + 0)), 1),
        (lambda step, runs: tf.cond(runs > 2, lambda: tf.group(step.assign_add(4)), tf.no_op), 4),
        (lambda step, _: step + 1, 0),
        (lambda step, runs: step.assign_add(runs), None),
        (lambda step, _: step.assign(step * 2 + 1), None),
        (lambda step, _: step.assign_sub(-2), None),
        (in_a_loop, None),
    ],
)
def test_the_usual_ways_are_understood_and_no_other_is_guessed_at(advance, stride):
    assert traced(advance)[0] == stride


def random_value(draw, step, runs, depth):
    if not depth:
        return draw.choice([step.read_value] * 5 + [lambda: runs])()
    inner = [lambda: random_value(draw, step, runs, depth - 1)] * 2
    is_even = tf.equal(runs % 2, 0)
    return draw.choice(
        [
            lambda: inner[0]() + draw.randint(-1, 3),
            lambda: tf.where(is_even, inner[0](), inner[1]()),
            lambda: tf.cond(is_even, *inner),
            lambda: tf.cast(tf.cast(inner[0](), tf.int32), tf.int64),
        ]
    )()


def random_writes(draw, step, runs, depth):
    def inner():
        return random_writes(draw, step, runs, depth - 1)

    writes = [
        lambda: step.assign_add(draw.randint(-1, 3)),
        lambda: step.assign(random_value(draw, step, runs, 2)),
        *[lambda: tf.cond(runs % 3 > 0, inner, inner)] * depth,
    ]
    done = tf.no_op()
    for _ in range(draw.randint(1, 2)):
        with tf.control_dependencies([done]):
            done = tf.group(draw.choice(writes)())
    return done


def test_no_run_of_a_random_program_passes_its_bound():
    results = [
        traced(lambda step, runs, seed=seed: random_writes(random.Random(seed), step, runs, 2))
        for seed in range(40)
    ]
    bounded = [(stride, moved) for stride, moved in results if stride is not None]
    assert len(bounded) > 15
    assert [each for each in bounded if each[1] > each[0]] == []
