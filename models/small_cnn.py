"""`small-cnn`: the demo's network, small enough to train in seconds on a laptop."""

import keras
import tensorflow as tf
from keras import layers

from tpu_trainer import ModeKeys, TPUEstimatorSpec
from tpu_trainer.input.augmentation import ShiftFlip
from tpu_trainer.models import classification
from tpu_trainer.models.classification import Features, Params
from tpu_trainer.models.defaults import Defaults, Images

params = {"learning_rate": 3e-3, "precision": "float32"}
defaults = Defaults(batch_size=64, epochs=10)
images = Images(size=28, smallest_size=4)


def network(classes: int) -> keras.Model:
    return keras.Sequential(
        [
            layers.Rescaling(1 / 255),
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dense(classes),
        ],
        name="small_cnn",
    )


def augmentation(params: Params) -> ShiftFlip:
    return ShiftFlip(fraction=0.1)


def model_fn(features: Features, labels: tf.Tensor, mode: str, params: Params) -> TPUEstimatorSpec:
    classification.use_precision(params)
    logits = network(params["classes"])(tf.cast(features["image"], tf.float32))
    if mode != ModeKeys.TRAIN:
        return classification.inference_spec(mode, features, labels, logits)

    loss = classification.mean_loss(features, labels, logits)
    classification.log_accuracy(labels, logits)
    rate = keras.optimizers.schedules.CosineDecay(params["learning_rate"], params["train_steps"])
    return classification.training_spec(loss, keras.optimizers.Adam(rate))
