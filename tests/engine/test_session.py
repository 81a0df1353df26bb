import contextlib

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from tpu_trainer import UnsupportedError, UsageError, devices
from tpu_trainer.engine import Session, Trace, Workspace


@contextlib.contextmanager
def session_for(workspace=None):
    trace = Trace(seed=None)
    workspace = workspace or Workspace(devices.best_local_device())
    with trace.building(), Session(trace, workspace) as session:
        yield session


def test_fetches_keep_their_structure_and_kinds():
    with session_for() as session:
        variable = tf.Variable([1.0, 2.0], name="v")
        session.run(variable.initializer)
        fetched = session.run(
            {
                "nested": (variable, [tf.no_op(), tf.constant("text")]),
                "by name": tf.identity(3, name="three").name,
                "sparse": tf.sparse.from_dense([0, 5]),
                "ragged": tf.ragged.constant([[1], [2, 3]]),
            }
        )
    assert fetched["nested"][0].tolist() == [1, 2]
    assert fetched["nested"][1] == [None, b"text"]
    assert fetched["by name"] == 3
    assert fetched["sparse"].values.tolist() == [5]
    assert fetched["ragged"].to_list() == [[1], [2, 3]]


def test_a_feed_replaces_a_tensor_and_what_only_it_needed():
    with session_for() as session:
        counter = tf.Variable(0)
        counted = tf.identity(counter.assign_add(1))
        session.run(counter.initializer)
        assert session.run(counted * 2, {counted: 21}) == 42
        assert session.run(counter) == 0


def test_a_ragged_tensor_can_be_fed():
    with session_for() as session:
        rows = tf.ragged.placeholder(tf.int32, 2, [])
        value = tf.ragged.constant_value([[[1], []], [[2, 3]]])
        assert session.run(rows + 1, {rows: value}).to_list() == [[[2], []], [[3, 4]]]


def test_wrong_feeds_are_named():
    with session_for() as session:
        pair = tf.placeholder(tf.float32, [2], name="pair")
        with pytest.raises(UsageError, match="'pair' is needed"):
            session.run(pair + 1)
        with pytest.raises(ValueError, match=r"pair:0 must have shape \(2,\); received \(3,\)"):
            session.run(pair + 1, {pair: [1, 2, 3]})


def test_reused_storage_never_passes_for_a_value():
    workspace = Workspace(devices.best_local_device())
    with session_for(workspace) as session:
        session.run(tf.Variable(7, name="stale").initializer)
    with session_for(workspace) as session:
        variable = tf.Variable(7, name="stale")
        assert session.run(tf.report_uninitialized_variables()).tolist() == [b"stale"]
        with pytest.raises(tf.errors.FailedPreconditionError, match="stale"):
            session.run(variable)


def test_a_variable_may_start_from_another():
    with session_for() as session:
        first = tf.Variable(tf.random.uniform([3]))
        second = tf.Variable(first.read_value() * 2)
        session.run(tf.global_variables_initializer())
        np.testing.assert_array_equal(session.run(second), session.run(first) * 2)


def test_sessions_do_not_share_tables():
    for value in (1, 2):
        with session_for() as session:
            entries = tf.lookup.KeyValueTensorInitializer(["key"], [value])
            table = tf.lookup.StaticHashTable(entries, 0, name="table")
            session.run(tf.tables_initializer())
            assert session.run(table.lookup(tf.constant("key"))) == value


def test_a_sum_outside_the_step_is_refused():
    with session_for(Workspace(devices.tpu_or_fallback(None, 2))) as session:
        total = tf.tpu.cross_replica_sum(tf.constant(1.0), [[0, 1]])
        with pytest.raises(UnsupportedError, match="only as part of the replicas' step"):
            session.run(total)
