"""`revnet-38`, `revnet-110` and `revnet-164`: momentum, weight decay and step decay."""

import tensorflow as tf
import tensorflow.compat.v1 as v1

from tpu_trainer import ModeKeys, TPUEstimatorSpec
from tpu_trainer.input.augmentation import PadCropFlip
from tpu_trainer.models import classification
from tpu_trainer.models.classification import Features, Params
from tpu_trainer.models.defaults import Defaults, Images
from tpu_trainer.models.revnet.network import ARCHITECTURES, RevNet

LEARNING_RATE = 0.1
MOMENTUM = 0.9
WEIGHT_DECAY = 2e-4
RATE_CUTS = (0.5, 0.75)  # The fractions of training after which the rate falls tenfold.

params = {
    "config": "revnet-38",
    "learning_rate": LEARNING_RATE,
    "precision": "float32",
    "reversible": True,
}
defaults = Defaults(batch_size=100, tpu_batch_size=1024, train_steps=80_000)
images = Images(size=32, augments=True)


def augmentation(params: Params) -> PadCropFlip:
    return PadCropFlip(padding=2)


def model_fn(features: Features, labels: tf.Tensor, mode: str, params: Params) -> TPUEstimatorSpec:
    classification.use_precision(params)
    network = RevNet(
        ARCHITECTURES[params["config"]],
        params["classes"],
        params.get("reversible", True),
        standardize=True,
    )
    logits = network(features["image"], training=mode == ModeKeys.TRAIN)
    if mode != ModeKeys.TRAIN:
        return classification.inference_spec(mode, features, labels, logits)

    loss = classification.mean_loss(features, labels, logits) + weight_penalty(network)
    classification.log_accuracy(labels, logits)
    step = v1.train.get_global_step()
    rate = learning_rate(step, params["learning_rate"], params["train_steps"])
    return classification.training_spec(loss, v1.train.MomentumOptimizer(rate, MOMENTUM), rate)


def weight_penalty(network: RevNet) -> tf.Tensor:
    return WEIGHT_DECAY * tf.add_n([tf.nn.l2_loss(kernel) for kernel in network.kernels()])


def learning_rate(step: tf.Tensor, initial: float, train_steps: int) -> tf.Tensor:
    cuts = tf.constant([fraction * train_steps for fraction in RATE_CUTS])
    cuts_made = tf.reduce_sum(tf.cast(tf.cast(step, tf.float32) >= cuts, tf.float32))
    return initial * 0.1**cuts_made
