"""The real TPU compiler. v3 is its quickest target."""

import importlib.util
import os
import random

import pytest
import tensorflow.compat.v1 as tf

from support import processes, toy
from tpu_trainer import UsageError
from tpu_trainer.cli import preflight_command
from tpu_trainer.preflight import searching
from tpu_trainer.preflight.accelerators import Accelerator
from tpu_trainer.preflight.compiling import Compiled

needs_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("libtpu"), reason="It needs an extra: `make test-extras`."
)


def verdict(folder, model_fn, input_fn=toy.forever, tpu="v3-8", search=False, **options):
    accelerator = Accelerator.named(tpu)
    with preflight_command.diverted(accelerator, search) as result:
        estimator = toy.estimator(folder / "run", model_fn, shards=accelerator.cores, **options)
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


@needs_compiler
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


@needs_compiler
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x * tf.reduce_mean(tf.boolean_mask(x, x > 0)), "dynamic shape"),
        (lambda x: x + tf.strings.to_number(tf.as_string(x)), "works on strings"),
    ],
)
def test_what_a_tpu_cannot_run(tmp_path, capsys, change, message):
    found = verdict(tmp_path, toy.classifier(lambda x, mode: toy.mlp(change(x), mode)))
    assert not found["fits"] and message in found["problem"]
    assert "test_preflight.py" in capsys.readouterr().out


@needs_compiler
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

        found = searching.largest_share(compile_at, rng.choice([1, 8, 128, 4096]), 2**30)
        assert found == 0 or needs(found) <= 2**30
        beyond = max(found + (1 if found < 8 else 8), int(found * 1.05) + 1)
        assert beyond > searching.MOST_PER_CORE or needs(beyond) > 2**30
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
