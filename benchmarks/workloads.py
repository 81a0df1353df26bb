"""What the benchmarks train, whatever the framework: sizes, and seeded random examples."""

import dataclasses
import json
import pathlib
import re
from collections.abc import Callable

import numpy as np

BERT_VOCABULARY, BERT_LENGTH = 30522, 128
WORDS, SENTENCE_LENGTH, TAGS = 20000, 48, 17
CATEGORICAL_COLUMNS, NUMERIC_COLUMNS, BUCKETS = 26, 13, 100_000  # The columns of Criteo's clicks.


@dataclasses.dataclass(frozen=True)
class Workload:
    batch: int
    steps: int  # In one turn. The first quarter are not timed.
    draw: Callable  # From a generator and a count, to a dictionary of features and the labels.
    batches: int = 16  # They are read round and round. A TF1 graph holds them as a constant.

    def examples(self):
        return self.draw(np.random.default_rng(0), self.batches * self.batch)


def images(shape, classes):
    def draw(rng, count):
        pixels = rng.random((count, *shape), "float32") - 0.5
        return {"image": pixels}, rng.integers(classes, size=count)

    return draw


def sentences(words, length, label_shape, classes):
    def draw(rng, count):
        ids = (rng.zipf(1.2, (count, length)) - 1) % words
        lengths = rng.integers(length // 2, length + 1, count)
        return {"ids": ids, "length": lengths}, rng.integers(classes, size=(count, *label_shape))

    return draw


def clicks(rng, count):
    features = {f"id{n}": rng.zipf(1.2, (count, 1)) % 10**9 for n in range(CATEGORICAL_COLUMNS)}
    features["numbers"] = rng.random((count, NUMERIC_COLUMNS), "float32")
    return features, rng.integers(2, size=count)


SMALL = {
    "mlp": Workload(32, 6000, images((28, 28, 1), 10)),
    "cnn": Workload(32, 120, images((32, 32, 3), 10)),
    "resnet": Workload(32, 48, images((32, 32, 3), 10)),
    "transformer": Workload(32, 80, images((32, 32, 3), 10)),
}
REAL = {
    "bert-base": Workload(8, 6, sentences(BERT_VOCABULARY, BERT_LENGTH, (), 2)),
    "resnet-50": Workload(8, 6, images((224, 224, 3), 1000), batches=1),
    "lstm-tagger": Workload(32, 40, sentences(WORDS, SENTENCE_LENGTH, (SENTENCE_LENGTH,), TAGS)),
    "wide-and-deep": Workload(256, 400, clicks),
}
WORKLOADS = SMALL | REAL


def report(started, ends):
    """Prints a turn's figures, from when it began to build the model and when each step ended."""
    timed = ends[len(ends) // 4 :]
    speed = (len(timed) - 1) / (timed[-1] - timed[0])
    print_figures(speed, ends[0] - started)


def print_figures(steps_per_sec, first_step_secs):
    # `getrusage` would count the memory of the process that started this one.
    (peak,) = re.findall(r"VmHWM:\s+(\d+) kB", pathlib.Path("/proc/self/status").read_text())
    figures = {"steps_per_sec": steps_per_sec, "first_step_secs": first_step_secs}
    print(json.dumps(figures | {"peak_mebibytes": int(peak) / 1024}))
