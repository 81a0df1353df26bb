"""RevNet's forward pass in Keras's own layers, so that its `.keras` file loads without our code."""

import math
from collections.abc import Sequence

import keras
from keras import KerasTensor, ops

from tpu_trainer.models.batch_norm import FusedBatchNorm
from tpu_trainer.models.revnet.units import Residual, Unit


def standardize(images: KerasTensor) -> KerasTensor:
    """As `tf.image.per_image_standardization` does."""
    axes = [1, 2, 3]
    least_deviation = 1 / math.sqrt(math.prod(images.shape[1:]))
    deviation = ops.maximum(ops.std(images, axes, keepdims=True), least_deviation)
    return (images - ops.mean(images, axes, keepdims=True)) / deviation


def apply_units(units: Sequence[Unit], inputs: KerasTensor) -> KerasTensor:
    """Splits the channels in two, runs copies of the built units, and joins the halves again."""
    x1, x2 = ops.split(ops.cast(inputs, "float32"), 2, axis=-1)
    for unit in units:
        x1 = _shortcut(unit, x1) + _residual(unit, unit.f, x2)
        x2 = _shortcut(unit, x2) + _residual(unit, unit.g, x1)
    return ops.concatenate([x1, x2], axis=-1)


def apply_copy(layer: keras.Layer, inputs: KerasTensor, prefix: str = "") -> KerasTensor:
    """Calls a copy of a built layer, with its weights."""
    kind = keras.layers.BatchNormalization if isinstance(layer, FusedBatchNorm) else type(layer)
    copy = kind.from_config(layer.get_config() | {"name": prefix + layer.name})
    outputs = copy(inputs)
    copy.set_weights(layer.get_weights())
    return outputs


def _residual(unit: Unit, branch: Residual, x: KerasTensor) -> KerasTensor:
    for layer in branch.steps:
        x = apply_copy(layer, x, f"{unit.name}_{branch.name}_")
    return ops.cast(x, "float32")


def _shortcut(unit: Unit, half: KerasTensor) -> KerasTensor:
    if unit.stride > 1:
        pool = keras.layers.AveragePooling2D(unit.stride, padding="same", dtype="float32")
        half = pool(half)
    if missing := unit.filters - half.shape[-1]:
        half = ops.pad(half, [[0, 0]] * 3 + [[missing // 2, missing - missing // 2]])
    return half
