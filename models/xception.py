"""`xception-cassava`: all of Xception, trained with Adamax on heavily augmented photographs."""

import keras
import tensorflow as tf

from tpu_trainer import ModeKeys, TPUEstimatorSpec
from tpu_trainer.input.augmentation import AffineCutout
from tpu_trainer.models import backbones, classification
from tpu_trainer.models.classification import Features, Params


def augmentation(params: Params) -> AffineCutout:
    return AffineCutout(shear_degrees=params.get("shear") or 0)


def model_fn(features: Features, labels: tf.Tensor, mode: str, params: Params) -> TPUEstimatorSpec:
    classification.use_precision(params)
    training = mode == ModeKeys.TRAIN
    backbone = backbones.build(params["backbone"], trainable=True)
    pooled = keras.layers.Dropout(0.2)(backbone(features["image"], training), training=training)
    logits = keras.layers.Dense(params["classes"], name="head")(pooled)

    if training:
        loss = classification.mean_loss(features, labels, logits)
        spec = classification.training_spec(loss, keras.optimizers.Adamax(params["learning_rate"]))
    else:
        spec = classification.inference_spec(mode, features, labels, logits)
    return spec._replace(scaffold_fn=backbone.scaffold)
