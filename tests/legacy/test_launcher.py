import json
import textwrap

import pytest

from support import processes
from support.processes import TPU_TRAINER
from tpu_trainer.cli import parser


def write(folder, **sources):
    for name, source in sources.items():
        path = folder / f"{name.replace('__', '/', 1) if name[0] != '_' else name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))


def run(folder, *arguments, **options):
    return processes.run([*TPU_TRAINER, "run", *arguments], cwd=folder, **options)


@pytest.mark.parametrize(
    ("line", "ours", "program"),
    [
        ("run a.py --help --tensorflow=2", "run", "a.py --help --tensorflow=2"),
        ("run --tensorflow 1 -m a --x", "run --tensorflow 1", "-m a --x"),
        ("run --check a b", "run --check", "a b"),
        ("run -- -odd.py", "run", "-odd.py"),
    ],
)
def test_the_programs_flags_are_its_own(line, ours, program):
    assert parser.split_off_program(line.split()) == (ours.split(), program.split())


@pytest.mark.parametrize("how", [["tools/main.py"], ["-m", "tools.main"]])
def test_it_runs_as_python_would(tmp_path, how):
    source = """
        import sys
        print(__name__, __file__, sys.argv, sys.path[0], sys.modules["__main__"].__file__)
        print("tensorflow" in sys.modules, input())
        sys.exit(7)
    """
    write(tmp_path, tools__main=source)
    options = {"cwd": tmp_path, "status": 7, "input": "typed\n"}
    expected = processes.run([TPU_TRAINER[0], *how, "--help", "a b"], **options)
    actual = processes.run([*TPU_TRAINER, "run", *how, "--help", "a b"], **options)
    assert (actual.stdout, actual.stderr) == (expected.stdout, "")


def test_a_missing_program_gets_one_line(tmp_path):
    assert run(tmp_path, "gone.py", status=2).stderr.count("\n") == 1
    assert "'gone' was not found" in run(tmp_path, "-m", "gone.main", status=2).stderr


def test_tf1_and_tf2_modules_share_a_process(tmp_path):
    write(
        tmp_path,
        main="""
            import os
            os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
            import numpy as np
            import tensorflow as tf
            from tensorflow.train import AdamOptimizer
            import keras, modern, plain, tf_keras
            from installed import helper

            tf.flags.DEFINE_integer("width", 1, "")
            def main(argv):
                x = tf.placeholder(tf.float32, [None, argv[0].width])
                assert x.shape[-1].value == 3 and np.float is float
                assert plain.tf is tf and tf.keras.Model is tf_keras.Model
                assert modern.width(x) == helper.width(x) == (3, True)
                assert keras.layers.Dense(2)(x).shape.as_list() == [None, 2]
                for name in (None, "", [None], [""]):
                    assert tf.contrib.cluster_resolver.TPUClusterResolver(name).get_master() == ""
                for use in ("estimator.KMeans", "contrib.rnn.NASCell", "contrib.tpu.no"):
                    try:
                        eval("tf." + use)
                    except AttributeError as error:
                        print(error)
                from tensorflow.contrib.cloud import BigtableClient
                BigtableClient('project', 'instance')
            tf.app.run(main, argv=[tf.flags.FLAGS])
        """,
        plain="import tensorflow as tf",
        modern="""
            import tensorflow as tf
            seed = tf.random.set_seed
            def width(x):
                return x.shape[-1], type(x.shape[-1]) is int and not hasattr(tf, "Session")
        """,
    )
    helper = """
        import tensorflow as tf
        def width(x):
            return x.shape[-1], type(x.shape[-1]) is int and not hasattr(tf, "contrib")
    """
    write(tmp_path / "libs", installed__helper=helper)
    (tmp_path / "libs" / "installed-1.dist-info").mkdir()
    (tmp_path / "libs" / "installed-1.dist-info" / "RECORD").write_text("installed/helper.py,,")
    done = run(
        tmp_path,
        "main.py",
        "--width=3",
        status=1,
        env={"PYTHONPATH": processes.python_path(tmp_path / "libs")},
    )
    assert [line.partition(" is not supported. ")[0] for line in done.stdout.splitlines()] == [
        "tf.compat.v1.estimator.KMeans", "tf.contrib.rnn.NASCell", "tf.contrib.tpu.no",
    ]  # fmt: skip
    lines = done.stderr.splitlines()
    first = next(line for line in lines if line.startswith("tpu-trainer: error"))
    assert all(
        "tf.contrib.cloud.BigtableClient is not supported" in each for each in (first, lines[-1])
    )
    assert lines[lines.index(first) + 2].startswith(f'  File "{tmp_path}/main.py"')


def test_a_flag_overrides_the_detection(tmp_path):
    write(tmp_path, main="import tensorflow as tf\nprint(tf.__version__, tf.executing_eagerly())")
    assert run(tmp_path, "--tensorflow=1", "main.py").stdout == "1.15.5 False\n"


def test_install_works_after_tensorflow_was_imported_and_every_name_resolves():
    processes.run_python("""
        import importlib
        import tensorflow as tf
        tf.keras.layers.Dense
        import tpu_trainer.legacy
        tpu_trainer.legacy.install(tensorflow=2)

        import tf_keras
        from tensorflow.keras import layers
        assert layers.Dense is tf.keras.layers.Dense is tf_keras.layers.Dense
        assert tf.compat.v1.layers.dense and tf.executing_eagerly()
        assert tf.estimator.tpu.TPUEstimator is tf.contrib.tpu.TPUEstimator is tpu_trainer.TPUEstimator

        from tpu_trainer.legacy.names import NAMESPACES
        for name, namespace in NAMESPACES.items():
            if name.startswith("ray."):  # It is an extra, with tests of its own.
                continue
            module = importlib.import_module(name)
            for each in dir(module):
                if each in namespace.names:
                    getattr(module, each)
    """)  # noqa: E501


def test_check_lists_what_is_missing_and_runs_nothing(tmp_path):
    write(
        tmp_path,
        main="""
            import tensorflow as tf
            from tensorflow.contrib import quantize, tpu as contrib_tpu
            open("ran", "w")
            FLAGS = tf.flags.FLAGS
            def main():
                tf.layers.dense(tf.contrib.layers.layer_norm(FLAGS.x), 2, colour=1)
                contrib_tpu.TPUConfig(experimental_feed_hook=4, input_partition_dims=None)
                quantize.create_training_graph()
                try:
                    tf.contrib.rnn.NASCell
                except AttributeError:
                    pass
            main()
        """,
        old__python2="print 'hello'",
    )
    *lines, last = run(tmp_path, "--check", ".", status=1).stdout.splitlines()
    assert json.loads(last)["missing"] == [
        "tf.contrib.quantize.create_training_graph",
        "tf.contrib.tpu.TPUConfig(experimental_feed_hook=)",
        "tf.layers.dense(colour=)",
    ]
    assert lines[0].startswith("main.py:11: the program is ready for this: tf.contrib.rnn.NASCell")
    assert lines[1].startswith("old/python2.py:1: may fail: Python 3 cannot read")
    assert lines[-1].startswith("main.py:9: will fail: tf.contrib.quantize.create_training_graph")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "first",
    [
        "import keras",
        "from tpu_trainer import RunConfig",
        "from tpu_trainer import checkpoints",
        "import tpu_trainer.engine",
    ],
)
def test_a_program_may_import_what_loads_tensorflow_first(tmp_path, first):
    write(tmp_path, main=f"{first}\nimport tensorflow as tf\nprint(tf.estimator.ModeKeys.TRAIN)")
    assert run(tmp_path, "main.py").stdout == "train\n"


def test_install_and_the_version_leave_a_program_time_to_set_tensorflows_variables(tmp_path):
    write(
        tmp_path,
        main="""
            import sys, tpu_trainer.legacy
            from tpu_trainer import __version__, legacy
            legacy.install()
            print("tensorflow" in sys.modules)
        """,
    )
    assert run(tmp_path, "main.py").stdout == "False\n"
