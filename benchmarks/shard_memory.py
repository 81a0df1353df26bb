"""Measures BERT-Base's peak memory on one CPU, as one shard and as eight. Linux only.

    python benchmarks/shard_memory.py

Each figure is the peak of a process that builds the model, trains three steps at a global batch of
eight, and saves a checkpoint.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time

TARGET_RATIO = 1.4


def train(shards):
    import tf1_networks

    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        estimator, input_fn = tf1_networks.estimator_for("bert-base", folder, shards)
        estimator.train(input_fn, steps=3)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"peak_mebibytes": round(peak), "secs": round(time.perf_counter() - start)}))


def main():
    command = [sys.executable, "-m", "tpu_trainer", "run", __file__]
    figures = {shards: json.loads(subprocess.check_output([*command, shards])) for shards in "18"}
    ratio = figures["8"]["peak_mebibytes"] / figures["1"]["peak_mebibytes"]
    print(json.dumps({"by_shards": figures, "ratio": round(ratio, 2)}))
    return int(ratio > TARGET_RATIO)


if __name__ == "__main__":
    sys.exit(train(int(sys.argv[1])) if sys.argv[1:] else main())
