"""A program for `tpu-trainer run`. It prints each case's traceback, or null, as JSON."""

import base64
import builtins
import collections
import importlib
import inspect
import json
import pathlib
import textwrap
import traceback

import numpy as np
import pytest
import tensorflow as tf


def imported(name, source):
    pathlib.Path(f"{name}.py").write_text(textwrap.dedent(source))
    importlib.invalidate_caches()
    return importlib.import_module(name)


def case_a_missing_name_may_be_imported_and_declared_but_not_used():
    module = imported(
        "declares",
        """
        import tensorflow as tf
        import tensorflow.contrib.quantize.python.graph_matcher as matcher
        from tensorflow.contrib.learn import ProblemType
        from tensorflow.contrib.quantize.python import input_to_ops
        from tensorflow.contrib.rnn import NASCell
        try:
            from tensorflow.contrib.tensorrt import create_inference_graph
            from tensorflow.contrib import slim
        except ImportError:
            pass

        class Cell(tf.contrib.rnn.GridLSTMCell):
            def __init__(self): pass

        rewrite = tf.contrib.quantize.create_eval_graph
        KIND = ProblemType.CLASSIFICATION

        def choose(name):
            return {"sru": tf.contrib.rnn.SRUCell, "gru": tf.contrib.rnn.GRUCell}[name](2)
        def is_phased(cell):
            return isinstance(cell, tf.contrib.rnn.PhasedLSTMCell)
        def later():
            cell = tf.contrib.rnn.UGRNNCell
        """,
    )
    assert module.slim.conv2d and module.is_phased(module.choose("gru")) is False
    refused = {
        "rnn.NASCell": lambda: module.NASCell(3),
        "rnn.GridLSTMCell": module.Cell,
        "rnn.SRUCell": lambda: module.choose("sru"),
        "rnn.UGRNNCell": module.later,
        "quantize.create_eval_graph": module.rewrite,
        "quantize.python": lambda: module.matcher.GraphMatcher(),
        "tensorrt.create_inference_graph": module.create_inference_graph,
        "learn.ProblemType": lambda: module.KIND == 1,
    }
    for name, use in refused.items():
        with pytest.raises(NotImplementedError, match=f"tf.contrib.{name} is not supported"):
            use()


def case_a_program_with_a_fallback_gets_to_use_it():
    module = imported(
        "probes",
        """
        import tensorflow as tf
        try:
            from tensorflow.contrib.rnn import IndyGRUCell as first
        except ImportError:
            first = "mine"
        try:
            second = tf.contrib.rnn.IndRNNCell
        except AttributeError:
            second = "mine"
        third = hasattr(tf.contrib.rnn, "GLSTMCell") or getattr(tf.contrib.opt, "Lamb", "mine")
        """,
    )
    assert [module.first, module.second, module.third] == ["mine"] * 3


def case_python_2s_names_are_back_but_hidden_from_those_who_probe():
    uses = imported("uses", "VALUES = [unicode(long(each)) for each in xrange(2)]")
    probes = imported("asks", "try:\n  unicode\n  PY2 = True\nexcept NameError:\n  PY2 = False")
    assert (uses.VALUES, probes.PY2, hasattr(builtins, "xrange")) == (["0", "1"], False, False)
    spec = inspect.getargspec(lambda a, b=1, *c, **d: None)
    assert spec._asdict() == dict(args=["a", "b"], varargs="c", keywords="d", defaults=(1,))


def case_what_python_and_numpy_dropped_is_back():
    assert isinstance({}.values(), collections.ValuesView)
    assert base64.decodestring(base64.encodestring(b"a")) == b"a"
    assert np.in1d([[1, 2]], [2], invert=True).tolist() == [True, False]
    assert np.NINF == -np.PINF == -np.infty
    binary = np.fromstring(b"\x01\x02", dtype=np.uint8)
    binary += 1  # It was a copy.
    assert binary.tolist() == np.fromstring("2 3", dtype=int, sep=" ").tolist() == [2, 3]


def case_private_packages_are_where_they_were():
    from tensorflow.python.keras import applications
    from tensorflow.python.keras.preprocessing.text import Tokenizer
    from tensorflow.python.training.tracking import tracking, util
    from tensorflow.python.training.tracking.base import Trackable

    assert applications.resnet.ResNet50 is tf.keras.applications.ResNet50
    assert Tokenizer is tf.keras.preprocessing.text.Tokenizer
    assert util.Checkpoint is tf.train.Checkpoint
    assert isinstance(tf.Module(), tracking.AutoTrackable) and isinstance(tf.Variable(1), Trackable)


def case_int64_lists_take_booleans_and_still_no_floats():
    for values in (
        np.array([True, False]),
        [np.True_, 0],
        [1, np.False_],
        (each for each in (True, False)),
    ):
        assert list(tf.train.Int64List(value=values).value) == [1, 0]
    with pytest.raises(TypeError):
        tf.train.Int64List(value=[0.5])


def case_moments_may_be_overridden_without_a_mask():
    for base in (tf.keras.layers.BatchNormalization, tf.compat.v1.layers.BatchNormalization):

        class Shifted(base):
            def _moments(self, inputs, reduction_axes, keep_dims):
                mean, variance = super()._moments(inputs, reduction_axes, keep_dims=keep_dims)
                return mean + 1, variance

        result = Shifted(epsilon=1e-9, fused=False)(tf.constant([[0.0], [2.0]]), training=True)
        np.testing.assert_allclose(result, [[-2], [0]], atol=1e-5)


def case_optimizers_honour_lr_and_decay():
    weight, optimizer = tf.Variable(0.0), tf.keras.optimizers.SGD(lr=0.5, decay=1.0)
    for _ in range(2):
        optimizer.apply_gradients([(tf.constant(1.0), weight)])
    assert weight.numpy() == -0.5 - 0.25
    assert tf.keras.optimizers.RMSprop(lr=0.5, decay=1e-6).get_config()["decay"] == 1e-6
    config = tf.keras.optimizers.Adam(lr=0.5, weight_decay=0.25).get_config()
    assert (config["learning_rate"], config["weight_decay"]) == (0.5, 0.25)
    assert isinstance(tf.keras.optimizers.Adam(0.5), tf.keras.optimizers.Optimizer)


def case_a_hub_without_modules_names_the_release_that_has_them():
    hub = imported("tensorflow_hub", "__version__ = '0.16.1'")
    with pytest.raises(AttributeError, match=r"hub.Module is not in .* 0.16.1.*==0.15.0"):
        hub.Module("path")
    assert not hasattr(hub, "Other")


def case_asking_for_a_tpu_under_try_gets_a_no():
    try:
        workers = tf.distribute.cluster_resolver.TPUClusterResolver().cluster_spec().jobs
    except ValueError:
        workers = "none"
    assert workers == "none"
    try:
        masters = [
            tf.distribute.cluster_resolver.TPUClusterResolver(n).master() for n in ("", None)
        ]
    except ValueError:
        masters = "raised"
    assert masters == ["", ""]


def case_an_unnamed_resolver_ends_with_a_working_strategy():
    kind = tf.distribute.cluster_resolver.TPUClusterResolver
    for resolver in (kind(), kind(""), kind(tpu=None), kind.connect()):
        assert resolver.cluster_spec().as_dict()["worker"] == []
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(cluster_resolver=resolver)
        for make in (tf.distribute.TPUStrategy, tf.distribute.experimental.TPUStrategy):
            strategy = make(resolver)
            with strategy.scope():
                weight = tf.Variable(2.0)
            assert strategy.run(tf.square, [weight]).numpy() == 4
        tf.compat.v1.tpu.experimental.shutdown_tpu_system(resolver)


def failure_of(case):
    try:
        case()
    except BaseException:
        return traceback.format_exc()


if __name__ == "__main__":
    cases = {name: case for name, case in globals().items() if name.startswith("case_")}
    print(json.dumps({name: failure_of(case) for name, case in cases.items()}))
