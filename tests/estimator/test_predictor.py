"""`Estimator.predictor`, and `predict`'s running ahead."""

import concurrent.futures
import itertools
import threading

import numpy as np
import pytest
import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer import ServingInputReceiver, TPUEstimatorSpec, UsageError
from tpu_trainer.engine import Loop
from tpu_trainer.engine.ir import function_writer


def logits_of(estimator):
    weights = toy.saved(estimator)
    return np.tanh(toy.X @ weights["hidden"]) @ weights["out"]


@pytest.fixture
def trained(tmp_path):
    return toy.estimator(tmp_path).train(toy.forever, steps=3)


def test_a_predictor_answers_batches_of_any_size(trained):
    with trained.predictor(toy.receiver, ["logits"]) as predictor:
        for inputs, rows in ((toy.X[:1].tolist(), 1), ({"input": toy.X}, 64)):
            assert predictor(inputs).keys() == {"logits"}
            assert predictor(inputs)["logits"] == pytest.approx(logits_of(trained)[:rows], abs=1e-5)
    with pytest.raises(UsageError, match="closed"):
        predictor(toy.X)


def test_a_predictor_keeps_its_weights_until_it_reloads_and_compiles_once(trained, monkeypatch):
    predictor, before = trained.predictor(toy.receiver), logits_of(trained)
    first = predictor.checkpoint_path
    assert not predictor.reload()
    trained.train(toy.forever, steps=10)
    assert predictor(toy.X)["logits"] == pytest.approx(before, abs=1e-5)

    monkeypatch.delattr(function_writer, "_register")
    assert predictor.reload()
    assert predictor.checkpoint_path == trained.latest_checkpoint()
    assert predictor(toy.X)["logits"] == pytest.approx(logits_of(trained), abs=1e-5)
    assert predictor.reload(first)
    assert predictor(toy.X)["logits"] == pytest.approx(before, abs=1e-5)


def test_a_reload_that_fails_leaves_the_old_weights(trained, tmp_path):
    predictor, before = trained.predictor(toy.receiver), logits_of(trained)
    trained.train(toy.forever, steps=10)
    (data,) = tmp_path.glob("model.ckpt-13.data*")
    data.write_bytes(data.read_bytes()[:-60] + bytes(60))
    with pytest.raises(tf.errors.OpError):
        predictor.reload(tmp_path / "model.ckpt-13")
    assert predictor(toy.X)["logits"] == pytest.approx(before, abs=1e-5)


def test_threads_get_one_checkpoint_or_another_and_never_a_mixture(trained):
    answers = {trained.latest_checkpoint(): logits_of(trained)}
    trained.train(toy.forever, steps=20)
    answers[trained.latest_checkpoint()] = logits_of(trained)
    predictor, done = trained.predictor(toy.receiver), threading.Event()

    def ask(row):
        while not done.is_set():
            (found,) = predictor(toy.X[row : row + 1])["logits"]
            assert any(np.allclose(found, each[row], atol=1e-5) for each in answers.values())

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        askers = [pool.submit(ask, row) for row in range(3)]
        try:
            assert all(predictor.reload(checkpoint) for checkpoint in [*answers] * 5)
        finally:
            done.set()
    assert [each.exception() for each in askers] == [None] * 3


@pytest.fixture
def of_words(tmp_path):
    """Looks words up in a table, and adds a count and an optional bonus."""

    def model_fn(features, labels, mode, params):
        if mode == "train":
            step = tf.train.get_global_step().assign_add(1)
            return TPUEstimatorSpec(mode, loss=features[0, 0], train_op=step)
        table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [10]), -1)
        count = tf.cast(features["count"], tf.int32)
        return TPUEstimatorSpec(mode, table.lookup(features["word"]) + count + features["bonus"])

    def receiver():
        inputs = {
            "word": tf.placeholder(tf.string, [None]),
            "count": tf.placeholder(tf.uint8, [None]),
            "bonus": tf.placeholder_with_default(0, []),
        }
        return ServingInputReceiver(inputs, inputs)

    estimator = toy.estimator(tmp_path, model_fn).train(toy.forever, steps=1)
    predictor = estimator.predictor(receiver)
    estimator.train(toy.forever, steps=1)
    predictor.reload()
    return predictor


def test_a_predictor_has_tables_and_optional_inputs(of_words):
    inputs = {"word": ["a", "é"], "count": [1, 2.0]}
    assert of_words(inputs).tolist() == [11, 1]
    assert of_words(inputs | {"bonus": 100}).tolist() == [111, 101]


def test_a_predictor_refuses_what_it_would_misread(of_words):
    for inputs, message in (
        ({"word": ["a"]}, r"needs \['count', 'word'\]; received \['word'\]"),
        ({"word": ["a"], "count": [1], "bonsu": 1}, "received .*bonsu"),
        (["a"], "received list"),
        ({"word": ["a"], "count": [0.5]}, "'count' must hold values that a uint8 can"),
        ({"word": ["a"], "count": np.array([300])}, "uint8 can; received .*300"),
        ({"word": ["a", 1], "count": [1, 1]}, "'word' must hold values that a string can"),
        ({"word": ["a"], "count": [[1]]}, r"'count' must have shape \(None,\); received \(1, 1\)"),
    ):
        with pytest.raises(UsageError, match=message):
            of_words(inputs)


def predictor_of(folder, make_input, function):
    def model_fn(features, labels, mode, params):
        if mode == "train":
            step = tf.train.get_global_step().assign_add(1)
            return TPUEstimatorSpec(mode, loss=features[0, 0], train_op=step)
        return TPUEstimatorSpec(mode, function(features["x"]))

    def receiver():
        inputs = {"x": make_input()}
        return ServingInputReceiver(inputs, inputs)

    return toy.estimator(folder, model_fn).train(toy.forever, steps=1).predictor(receiver)


def test_a_predictor_only_rounds_floats(tmp_path):
    predictor = predictor_of(tmp_path, lambda: tf.placeholder(tf.float32, [None]), tf.negative)
    assert predictor([0.1, np.inf, True]).tolist() == [np.float32(-0.1), -np.inf, -1]
    assert predictor(np.array([1, 2], object)).tolist() == [-1, -2]
    for wrong in ([1.0, None], [1e300], [1j], ["1"], [[1], [2, 3]]):
        with pytest.raises(UsageError, match="'x' must hold values that a float32 can"):
            predictor(wrong)


def test_a_predictor_takes_sparse_inputs(tmp_path):
    predictor = predictor_of(tmp_path, lambda: tf.sparse_placeholder(tf.int32), tf.sparse.to_dense)
    for kind in (tf.SparseTensor, tf.SparseTensorValue):
        assert predictor(kind([[0, 1]], [2], [1, 3])).tolist() == [[0, 2, 0]]
        with pytest.raises(UsageError, match="int32 can"):
            predictor(kind([[0, 1]], [2.7], [1, 3]))
    with pytest.raises(UsageError, match="'x' must be a SparseTensor"):
        predictor([[0, 2, 0]])


def test_a_predictor_takes_ragged_inputs(tmp_path):
    predictor = predictor_of(
        tmp_path, lambda: tf.ragged.placeholder(tf.int32, 1, []), lambda x: tf.reduce_sum(x, 1)
    )
    for make in (tf.ragged.constant, tf.ragged.constant_value):
        assert predictor(make([[1], [], [2, 3]])).tolist() == [1, 0, 5]
    with pytest.raises(UsageError, match="'x' must be a RaggedTensor"):
        predictor([[1], [2, 3]])


def test_a_placeholder_that_no_request_can_feed_is_named_at_once(tmp_path):
    with pytest.raises(UsageError, match=r"\['scale'\]. Add them to receiver_tensors"):
        predictor_of(
            tmp_path,
            lambda: tf.placeholder(tf.float32),
            lambda x: x * tf.placeholder(tf.float32, name="scale"),
        )


def test_a_folder_or_a_file_is_not_taken_for_a_checkpoints_prefix(trained, tmp_path):
    with pytest.raises(UsageError, match="That is a folder"):
        trained.evaluate(toy.forever, steps=1, checkpoint_path=tmp_path)
    with pytest.raises(UsageError, match=r"Use '.*model.ckpt-3'"):
        trained.predictor(toy.receiver).reload(tmp_path / "model.ckpt-3.index")


def test_a_predictor_needs_a_checkpoint(tmp_path):
    with pytest.raises(UsageError, match="Call train first"):
        toy.estimator(tmp_path).predictor(toy.receiver)


def echo(folder, function=tf.identity, **settings):
    def model_fn(features, mode, params):
        return TPUEstimatorSpec(mode, function(features))

    return toy.estimator(folder, model_fn, **settings)


@pytest.fixture
def steps_by_call(monkeypatch):
    """Counts the steps of each call, with no limit on a call's time."""
    counts, run = [], Loop.run

    def counted(*args, **kwargs):
        result = run(*args, **kwargs)
        counts.append(result.iterations)
        return result

    monkeypatch.setattr(Loop, "run", counted)
    monkeypatch.setattr("tpu_trainer.estimator.running.backlog._MOST_SECS_AHEAD", 1e9)
    return counts


@pytest.mark.parametrize("shards", [None, 2])
def test_predict_runs_several_batches_in_a_call(tmp_path, steps_by_call, shards):
    estimator = echo(tmp_path, shards=shards, batch=2, loop=100)
    predicted = estimator.predict(lambda params: tf.data.Dataset.range(61).batch(2))
    assert list(predicted) == list(range(61))
    assert steps_by_call[:5] == [1, 2, 4, 8, 16]


def test_predict_does_not_wait_for_a_batch_that_a_filter_may_never_pass(tmp_path, steps_by_call):
    predicted = echo(tmp_path).predict(
        lambda params: tf.data.Dataset.range(100).filter(lambda n: n < 20).batch(1)
    )
    assert list(itertools.islice(predicted, 20)) == list(range(20))
    assert steps_by_call == [1] * 20


def test_strings_count_towards_the_bytes_that_predict_holds(tmp_path, steps_by_call, monkeypatch):
    monkeypatch.setattr("tpu_trainer.estimator.running.backlog._MOST_BYTES_AHEAD", 4000)
    predicted = echo(tmp_path).predict(
        lambda params: tf.data.Dataset.from_tensors(["a" * 1000]).repeat(30)
    )
    assert len(list(predicted)) == 30
    assert max(steps_by_call) == 4


def test_a_prediction_may_be_a_reference_variables_update(tmp_path):
    def running_total(x):
        return tf.assign_add(tf.Variable([0], dtype=x.dtype, use_resource=False), x)

    predicted = echo(tmp_path, running_total).predict(
        lambda params: tf.data.Dataset.range(6).batch(1)
    )
    assert list(predicted) == [0, 1, 3, 6, 10, 15]


def test_batches_that_wait_to_be_read_keep_their_own_shapes(tmp_path):
    def texts(params):
        return tf.data.Dataset.range(20).map(lambda n: tf.fill([n % 3, n], tf.as_string(n)))

    batches = echo(tmp_path).predict(texts, yield_single_examples=False)
    assert [each.tolist() for each in batches] == [[[b"%d" % n] * n] * (n % 3) for n in range(20)]


def test_predict_yields_every_batch_before_one_that_fails(tmp_path, steps_by_call):
    estimator = echo(tmp_path, lambda n: tf.check_numerics(n + 0 / (n - 10), "ten"))
    predicted = estimator.predict(
        lambda params: tf.data.Dataset.range(20, output_type=tf.float32).batch(1)
    )
    assert list(itertools.islice(predicted, 10)) == list(range(10))
    with pytest.raises(tf.errors.InvalidArgumentError, match="ten"):
        next(predicted)


def test_predict_calls_a_programs_python_only_on_demand(tmp_path):
    seen = []
    estimator = echo(tmp_path, lambda n: tf.py_func(lambda n: seen.append(n[0]) or n, [n], n.dtype))
    predicted = estimator.predict(lambda params: tf.data.Dataset.range(20).batch(1))
    assert [(next(predicted), len(seen)) for _ in range(5)] == [(n, n + 1) for n in range(5)]
