"""Checks that memory is flat over a long run, and over many switches between train and evaluate.

    python benchmarks/memory_growth.py

Both use the demo's recipe and data, at 14 px. The long run is ten times the demo's 938 steps.
"""

import ctypes
import gc
import json
import sys
import tempfile

import psutil

from tpu_trainer import ProgressHook, RunConfig, TPUEstimator
from tpu_trainer.input import batches, tables
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.sources.sample import open_sample
from tpu_trainer.models import small_cnn

USUAL_STEPS = 938
SWITCHES = 100
# Each call's new threads take glibc's arenas in turn, and each arena then keeps some freed memory.
SWITCHES_TO_FILL_ARENAS = 20
MOST_GROWTH = 0.05


def resident_mebibytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return round(psutil.Process().memory_info().rss / 2**20)


def long_run(estimator, train_input_fn, _):
    """Resident memory after every `USUAL_STEPS` steps."""
    readings = {}

    class Meter(ProgressHook):
        def after_steps(self, progress):
            if progress.global_step // USUAL_STEPS > len(readings):
                readings[progress.global_step] = resident_mebibytes()

    estimator.train(train_input_fn, [Meter()], max_steps=10 * USUAL_STEPS)
    return list(readings.values())


def switches(estimator, train_input_fn, eval_input_fn):
    """Resident memory after every tenth switch, once the allocator has settled."""
    readings = []
    for number in range(1 - SWITCHES_TO_FILL_ARENAS, SWITCHES + 1):
        estimator.train(train_input_fn, steps=2).evaluate(eval_input_fn, steps=1)
        if number >= 0 and number % 10 == 0:
            readings.append(resident_mebibytes())
    return readings


def main():
    split = tables.load(open_sample().examples("train"), Framing(14))
    inputs = batches.training_input_fn(split), batches.evaluation_input_fn(split)
    params = {"classes": 10, "learning_rate": 1e-3, "train_steps": 10 * USUAL_STEPS}
    report = {}
    for measure in (long_run, switches):
        with tempfile.TemporaryDirectory() as folder:
            config = RunConfig(model_dir=folder, save_checkpoints_steps=100)
            estimator = TPUEstimator(small_cnn.model_fn, None, config, params, True, 64, 64)
            report[measure.__name__] = measure(estimator, *inputs)
    print(json.dumps({"mebibytes": report}))
    return int(any(max(each) > each[0] * (1 + MOST_GROWTH) for each in report.values()))


if __name__ == "__main__":
    sys.exit(main())
