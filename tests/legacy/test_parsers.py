"""Reading source code, and reading hyperparameters."""

import random

import pytest

from tpu_trainer import UsageError
from tpu_trainer.legacy import scanner
from tpu_trainer.legacy.contrib.hparams import HParams
from tpu_trainer.legacy.dialects import Dialects

TF = "import tensorflow as tf\n"


@pytest.mark.parametrize(
    ("source", "dialect"),
    [
        (TF + "tf.flags.FLAGS.x", 1),
        (TF + "def f(): return tf.train.AdamOptimizer()", 1),
        (TF + "tf.nn.dropout(x, keep_prob=0.9)", 1),
        (TF + "x.shape[-1].value", 1),
        (TF + "tf.estimator.tpu.TPUEstimator", 1),
        ("import tensorflow.compat.v1 as tf\nfrom tensorflow.contrib import tpu", 1),
        (TF + "import helper", 1),
        (TF + "import helper\ntf.random.set_seed(0)", 2),
        (TF + "tf.estimator.Estimator, tf.compat.v1.Session", 2),
        (TF + "tf = tf.compat.v1\ntf.Session()", 2),
        (TF + "try: tf.contrib\nexcept AttributeError: pass", 2),
        (TF + "if tf.__version__ < '2': tf.enable_eager_execution()", 2),
        (TF + "def f(tf): return tf.Session\n# tf.Session\n'tf.Session'", 2),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_programs_dialect(tmp_path, monkeypatch, source, dialect, encoding):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "helper.py").write_text(TF + "tf.placeholder")
    (tmp_path / "main.py").write_text(source, encoding, newline="\r\n")
    assert Dialects(str(tmp_path / "main.py"), None).program == dialect


def test_a_name_is_found_however_it_is_imported_and_wherever_it_is_used():
    rng = random.Random(0)
    places = [
        "x = [{}]",
        "f({}, y=1)",
        "def f():\n  return {}",
        "class C({}): pass",
        "lambda: f'{{{}}}'",
        "@{}\ndef g(): pass",
    ]
    for _ in range(300):
        parts = ["tensorflow", *rng.choices("abc", k=rng.randint(2, 4))]
        cut = rng.randint(2, len(parts) - 1)
        module, rest = ".".join(parts[:cut]), ".".join(parts[cut:])
        binding = rng.choice(
            [
                f"import {module} as m",
                "from {} import {} as m".format(*module.rsplit(".", 1)),
                f"import tensorflow\nm = {module}",
            ]
        )
        uses = scanner.scan_source(binding + "\n" + rng.choice(places).format("m." + rest)).uses
        assert uses[-1].name == ".".join(parts)


def test_hparams_read_back_what_is_written_and_refuse_the_rest_unchanged():
    rng = random.Random(0)
    for _ in range(500):
        values = {
            "i": rng.randint(-9, 9),
            "f": rng.random(),
            "b": rng.random() < 0.5,
            "s": rng.choice(["", "a b", "x=1"]),
        }
        values["many"] = [rng.randint(0, 9) for _ in range(rng.randint(0, 3))]
        text = rng.choice([",", ", "]).join(f"{name}={value}" for name, value in values.items())
        hparams = HParams(i=0, f=0.0, b=False, s="", many=[0])
        assert hparams.parse(text).values() == values
        at = rng.randrange(len(text))
        try:
            hparams.parse(text[:at] + rng.choice("[],= z") + text[at + 1 :])
        except UsageError:
            assert hparams.values() == values
        assert [type(each) for each in hparams.values().values()] == [int, float, bool, str, list]
