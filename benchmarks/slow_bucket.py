"""What a slow bucket costs: to short steps, after SIGTERM, and in bytes when a run resumes.

    python benchmarks/slow_bucket.py

The bucket is tests/simulators/bucket.py, behind TensorFlow's real client. It takes one write a
second to a name, and has latency but no limit on bandwidth. It shares this machine's cores.

The model is a small dense network. It logs as a TPU program does: summaries every 100 steps, a
`host_call` that writes at every step, and `metrics.jsonl`. It saves every 5 s.
"""

import argparse
import concurrent.futures
import json
import multiprocessing
import os
import pathlib
import signal
import statistics
import sys
import tempfile
import time

sys.path.insert(0, str(pathlib.Path(__file__).parent.parent / "tests"))

from simulators.bucket import Bucket, in_series

PROCESSES = multiprocessing.get_context("spawn")
WIDTH, BATCH, LOOP = 256, 256, 100


def train(folder, secs, ballast_mb=0):
    """Returns the steps a second after the first loop, and the seconds of the rest of the call."""
    from tpu_trainer import ProgressHook, RunConfig, TPUConfig, TPUEstimator, TPUEstimatorSpec
    from tpu_trainer.estimator.sidecar.records import MetricsLog

    # isort: split
    import tensorflow as tf
    import tensorflow.compat.v1 as v1

    def input_fn(params):
        rows = tf.random.stateless_normal([params["batch_size"], WIDTH], seed=[0, 0])
        return tf.data.Dataset.from_tensors(rows).repeat()

    def summarize(step, loss):
        with tf.summary.create_file_writer(f"{folder}/host", max_queue=LOOP).as_default():
            return tf.summary.scalar("loss", loss[0], step[0])

    def model_fn(features, mode, params):
        for number in range(ballast_mb):
            v1.get_variable(f"ballast_{number}", [10**6 // 4], trainable=False)
        hidden = features
        for number in range(4):
            hidden = tf.tanh(hidden @ v1.get_variable(f"layer_{number}", [WIDTH, WIDTH]))
        loss, step = tf.reduce_mean((hidden - features) ** 2), v1.train.get_global_step()
        train_op = v1.train.MomentumOptimizer(0.01, 0.9).minimize(loss, step)
        host_call = summarize, [step[None], loss[None]]
        return TPUEstimatorSpec(mode, loss=loss, train_op=train_op, host_call=host_call)

    class Clock(ProgressHook):
        def after_create_session(self, session, coord):
            self.marks, self._coordinator = [], coord

        def after_steps(self, progress):
            self.marks.append((progress.global_step, time.perf_counter()))
            if self.marks[-1][1] - self.marks[0][1] > secs:
                self._coordinator.request_stop()

    config = RunConfig(TPUConfig(LOOP, 1), model_dir=folder, save_checkpoints_secs=5)
    estimator = TPUEstimator(model_fn, config=config, use_tpu=True, train_batch_size=BATCH)
    clock, started = Clock(), time.perf_counter()
    estimator.train(input_fn, [MetricsLog(folder, BATCH), clock], max_steps=10**9)
    (first, began), (last, ended) = clock.marks[0], clock.marks[-1]
    return (last - first) / (ended - began), time.perf_counter() - started - (ended - began)


def compare_steps(bucket, turns, secs):
    bucket.latency_secs = 0.03
    measured = {"local": [], "bucket": []}
    with (
        tempfile.TemporaryDirectory() as disk,
        concurrent.futures.ProcessPoolExecutor(1, PROCESSES) as process,
    ):
        process.submit(train, f"{disk}/warm-up", 1).result()
        for turn in range(turns):
            folders = {"local": f"{disk}/{turn}", "bucket": bucket.url(f"turn-{turn}")}
            for place in sorted(folders, reverse=bool(turn % 2)):
                measured[place].append(process.submit(train, folders[place], secs).result())
    rates = {place: [rate for rate, _ in each] for place, each in measured.items()}
    costs = [100 * (a / b - 1) for a, b in zip(rates["local"], rates["bucket"], strict=True)]
    return {
        "ms_a_step": {place: round(1000 / statistics.median(rates[place]), 2) for place in rates},
        "cost_to_steps_percent": round(statistics.median(costs), 1),
        "cost_in_each_turn": [round(each, 1) for each in costs],
        "secs_to_start_and_end_a_call": {
            place: round(statistics.median(secs for _, secs in each), 1)
            for place, each in measured.items()
        },
        "writes_throttled": sum(each.status == 429 for each in bucket.requests()),
    }


def stop_during_a_save(bucket, checkpoint_mb):
    """Sends SIGTERM just as the second checkpoint starts, so that two must be written."""
    bucket.latency_secs = 0.05
    trainer = PROCESSES.Process(target=train, args=(bucket.url("stopped"), 600, checkpoint_mb))
    trainer.start()
    while len(bucket.requests("begin", "stopped/.saving")) < 2:
        if not trainer.is_alive():
            sys.exit("The trainer ended before it was signalled.")
        time.sleep(0.01)
    bucket.clear_log()
    signalled = time.monotonic()
    trainer.terminate()
    trainer.join()
    secs = time.monotonic() - signalled
    if trainer.exitcode != 128 + signal.SIGTERM:
        sys.exit(f"The trainer ended with status {trainer.exitcode}.")
    listed = bucket.requests("write", "stopped/checkpoint")
    return {
        "checkpoints_written": len(listed),
        "secs_to_saved": round(listed[-1].ended - signalled, 1),
        "secs_to_exit": round(secs, 1),
        "requests_in_series": in_series(bucket.requests()),
    }


def resume(bucket, checkpoint_mb):
    newest = bucket.get("stopped/checkpoint").decode().split('"')[1]
    size = sum(len(bucket.get(name)) for name in bucket.names(f"stopped/{newest}."))
    bucket.clear_log()
    with concurrent.futures.ProcessPoolExecutor(1, PROCESSES) as process:
        process.submit(train, bucket.url("stopped"), 0, checkpoint_mb).result()
    return {"checkpoint_bytes": size, "downloaded_bytes": bucket.downloaded()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--turn_secs", type=float, default=11)
    parser.add_argument("--checkpoint_mb", type=int, default=128, help="to stop and resume with")
    flags = parser.parse_args()
    with Bucket(limits_writes=True) as bucket:
        os.environ.update(bucket.environment)
        results = {
            "steps": compare_steps(bucket, flags.turns, flags.turn_secs),
            "sigterm": stop_during_a_save(bucket, flags.checkpoint_mb),
            "resume": resume(bucket, flags.checkpoint_mb),
        }
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
