"""`resnet50-transfer`: a dense head on a pretrained network, frozen unless it is fine-tuned."""

import keras
import tensorflow as tf

from tpu_trainer import ModeKeys, TPUEstimatorSpec
from tpu_trainer.input.augmentation import ShiftFlip
from tpu_trainer.models import backbones, classification
from tpu_trainer.models.classification import Features, Params


def augmentation(params: Params) -> ShiftFlip:
    return ShiftFlip(fraction=0.1)


def model_fn(features: Features, labels: tf.Tensor, mode: str, params: Params) -> TPUEstimatorSpec:
    """`features` has an `image`, or the `embedding` that the frozen backbone gave for it."""
    classification.use_precision(params)
    # Made even if it is not called, so that every checkpoint is the whole model.
    backbone = backbones.build(params["backbone"], trainable=params["fine_tune"])
    embedding = features.get("embedding")
    if embedding is None:
        # Small batches of new images would spoil its batch-norm statistics, so those stay.
        embedding = backbone(features["image"], training=False)
    logits = keras.layers.Dense(params["classes"], name="head")(embedding)

    if mode != ModeKeys.TRAIN:
        spec = classification.inference_spec(mode, features, labels, logits)
    else:
        rate = params["learning_rate"]
        optimizers = keras.optimizers
        optimizer = optimizers.SGD(rate, 0.9) if params["fine_tune"] else optimizers.Adam(rate)
        loss = classification.mean_loss(features, labels, logits)
        spec = classification.training_spec(loss, optimizer)
    return spec._replace(scaffold_fn=backbone.scaffold)
