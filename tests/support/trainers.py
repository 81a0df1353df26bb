"""Programs for the reliability tests to interrupt."""

import os
import resource
import signal
import time

import tensorflow.compat.v1 as tf

from support import toy
from tpu_trainer import ProgressHook
from tpu_trainer.estimator.sidecar.best_checkpoint import BestCheckpoint


def shuffled(params):
    rows = tf.data.Dataset.from_tensor_slices((toy.X, toy.Y)).shuffle(20, seed=1).repeat()
    return rows.batch(params["batch_size"], drop_remainder=True).prefetch(3)


def from_generator(params, stall_after=None):
    def batches():
        for number in range(10**9):
            if number == stall_after:
                print("stalled", flush=True)
                time.sleep(3600)
            yield toy.X[number % 48 :][:16], toy.Y[number % 48 :][:16]

    return tf.data.Dataset.from_generator(batches, (tf.float32, tf.int32), ([16, 4], [16]))


def with_dropout(folder, shards=None, **config):
    def net(features, mode):
        return toy.mlp(tf.nn.dropout(features, rate=0.2 * (mode == "train")), mode)

    config = {"tf_random_seed": 3, **config}
    return toy.estimator(folder, toy.classifier(net), shards=shards, loop=10**9, config=config)


class Announce(ProgressHook):
    def after_steps(self, progress):
        print(f"reached {progress.global_step}", flush=True)


def train(folder, input_fn=shuffled, max_steps=10**9, shards=None, **config):
    with_dropout(folder, shards, **config).train(input_fn, [Announce()], max_steps=max_steps)


def train_until_killed_while_saving(folder, in_function):
    """Dies just after the third checkpoint's call of a function in `checkpoints`."""
    from tpu_trainer.checkpoints import resume_state, snapshot, state_file

    module_name, name = in_function.split(".")
    module = {"state_file": state_file, "resume_state": resume_state, "snapshot": snapshot}[
        module_name
    ]
    function = getattr(module, name)

    def call_and_die(*arguments):
        function(*arguments)
        if os.path.exists(f"{folder}/.saving-model.ckpt-10"):
            os.kill(os.getpid(), signal.SIGKILL)

    setattr(module, name, call_and_die)
    train(folder, save_checkpoints_steps=5, keep_checkpoint_max=2)


def train_until_the_disk_is_full(folder):
    class FillDisk(tf.train.CheckpointSaverListener):
        def after_save(self, session, step):
            if step == 5:  # The kernel now refuses to let any file grow past this.
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    estimator = with_dropout(folder, save_checkpoints_steps=5)
    estimator.train(shuffled, max_steps=20, saving_listeners=[FillDisk()])


def die_while_scoring(folder):
    with BestCheckpoint(str(folder / "best"), "loss", False).staging(str(folder / "model.ckpt-4")):
        signal.raise_signal(signal.SIGKILL)
