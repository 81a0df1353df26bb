"""`resnet50-transfer`: a dense head on a pretrained network, frozen unless it is fine-tuned."""

import keras
import tensorflow as tf

from tpu_trainer import ModeKeys, TPUEstimatorSpec
from tpu_trainer.input.augmentation import ShiftFlip
from tpu_trainer.models import backbones, classification
from tpu_trainer.models.classification import Features, Params
from tpu_trainer.models.defaults import Defaults, Images

params = {
    "learning_rate": 1e-3,
    "precision": "float32",
    "backbone": "microsoft/resnet-50",
    "fine_tune": False,
}
defaults = Defaults(batch_size=64, batch_is_per_replica=True, epochs=10, evaluates_each_epoch=True)
images = Images(
    size=224,
    smallest_size=32,
    architecture="resnet50",
    fine_tuning_rate=0.002,
    least_frozen_steps=1000,
)


def augmentation(params: Params) -> ShiftFlip:
    return ShiftFlip(fraction=0.1)


def model_fn(features: Features, labels: tf.Tensor, mode: str, params: Params) -> TPUEstimatorSpec:
    """`features` has an `image`, or the `embedding` that the frozen backbone gave for it."""
    classification.use_precision(params)
    # Made even if it is not called, so that every checkpoint is the whole model.
    backbone = backbones.build(params["backbone"], trainable=params["fine_tune"])
    head = keras.layers.Dense(params["classes"], name="head")
    if "embedding" in features:
        logits = head(features["embedding"])
    else:
        # Small batches of new images would spoil its batch-norm statistics, so those stay.
        logits = backbone.with_head(head)(features["image"])

    if mode != ModeKeys.TRAIN:
        spec = classification.inference_spec(mode, features, labels, logits)
    else:
        rate = params["learning_rate"]
        optimizers = keras.optimizers
        optimizer = optimizers.SGD(rate, 0.9) if params["fine_tune"] else optimizers.Adam(rate)
        loss = classification.mean_loss(features, labels, logits)
        classification.log_accuracy(labels, logits)
        spec = classification.training_spec(loss, optimizer)
    return spec._replace(scaffold_fn=backbone.scaffold)
