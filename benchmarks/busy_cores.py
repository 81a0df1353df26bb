"""Measures a simulated TPU's utilization when its input is slow to read and to copy.

    make .venv-tpu/installed
    PYTHONPATH=tests .venv-tpu/bin/python -m simulators.devices tpu \\
        .venv-tpu/bin/python benchmarks/busy_cores.py

A batch takes 40 ms to read and 40 ms to copy to each of two cores, and a step 100 ms to execute.
Those are sleeps, so this shows what overlaps, and nothing of a real TPU's speed.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time

os.environ.setdefault("TF_NUM_INTEROP_THREADS", "8")  # A TPU's host has far more than two cores.

import tensorflow.compat.v1 as tf

from simulators import devices
from support import regression

READ_MS, COPY_MS, EXECUTE_MS = 40, 40, 100
FEW_STEPS = 5  # A call this short measures the overhead of starting and ending one.


def secs_to_train(estimator, steps):
    started = time.monotonic()
    estimator.train(regression.slow_input_fn(READ_MS / 1000), steps=steps)
    return time.monotonic() - started


def busy_percent(estimator, steps):
    short, long = (secs_to_train(estimator, FEW_STEPS + more) for more in (0, steps))
    return 100 * steps * EXECUTE_MS / 1000 / (long - short)


def measure(turns, steps, **options):
    with tempfile.TemporaryDirectory() as folder, devices.delays(EXECUTE_MS, COPY_MS):
        estimator = regression.estimator(folder, **options)
        secs_to_train(estimator, 2)  # Compiles.
        each = [round(busy_percent(estimator, steps), 1) for _ in range(turns)]
    return {"busy_percent": statistics.median(each), "in_each_turn": each}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--iterations_per_loop", type=int, default=100)
    flags = parser.parse_args()
    if devices.KIND != "TPU":
        sys.exit(f"This needs the simulated TPU.\n{__doc__}")

    def slow_host_call(losses):
        return tf.py_func(lambda: time.sleep(READ_MS / 1000), [], [])

    results = {
        name: measure(flags.turns, flags.steps, loop=flags.iterations_per_loop, host_call=host_call)
        for name, host_call in {"plain": None, "with_a_40_ms_host_call": slow_host_call}.items()
    }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
