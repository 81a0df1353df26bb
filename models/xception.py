"""`xception-cassava`: all of Xception, trained with Adamax on heavily augmented photographs."""

import keras
import tensorflow as tf

from tpu_trainer import ModeKeys, TPUEstimatorSpec
from tpu_trainer.input.augmentation import AffineCutout
from tpu_trainer.models import backbones, classification
from tpu_trainer.models.classification import Features, Params
from tpu_trainer.models.defaults import Defaults, Images

params = {"learning_rate": 1e-3, "precision": "float32", "backbone": "imagenet", "shear": 0.0}
defaults = Defaults(
    batch_size=16,
    batch_is_per_replica=True,
    epochs=10,
    early_stopping=True,
    evaluates_each_epoch=True,
)
images = Images(size=512, smallest_size=71, augments=True, architecture="xception")


def augmentation(params: Params) -> AffineCutout:
    return AffineCutout(shear_degrees=params.get("shear") or 0)


def model_fn(features: Features, labels: tf.Tensor, mode: str, params: Params) -> TPUEstimatorSpec:
    classification.use_precision(params)
    training = mode == ModeKeys.TRAIN
    backbone = backbones.build(params["backbone"], trainable=True)
    dropout = keras.layers.Dropout(0.2)
    head = keras.layers.Dense(params["classes"], name="head")

    if training:
        logits = head(dropout(backbone(features["image"], training=True), training=True))
        loss = classification.mean_loss(features, labels, logits)
        classification.log_accuracy(labels, logits)
        spec = classification.training_spec(loss, keras.optimizers.Adamax(params["learning_rate"]))
    else:
        logits = backbone.with_head(head)(features["image"])
        spec = classification.inference_spec(mode, features, labels, logits)
    return spec._replace(scaffold_fn=backbone.scaffold)
