"""`cifar-cnn`: four convolutions with dropout, trained with RMSprop."""

import keras
import tensorflow as tf
from keras import layers

from tpu_trainer import ModeKeys, TPUEstimatorSpec
from tpu_trainer.input.augmentation import ShiftFlip
from tpu_trainer.models import classification
from tpu_trainer.models.classification import Features, Params
from tpu_trainer.models.defaults import Defaults, Images

params = {"learning_rate": 1e-3, "precision": "float32"}
defaults = Defaults(batch_size=32, epochs=25)
images = Images(size=32, smallest_size=10)

_RATE_DECAY = 1e-6


def network(classes: int) -> keras.Model:
    return keras.Sequential(
        [
            layers.Rescaling(1 / 255),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.Conv2D(32, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Dropout(0.25),
            layers.Conv2D(64, 3, padding="same", activation="relu"),
            layers.Conv2D(64, 3, activation="relu"),
            layers.MaxPooling2D(),
            layers.Dropout(0.25),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dropout(0.5),
            layers.Dense(classes),
        ],
        name="cifar_cnn",
    )


def augmentation(params: Params) -> ShiftFlip:
    return ShiftFlip(fraction=0.1)


def model_fn(features: Features, labels: tf.Tensor, mode: str, params: Params) -> TPUEstimatorSpec:
    classification.use_precision(params)
    pixels = tf.cast(features["image"], tf.float32)
    logits = network(params["classes"])(pixels, training=mode == ModeKeys.TRAIN)
    if mode != ModeKeys.TRAIN:
        return classification.inference_spec(mode, features, labels, logits)

    loss = classification.mean_loss(features, labels, logits)
    classification.log_accuracy(labels, logits)
    rate = keras.optimizers.schedules.InverseTimeDecay(params["learning_rate"], 1, _RATE_DECAY)
    return classification.training_spec(loss, keras.optimizers.RMSprop(rate))
