"""What the storage tests run in other processes, since only those are pointed at the bucket."""

import os
import signal
import tempfile
import time

import numpy as np
import tensorflow.compat.v1 as tf
import tensorflow.compat.v2 as tf2

import tpu_trainer
from support import toy, trainers
from tpu_trainer import checkpoints, early_stopping
from tpu_trainer.checkpoints import lease, resume_state, run_file
from tpu_trainer.cli import error_report
from tpu_trainer.common import batch_writer, storage
from tpu_trainer.common.bucket_errors import BucketUnavailableError
from tpu_trainer.estimator.running import events
from tpu_trainer.experiment.metrics_log import MetricsLog
from tpu_trainer.input.sources import files


def as_a_command(function, *arguments, **options):
    """Ends as `tpu-trainer run` would."""
    tempfile.tempdir = None  # It was chosen before this process had its TMPDIR.
    try:
        function(*arguments, **options)
    except Exception as error:
        raise SystemExit(error_report.report(error, from_a_program=True)) from None


def receiver_fn():
    x = tf.placeholder(tf.float32, [None, 4])
    return tpu_trainer.TensorServingInputReceiver(x, x)


def sidecar(folder, make=trainers.with_dropout, **options):
    scores = tpu_trainer.evaluate_checkpoints(make(folder), toy.once, **options)
    print("scored", scores["global_step"])


def evaluate(folder):
    print("scored", trainers.with_dropout(folder).evaluate(toy.once)["global_step"])


def heavy(folder, **config):
    """Has 12 MB of weights, in enough tensors for any seeking about in them to show."""

    def net(features, mode):
        for number in range(12):
            tf.get_variable(f"ballast_{number}", [2**18], trainable=False)
        return toy.mlp(features, mode)

    return toy.estimator(folder, toy.classifier(net), config=config)


def train_heavy(folder, max_steps):
    heavy(folder).train(toy.forever, max_steps=max_steps)


def train_and_evaluate_heavy(folder):
    tpu_trainer.train_and_evaluate(
        heavy(folder, save_checkpoints_steps=5),
        tpu_trainer.TrainSpec(toy.forever, max_steps=10),
        tpu_trainer.EvalSpec(
            toy.once, exporters=tpu_trainer.LatestExporter("e", receiver_fn), throttle_secs=0
        ),
    )


def train_with_logs(folder, steps, ending):
    """Makes a summary, a `host_call` summary and a line of metrics at every step."""

    def summarize(step, loss):
        writer = tf2.summary.create_file_writer(f"{folder}/host", max_queue=0)
        with writer.as_default():
            return tf2.summary.scalar("seen", loss[0], step[0])

    def extra(loss, **_):
        return {"host_call": (summarize, [tf.train.get_global_step()[None], loss[None]])}

    class End(trainers.Announce):
        def after_steps(self, progress):
            super().after_steps(progress)
            if progress.global_step == steps and ending == "signal":
                signal.raise_signal(signal.SIGTERM)
            if progress.global_step == steps and ending == "error":
                raise RuntimeError("A hook failed.")

    estimator = toy.estimator(
        folder, toy.classifier(extra=extra), shards=1, loop=1, config={"save_summary_steps": 1}
    )
    hooks = [MetricsLog(folder), End()]
    estimator.train(toy.forever, hooks, max_steps=steps if ending == "finish" else 10**9)


def train_with_small_frequent_uploads(folder):
    batch_writer.BUCKET_INTERVAL_SECS = 0.5
    events._MOST_BYTES_TO_UPLOAD_AGAIN = 1000
    train_with_logs(folder, steps=None, ending="never")


def train_after_a_short_silence(folder):
    lease.SILENCE_SECS = 1
    trainers.train(folder, max_steps=1)


def train_until_nan(folder):
    def optimize(loss):
        with tf.control_dependencies([toy.momentum(loss)]):
            poison = tf.where(tf.train.get_global_step().read_value() >= 6, np.nan, 0.0)
            return tf.trainable_variables()[0].assign_add(tf.fill([4, 6], poison))

    model_fn = toy.classifier(optimize=optimize)
    toy.estimator(folder, model_fn, config={"save_checkpoints_steps": 4}).train(toy.forever)


def evaluate_wider(folder):
    wider = toy.classifier(lambda x, mode: x @ toy.weight("hidden", [4, 7]))
    toy.estimator(folder, wider).evaluate(toy.once)


def train_on_records(folder, pattern):
    def input_fn(params):
        rows = tf.data.Dataset.list_files(pattern, False).flat_map(tf.data.TFRecordDataset)
        return rows.map(lambda row: (tf.reshape(tf.io.decode_raw(row, tf.float32), [1, 4]), [0]))

    toy.estimator(folder).train(input_fn)


def train_until_signalled_during_a_save(folder, step, go_ahead):
    """Steps on from the checkpoint of `step`, and gets SIGTERM once the file `go_ahead` exists."""

    class Signal(trainers.Announce):
        def after_steps(self, progress):
            if progress.global_step == step + 1:
                while not os.path.exists(go_ahead):
                    time.sleep(0.01)
                signal.raise_signal(signal.SIGTERM)
                print("signalled", flush=True)

    config = {"save_checkpoints_steps": step // 2, "keep_checkpoint_max": 1}
    estimator = trainers.with_dropout(folder, log_step_count_steps=1, **config)
    estimator.train(trainers.shuffled, [Signal()], max_steps=10**9)


def train_together_and_lose_the_bucket(folder):
    estimator = trainers.with_dropout(folder, 2).train(toy.forever, max_steps=2)
    estimator.train(toy.forever, max_steps=4)

    def ask():
        raise BucketUnavailableError("Only the chief asked.")

    estimator.workers.broadcast_from_chief(ask)


def read_after_a_change(path):
    """Asks for the size first, so that TensorFlow remembers one that is about to be wrong."""
    tf.io.gfile.stat(path)
    print("read", storage.read(path).decode())


def ask_everything(folder):
    """Prints what each question about a folder raises."""
    questions = [
        storage.names_in,
        storage.exists,
        storage.is_folder,
        storage.glob,
        storage.files_under,
        storage.read,
        storage.remove,
        checkpoints.latest_checkpoint,
        lease.claims_on,
        resume_state.prune,
        run_file.read,
        early_stopping.read_eval_metrics,
        files.entries,
        files.read,
        lambda path: next(tpu_trainer.checkpoints_iterator(path, timeout=0), None),
    ]
    for question in questions:
        try:
            print("answer:", question, question(folder))
        except Exception as error:
            print("answer:", type(error).__name__)
