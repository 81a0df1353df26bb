"""The preflight, with the real TPU compiler where that is installed. v3 is its quickest target."""

import os
import random

import pytest
import tensorflow as tf2
import tensorflow.compat.v1 as tf

from support import processes, split_model, toy
from tpu_trainer import InputPipelineConfig, UsageError
from tpu_trainer.bootstrap import runtime
from tpu_trainer.common import tf_internals
from tpu_trainer.experiment.preflight import diverted
from tpu_trainer.preflight import batch_search, compiler, lowering, obstacles
from tpu_trainer.preflight.accelerators import Accelerator
from tpu_trainer.preflight.compiler import Compiled

needs_compiler = pytest.mark.skipif(
    not compiler.is_installed(), reason="It needs an extra: `make test-extras`."
)
IS_TPU_WHEEL = bool(runtime.version_of("tensorflow-tpu"))
needs_lowering = pytest.mark.skipif(IS_TPU_WHEEL, reason="tensorflow-tpu cannot lower a step.")


def verdict(
    folder, model_fn, input_fn=toy.forever, tpu="v3-8", search=False, tpu_config=(), **options
):
    accelerator = Accelerator.named(tpu)
    options = {"shards": accelerator.cores, "tpu": tpu_config} | options
    with diverted(accelerator, search) as result:
        estimator = toy.estimator(folder / "run", model_fn, **options)
        estimator.train(input_fn)
    assert not (folder / "run").exists()
    return result


@needs_compiler
def test_a_recipe_fits_with_no_data():
    done = processes.run(
        [
            *processes.TPU_TRAINER,
            "preflight",
            "--accelerator=v3-8",
            "--config=small-cnn",
            "--batch_size=72",
        ]
    )
    found = processes.last_line(done.stdout)
    assert found["fits"] and 3 * 4 * 106_154 < found["hbm_bytes"] < 2**28
    assert found["flops"] > 9 * 2 * 28 * 28 * 27 * 16  # The first convolution's.
    for words in ("an estimate", "batch of 9 is padded", "--precision=bfloat16"):
        assert words in done.stdout


@pytest.mark.skipif(compiler.is_installed(), reason="The compiler is installed.")
@pytest.mark.parametrize(
    "command",
    [
        "preflight --accelerator=v3-8 --config=small-cnn --batch_size=72 --largest_batch",
        "run --preflight=v3-8 train.py",
    ],
)
def test_without_the_compiler_a_sound_step_is_neither_passed_nor_failed(tmp_path, command):
    (tmp_path / "train.py").write_text(
        "from support import toy\ntoy.estimator('run', shards=8, batch=72).train(toy.forever)\n"
    )
    done = processes.run([*processes.TPU_TRAINER, *command.split()], status=3, cwd=tmp_path)
    found = processes.last_line(done.stdout)
    assert [found[key] for key in ("fits", "hbm_bytes", "largest_batch", "problem")] == [None] * 4
    assert "pip install '.[preflight]'" in found["not_checked"]
    assert "Not checked:   Memory" in done.stdout and "batch of 9 is padded" in done.stdout
    assert ("XLA lowers the step" in done.stdout) != IS_TPU_WHEEL


@needs_lowering
def test_a_replica_of_two_cores_is_lowered_with_its_input_in_tiles(tmp_path, monkeypatch):
    lowered, lower = [], lowering.lower
    monkeypatch.setattr(lowering, "lower", lambda *each: lowered.append(lower(*each)) or lowered[0])
    config = {
        "num_cores_per_replica": 2,
        "input_partition_dims": [[1, 2], None],
        "per_host_input_for_training": InputPipelineConfig.PER_HOST_V2,
    }
    found = verdict(tmp_path, toy.classifier(), tpu_config=config, shards=4)
    assert found["problem"] is None
    assert "devices=[1,2]" in lowered[0] and "tensor<4x4xf32>" in lowered[0]
    assert "dense<[[0, 1, 2, 3]]>" in lowered[0]  # The all-reduce's group.


def test_a_split_model_has_no_obstacle(tmp_path):
    config = {"per_host_input_for_training": InputPipelineConfig.BROADCAST}
    assert verdict(tmp_path, split_model.model(2), tpu_config=config)["problem"] is None


def test_a_program_is_stopped_at_its_first_call_and_the_line_at_fault_is_named(tmp_path):
    (tmp_path / "train.py").write_text(
        "import tensorflow.compat.v1 as tf\n"
        "from support import toy\n"
        "def net(x, mode):\n"
        "    same = tf.py_func(abs, [x], tf.float32)\n"
        "    return toy.mlp(tf.reshape(same, x.shape), mode)\n"
        "toy.estimator('run', toy.classifier(net), shards=8).train(toy.forever)\n"
    )
    command = [*processes.TPU_TRAINER, "run", "--preflight=v3-8", "train.py"]
    done = processes.run(command, status=1, cwd=tmp_path)
    assert "calls Python (py_func)" in done.stdout and 'train.py", line 4: same =' in done.stdout
    assert processes.last_line(done.stdout)["fits"] is False
    assert os.listdir(tmp_path) == ["train.py"]


def changed(change):
    return toy.classifier(lambda x, mode: toy.mlp(tf.reshape(change(x), x.shape), mode))


def in_a_cond(change):
    return lambda x: tf.cond(x[0, 0] > 0, lambda: change(x), lambda: x)


def in_a_loop(change):
    def looped(x):
        def body(turn, x):
            return turn + 1, tf.reshape(in_a_cond(change)(x), x.shape)

        return tf.while_loop(lambda turn, _: turn < 2, body, [0, x], maximum_iterations=2)[1]

    return looped


def masked(x):
    return x * tf.reduce_mean(tf.boolean_mask(x, x > 0))


def through_strings(x):
    return tf.strings.to_number(tf.as_string(x))


def eigenvalues(x):
    return x + tf.math.real(tf.raw_ops.Eig(input=tf.transpose(x) @ x, Tout=tf.complex64)[0])


def on_the_host(change):
    return lambda x: tf.tpu.outside_compilation(change, x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (masked, "dynamic shape"),
        (in_a_cond(masked), "dynamic shape"),
        pytest.param(
            lambda x: x + tf.reduce_sum(tf.range(x[0, 0])), "dynamic shape", marks=needs_lowering
        ),
        (through_strings, "works on strings"),
        (in_a_loop(through_strings), "works on strings"),
        (eigenvalues, "Eig"),
        (lambda x: x * tf.linalg.det(tf.transpose(x) @ x), "no kernel for MatrixDeterminant"),
        (lambda x: tf.to_float(tf.abs(tf.cast(x, tf.complex128))), "complex128"),
        (lambda x: x + tf.reduce_sum(on_the_host(lambda x: x[x > 0])(x)), "dynamic shape"),
        (in_a_cond(lambda x: x + tf.reduce_sum(on_the_host(lambda x: x[x > 0])(x))), "fixed shape"),
    ],
)
def test_what_a_tpu_cannot_run(tmp_path, capsys, change, message):
    found = verdict(tmp_path, changed(change))
    assert found["fits"] is False and message in found["problem"]
    assert "test_preflight.py" in capsys.readouterr().out


def looked_up(x):
    with tf.init_scope():
        keys = tf.lookup.KeyValueTensorInitializer(tf.constant([1], tf.int64), [2.0])
        table = tf.lookup.StaticHashTable(keys, 0.0)
    return x + table.lookup(tf.cast(x, tf.int64))


def printed(x):
    with tf.control_dependencies([tf.print("x is", x)]):
        return x + 1


def summarized(x):
    with tf.init_scope():
        writer = tf2.summary.create_file_writer("unused://")
    with writer.as_default(), tf.control_dependencies([tf2.summary.write("x", x[0, 0], step=0)]):
        return x + 1


def asserted(x):
    with tf.control_dependencies([tf.debugging.assert_less(x, 99.0)]):
        return x + 1


@pytest.mark.parametrize("place", [lambda change: change, in_a_cond, in_a_loop])
@pytest.mark.parametrize(
    "change", [looked_up, printed, summarized, asserted, on_the_host(through_strings)]
)
def test_the_hosts_work_is_no_obstacle_at_any_depth(tmp_path, change, place):
    found = verdict(tmp_path, changed(place(change)))
    assert (found["problem"], found["fits"]) == (None, compiler.is_installed() or None)


def test_an_op_that_only_a_tpu_has_is_not_held_against_the_step(tmp_path):
    def net(x, mode):
        image = tf.reshape(toy.mlp(x, mode), [-1, 1, 1, 2])
        return tf.reduce_mean(tf.image.resize_nearest_neighbor(image, [2, 2]), [1, 2])

    found = verdict(tmp_path, toy.classifier(net))
    assert (found["problem"], found["fits"]) == (None, None)
    assert IS_TPU_WHEEL or "ResizeNearestNeighborGrad" in found["not_checked"]


@pytest.mark.skipif(not IS_TPU_WHEEL, reason="Only tensorflow-tpu has a TPU's kernels.")
def test_our_lists_agree_with_the_tpus_kernels():
    kernels = tf_internals.ops_compiled_for_tpus()
    assert kernels >= lowering.ONLY_ON_A_TPU and not obstacles.NOT_ON_A_TPU & kernels


def test_a_step_that_sums_nothing_is_refused(tmp_path):
    plain = toy.classifier(optimize=lambda loss: tf.train.AdamOptimizer().minimize(loss))
    assert "CrossShardOptimizer" in verdict(tmp_path, plain)["problem"]


@needs_compiler
def test_a_batch_that_is_too_large_for_a_pod_slice(tmp_path, capsys):
    def net(x, mode):
        wide = tf.tanh(x @ tf.get_variable("in", [4, 2**17]))
        return tf.tanh(wide @ tf.get_variable("middle", [2**17, 64])) @ tf.get_variable(
            "out", [64, 2]
        )

    def rows(params):
        return toy.forever({"batch_size": 1}).unbatch().batch(params["batch_size"], True)

    found = verdict(tmp_path, toy.classifier(net), rows, "v3-32", search=True, batch=32 * 2**16)
    assert not found["fits"] and found["hbm_bytes"] > 15 * 2**30
    assert 0 < found["largest_batch"] < 32 * 2**16 and found["largest_batch"] % (32 * 8) == 0
    assert "does not fit on v3-32 (32 cores on 4 hosts)" in capsys.readouterr().out
    assert any("gs://" in each for each in found["advice"])


def test_the_search_finds_the_largest_batch_within_a_tile_or_a_twentieth():
    rng = random.Random(0)
    for _ in range(300):
        fixed, each, power = (
            rng.randrange(2**30 + 2**28),
            2 ** rng.uniform(12, 29),
            rng.uniform(0.9, 1.2),
        )
        tried = []

        def needs(share, fixed=fixed, each=each, power=power):
            return int(fixed + each * share**power)

        def compile_at(share, tried=tried, needs=needs):
            tried.append(share)
            return Compiled(needs(share), 2**30 if needs(share) > 2**30 else None)

        found = batch_search.largest_per_core_batch(
            compile_at, rng.choice([1, 8, 128, 4096]), 2**30
        )
        assert found == 0 or needs(found) <= 2**30
        beyond = max(found + (1 if found < 8 else 8), int(found * 1.05) + 1)
        assert beyond > batch_search.MOST_PER_CORE or needs(beyond) > 2**30
        assert len(tried) <= 16


def test_any_name_is_an_accelerator_or_is_refused():
    rng, accepted = random.Random(0), {}
    for _ in range(2000):
        name = rng.choice(["v2", "V3", "v4", "v5e", "v5litepod", "v7", "", "é"]) + rng.choice("--_")
        name += rng.choice(["8", "32", "0", "7", "", "8x", "9" * 30])
        try:
            found = Accelerator.named(name)
            accepted[found.name] = found.cores, found.hosts
        except UsageError as error:
            assert repr(name) in str(error)
    assert accepted == {
        "v2-8": (8, 1), "v2-32": (32, 4), "v3-8": (8, 1), "v3-32": (32, 4),
        "v4-8": (4, 1), "v4-32": (16, 4), "v5e-8": (8, 1), "v5e-32": (32, 8),
    }  # fmt: skip
