"""What a release offered and stored, observed in the same way on that release and today.

To record a release, run this file with that release installed:

    python tests/support/promises.py tests/released/COMMIT.tar.xz
"""

import contextlib
import inspect
import io
import json
import os
import pathlib
import re
import shutil
import signal
import sys
import tarfile
import tempfile

import numpy as np
import tensorflow as tf
import tensorflow.compat.v1 as v1
from PIL import Image

import tpu_trainer
from tpu_trainer.cli import main

COMMANDS = [
    *("demo", "train", "eval", "train_and_eval", "predict", "export", "report", "run"),
    *("preflight", "data check", "data convert", "doctor"),
]
RECIPES = ["cifar_cnn.py", "small_cnn.py", "transfer.py", "xception.py", "revnet/recipe.py"]


def printed(line):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(line.split()) == 0, line
    return output.getvalue()


def result(line):
    return json.loads(printed(line).splitlines()[-1])


def flags():
    return {
        each: sorted(re.findall(r"^ +--(\w+)", printed(f"{each} --help"), re.M))
        for each in COMMANDS
    }


def signatures():
    """Each public callable's parameters, in order, with those defaults that are plain values."""

    def described(function):
        plain = (bool, int, float, str, type(None))
        return [
            f"{name}={each.default!r}" if isinstance(each.default, plain) else name
            for name, each in inspect.signature(function).parameters.items()
        ]

    found = {name: getattr(tpu_trainer, name) for name in tpu_trainer.__all__}
    for name, owner in list(found.items()):
        home = owner.__name__ if inspect.ismodule(owner) else "tpu_trainer"
        for member, value in inspect.getmembers(owner):
            defined_in = getattr(getattr(value, "fget", value), "__module__", None) or ""
            if member[0] != "_" and defined_in.startswith(home):
                found[f"{name}.{member}"] = value
    return {
        name: described(value) if callable(value) and not name.endswith("Error") else []
        for name, value in found.items()
    }


def checksum_of_the_input(model_dir, stop_at=None):
    """Trains a model whose one weight depends on every batch, and on their order."""

    def model_fn(features, mode):
        checksum = v1.get_variable("checksum", initializer=np.int64(0), trainable=False)
        with tf.control_dependencies([checksum.assign((31 * checksum + features) % 65521)]):
            step = v1.train.get_global_step().assign_add(1)
        return tpu_trainer.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=step)

    class Preemption(v1.train.SessionRunHook):
        steps = 0

        def after_run(self, context, values):
            self.steps += 1
            if self.steps == stop_at:
                os.kill(os.getpid(), signal.SIGTERM)

    estimator = tpu_trainer.Estimator(model_fn, model_dir)
    numbers = lambda: tf.data.Dataset.range(99).shuffle(20, seed=1).repeat()  # noqa: E731
    with contextlib.suppress(SystemExit):
        estimator.train(numbers, [Preemption()], max_steps=30)
    return int(estimator.get_variable_value("checksum"))


def store():
    """Fills the working directory."""
    random = np.random.default_rng(0)
    for number in range(40):
        name = ("dark", "light")[number % 2]
        path = pathlib.Path("photos", "test" if number < 10 else "train", name, f"{number}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 160 + 95 * (number % 2), (4, 4, 3), "uint8")).save(path)
    result("data convert --data_dir=photos --output_dir=records")
    result(
        "--config=small-cnn --image_size=4 --data_dir=records/photos --model_dir=run --keep_best "
        "--train_batch_size=10 --learning_rate=0.01 --train_steps=20 --steps_per_eval=10"
    )
    result("export --model_dir=run")
    checksum_of_the_input("interrupted", stop_at=11)
    os.mkdir("copied")
    for name in RECIPES:
        source = pathlib.Path(tpu_trainer.__file__).parent / "models" / name
        shutil.copy(source, f"copied/{name.replace('/', '_')}")


def use():
    """Reads all that `store` left in the working directory, and goes on from it."""
    data = "--data_dir=records/photos"  # The run knows it by a path that has gone.
    result("predict --model_dir=run photos/test --output=again.csv")
    best = result(f"eval --model_dir=run {data} --eval_once")
    files = [path.read_bytes() for path in sorted(pathlib.Path("photos/test").rglob("*.png"))]
    export = tf.saved_model.load(str(next(pathlib.Path("run/export").glob("[0-9]*"))))
    served = export.signatures["serving_default"](image_bytes=tf.constant(files))
    later = result(f"--model_dir=run {data} --train_steps=30 --num_shards=1")
    lines = pathlib.Path("run/eval/results.jsonl").read_text().splitlines()
    return {
        "exact": {
            "predictions": pathlib.Path("again.csv").read_text(),
            "converted": result(f"data check {data}")["examples"],
            "scored steps": sorted({json.loads(line)["global_step"] for line in lines}),
            "steps": [best["global_step"], later["global_step"]],
            "checksum": checksum_of_the_input("interrupted"),
        },
        "close": [best["loss"], later["loss"], *served["probabilities"].numpy()[:, 0].tolist()],
    }


def record(archive):
    with tempfile.TemporaryDirectory() as scratch:
        os.mkdir(stored := f"{scratch}/stored")
        with contextlib.chdir(stored):
            store()
        with contextlib.chdir(shutil.copytree(stored, f"{scratch}/used")):
            seen = {"flags": flags(), "signatures": signatures(), **use()}
            assert seen["exact"]["checksum"] == checksum_of_the_input("uninterrupted")
        pathlib.Path(stored, "seen.json").write_text(json.dumps(seen, indent=1))
        with tarfile.open(archive, "w:xz") as tar:
            tar.add(stored, ".")


if __name__ == "__main__":
    record(os.path.abspath(sys.argv[1]))
