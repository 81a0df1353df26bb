"""TensorFlow cannot be pointed at a Cloud Storage emulator, so its `ram://` file system stands in.

Only gfile can reach it, so it has no locks or links, and here it refuses to rename as well.
"""

import signal
import uuid

import pytest
import tensorflow as tf

from support import toy, trainers
from tpu_trainer import TensorServingInputReceiver, evaluate_checkpoints


def receiver_fn():
    x = tf.compat.v1.placeholder(tf.float32, [None, 4])
    return TensorServingInputReceiver(x, x)


def test_a_run_is_interrupted_resumed_scored_and_exported(tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise AssertionError(f"An object store cannot rename {arguments}.")

    class Interrupt(tf.compat.v1.train.CheckpointSaverListener):
        def after_save(self, session, step):
            if step == 4:
                signal.raise_signal(signal.SIGINT)

    whole = trainers.with_dropout(tmp_path).train(trainers.shuffled, max_steps=9)
    monkeypatch.setattr(tf.io.gfile, "rename", refuse)
    folder = f"ram://bucket-{uuid.uuid4().hex}/run"
    estimator = trainers.with_dropout(folder, save_checkpoints_steps=4, keep_checkpoint_max=2)
    with pytest.raises(KeyboardInterrupt):
        estimator.train(trainers.shuffled, max_steps=9, saving_listeners=[Interrupt()])
    toy.assert_same_weights(estimator.train(trainers.shuffled, max_steps=9), whole, tolerance=0)
    assert len(tf.io.gfile.glob(f"{folder}/model.ckpt-*.index")) == 2

    scores = evaluate_checkpoints(estimator, toy.once, serving_input_receiver_fn=receiver_fn)
    assert scores["loss"] == pytest.approx(whole.evaluate(toy.once)["loss"])
    assert len(tf.io.gfile.glob(f"{folder}/export/best/*/saved_model.pb")) == 1
