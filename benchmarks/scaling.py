"""Measures two one-core workers against one, on `cifar-cnn` at 32 images a worker. Linux only.

    python benchmarks/scaling.py

Efficiency is the examples a second of two, over twice those of one. Each worker is pinned to a
core, and they join through `TF_CONFIG` on loopback, as Ray's workers do.
"""

import json
import os
import pathlib
import socket
import statistics
import subprocess
import sys
import tempfile

STEPS, ROUNDS = 130, 3
FLAGS = ["train", "--config=cifar-cnn", "--dataset=fashion-mnist-sample", "--noreport"]
FLAGS += ["--per_replica_batch_size=32", f"--train_steps={STEPS}", "--iterations_per_loop=10"]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def examples_per_sec(workers):
    cluster = {"worker": [free_address() for _ in range(workers)]}
    with tempfile.TemporaryDirectory() as folder:
        processes = []
        for index, core in enumerate(sorted(os.sched_getaffinity(0))[:workers]):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = ["taskset", "-c", str(core), sys.executable, "-m", "tpu_trainer", *FLAGS]
            options = {"env": os.environ | {"TF_CONFIG": config}, "stdout": subprocess.DEVNULL}
            processes.append(subprocess.Popen([*command, f"--model_dir={folder}"], **options))
        if any(process.wait() for process in processes):
            sys.exit("A worker failed.")
        lines = pathlib.Path(folder, "metrics.jsonl").read_text().splitlines()[1:]
    return statistics.median(json.loads(line)["examples_per_sec"] for line in lines)


def main():
    pairs = [(examples_per_sec(1), examples_per_sec(2)) for _ in range(ROUNDS)]
    efficiency = sorted(round(two / one / 2, 3) for one, two in pairs)
    print(json.dumps({"examples_per_sec": pairs, "efficiency": efficiency}))


if __name__ == "__main__":
    main()
