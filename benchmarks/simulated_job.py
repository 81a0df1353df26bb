"""Runs the job of docs/cloud-tpu.md on a simulated TPU, with its data and folder in a bucket.

    make .venv-tpu/installed
    .venv-tpu/bin/python benchmarks/simulated_job.py --data_dir=cifar10

It converts the data, starts the trainer and its sidecar, stops the trainer with SIGTERM, and starts
it again. The weights must then be those of an uninterrupted run on the same cores, bit for bit,
and those of one on two CPU replicas, within rounding. The measure of that is one more run on the
CPU, with a learning rate that differs in its last bit.

The learning rate is low because at RevNet's own, rounding does not stay small: within eight steps
two runs on the CPU, with oneDNN and without, differ in the second digit.
"""

import argparse
import collections
import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile
import time

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent / "tests"))

import numpy as np
import tensorflow as tf

from simulators import devices
from simulators.bucket import Bucket

CORES = 2
LATENCY_SECS = 0.03
# The distance from the CPU run passes if it is negligible, or at most this multiple of the distance
# caused by a one-bit change of the learning rate.
MOST_TIMES_ONE_BIT, NEGLIGIBLE = 3, 1e-3


class Command:
    """`tpu-trainer`, started in the background."""

    def __init__(self, environment, *arguments):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tpu_trainer", *arguments],
            env=os.environ | environment, stdout=self._log, stderr=subprocess.STDOUT,
        )  # fmt: skip

    def ends_with(self, status):
        """Returns its output."""
        self.process.wait()
        self._log.seek(0)
        output = self._log.read()
        if self.process.returncode != status:
            sys.exit(f"{output}\n{self.process.args} exited {self.process.returncode}.")
        return output


def saved_steps(bucket):
    names = (name for name in bucket.names("run/model.ckpt-") if name.endswith(".index"))
    return sorted(int(name.removesuffix(".index").rpartition("-")[2]) for name in names)


def train_and_interrupt(bucket, on_tpu, arguments):
    """Returns the seconds from the signal to the exit."""
    trainer = Command(on_tpu, *arguments)
    while not any(saved_steps(bucket)) and trainer.process.poll() is None:
        time.sleep(0.05)
    signalled = time.monotonic()
    trainer.process.send_signal(signal.SIGTERM)
    trainer.ends_with(128 + signal.SIGTERM)
    return time.monotonic() - signalled


def weights(checkpoint):
    """One vector for each kind of variable, such as `kernel` or `moving_mean`."""
    reader, kinds = tf.train.load_checkpoint(str(checkpoint)), collections.defaultdict(list)
    for name in sorted(reader.get_variable_to_shape_map()):
        kinds[name.rpartition("/")[2]].append(np.ravel(reader.get_tensor(name)))
    return {kind: np.concatenate(each) for kind, each in kinds.items()}


def distances(run, reference):
    """The distance between final weights, relative to how far the reference run moved them."""
    ours, theirs, first = map(weights, (run, reference, reference / "model.ckpt-0"))
    return {
        kind: float(np.linalg.norm(ours[kind] - end) / np.linalg.norm(end - first[kind]))
        for kind, end in theirs.items()
        if np.any(end != first[kind])
    }


def run_job(flags, bucket, folder):
    on_cpu = bucket.environment | {"CUDA_VISIBLE_DEVICES": "", "TPU_LOAD_LIBRARY": "0"}
    on_tpu = bucket.environment | devices.environment("tpu", CORES)
    convert = ["data", "convert", f"--data_dir={flags.data_dir}"]
    Command(on_cpu, *convert, f"--output_dir={bucket.url('data')}").ends_with(0)
    data = bucket.url(bucket.names("data/")[0].rpartition("/")[0])
    bucket.latency_secs = LATENCY_SECS

    model_dir = f"--model_dir={bucket.url('run')}"
    train = [
        "train", f"--data_dir={data}", f"--config={flags.config}", f"--train_steps={flags.steps}",
        f"--train_batch_size={flags.batch_size}", f"--save_checkpoints_steps={flags.steps // 3}",
        f"--learning_rate={flags.learning_rate}",
    ]  # fmt: skip
    sidecar = Command(on_tpu, "eval", model_dir, "--export_best")
    try:
        secs_to_stop = train_and_interrupt(bucket, on_tpu, [*train, model_dir])
        stopped_at = saved_steps(bucket)[-1]
        output = Command(on_tpu, *train, model_dir).ends_with(0)
        if f"{CORES} replicas on {CORES} TPU cores" not in output:
            sys.exit("The trainer did not use the simulated TPU.")
        sidecar.ends_with(0)
    finally:
        sidecar.process.kill()

    on_replicas = [*train, f"--num_shards={CORES}"]
    next_rate = float(np.nextafter(np.float32(flags.learning_rate), np.float32(1)))
    nudged = [*on_replicas, f"--learning_rate={next_rate}"]
    references = [
        Command(on_tpu, *train, f"--model_dir={folder / 'tpu'}"),
        Command(on_cpu, *on_replicas, f"--model_dir={folder / 'cpu'}"),
        Command(on_cpu, *nudged, f"--model_dir={folder / 'nudged'}"),
    ]
    for reference in references:
        reference.ends_with(0)
    run = bucket.get_folder("run", folder / "run")
    scores = map(json.loads, (run / "eval" / "results.jsonl").read_text().splitlines())
    return {
        "stopped_at_step": stopped_at,
        "secs_to_stop": round(secs_to_stop, 1),
        "scored_steps": [each["global_step"] for each in scores],
        "has_best_export": any(run.glob("export/best/**/saved_model.pb")),
        "distance_from_uninterrupted": max(distances(run, folder / "tpu").values()),
        "distances_from_the_cpu": distances(run, folder / "cpu"),
        "distances_that_one_bit_makes": distances(folder / "nudged", folder / "cpu"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data_dir", required=True)
    parser.add_argument("--config", default="revnet-38")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch_size", type=int, default=32)
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    flags = parser.parse_args()
    with Bucket(limits_writes=True) as bucket, tempfile.TemporaryDirectory() as folder:
        results = run_job(flags, bucket, pathlib.Path(folder))
    print(json.dumps(results))
    if results["distance_from_uninterrupted"] != 0:
        sys.exit("The weights differ from an uninterrupted run's on the same cores.")
    one_bit = results["distances_that_one_bit_makes"]
    if not all(
        distance <= max(MOST_TIMES_ONE_BIT * one_bit[kind], NEGLIGIBLE)
        for kind, distance in results["distances_from_the_cpu"].items()
    ):
        sys.exit("The weights differ from an uninterrupted run's on the CPU.")
    if results["scored_steps"][-1] != flags.steps or not results["has_best_export"]:
        sys.exit("The sidecar did not score the last checkpoint and export the best.")


if __name__ == "__main__":
    main()
