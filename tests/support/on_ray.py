"""Programs that start Ray. Run them only where there is no network but loopback."""

import json
import os
import pathlib
import signal
import sys

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from support import toy
from tpu_trainer import ProgressHook, RunConfig, TFTrainer, cli


class DieOnce(ProgressHook):
    def __init__(self, folder):
        self._mark = folder / "died"

    def after_steps(self, progress):
        if progress.global_step > 4 and not RunConfig().is_chief and not self._mark.exists():
            self._mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)


def legacy(folder):
    estimator = toy.estimator(folder / "run2", shards=2, config={"save_checkpoints_steps": 4})
    estimator.train(toy.forever, [DieOnce(folder)], max_steps=12)
    print("scored", estimator.evaluate(toy.once)["global_step"])


def tune(folder):
    import ray
    from ray import tune

    def trial(config):
        flags = ["demo", "-n", "2", "--smoke-test", "--noreport", f"--model_dir={folder / 'demo'}"]
        assert cli.main([*flags, f"--learning_rate={config['rate']}"]) == 0

    ray.init("local", num_cpus=3, include_dashboard=False)
    settings = tune.RunConfig(storage_path=str(folder / "tune"), verbose=0)
    (result,) = tune.Tuner(trial, param_space={"rate": 0.01}, run_config=settings).fit()
    assert result.error is None, result.error
    (folder / "metrics.json").write_text(json.dumps(result.metrics, default=str))


def make_model(config):
    start = keras.initializers.Constant
    model = keras.Sequential(
        [
            keras.layers.Dense(3, "tanh", kernel_initializer=keras.initializers.GlorotUniform(1)),
            keras.layers.Dense(2, "softmax", kernel_initializer=start(0.1)),
        ]
    )
    model.compile(
        keras.optimizers.SGD(0.3, 0.9), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    return model


def make_tf_keras_model(config):
    start = tf_keras.initializers.Constant
    model = tf_keras.Sequential(
        [
            tf_keras.layers.Dense(3, "tanh", input_shape=[toy.X.shape[1]]),
            tf_keras.layers.Dense(2, "softmax", kernel_initializer=start(0.1)),
        ]
    )
    model.layers[0].set_weights([toy.X[:3].T, np.zeros(3)])
    optimizer = tf_keras.optimizers.legacy.RMSprop(lr=0.03, decay=0.1)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def make_data(config):
    rows = tf.data.Dataset.from_tensor_slices((toy.X, toy.Y)).batch(config["batch_size"])
    return rows, rows


def check_against_keras(folder, num_replicas, make_model=make_model, batch_size=15, kind=TFTrainer):
    config = {"batch_size": batch_size}  # Neither 15 nor the last batch divides evenly.
    model, (rows, _) = make_model(config), make_data(config)
    history = model.fit(rows, epochs=2, verbose=0, shuffle=False).history
    expected = {
        f"validation_{k}": v for k, v in model.evaluate(rows, verbose=0, return_dict=True).items()
    }
    with kind(make_model, make_data, config, num_replicas, model_dir=folder / "keras") as trainer:
        first = trainer.train()
        assert first.keys() == {"train_loss", "train_accuracy"}
        if num_replicas == 1 or isinstance(model, tf_keras.Model):
            np.testing.assert_allclose(first["train_accuracy"], history["accuracy"][0], 1e-5)
        saved = trainer.save(folder / "saved")
        trainer.train()
        trainer.train()
        trainer.restore(saved)
        trainer.train()
        scores = trainer.validate()
    assert scores.keys() == expected.keys()
    np.testing.assert_allclose([scores[k] for k in expected], list(expected.values()), 1e-4)
    for ours, theirs in zip(trainer.get_model().get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


def keras_on_two_workers(folder):
    check_against_keras(folder, 2)


def old_path_on_two_workers(folder):
    """For `tpu-trainer run`."""
    from ray.util.sgd.tf.tf_trainer import TFTrainer as trainer_class

    assert issubclass(trainer_class, TFTrainer)
    check_against_keras(folder, 2, make_tf_keras_model, 16, trainer_class)


if __name__ == "__main__":
    globals()[sys.argv[1]](pathlib.Path(sys.argv[2]))
