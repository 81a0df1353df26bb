"""`tf.contrib.image`'s projective transforms.

A transform is eight numbers, the first of a 3x3 matrix whose last is 1. It maps a point (x, y) of
the output to the point of the input from which it takes its colour.
"""

import functools
from typing import Any

import tensorflow as tf

from tpu_trainer.common.errors import UsageError


def transform(
    images: Any,
    transforms: Any,
    interpolation: str = "NEAREST",
    output_shape: Any = None,
    name: str | None = None,
) -> tf.Tensor:
    """Takes HW, HWC or NHWC images, and one transform or one for each. Fills with zeros."""
    batch, as_given = _as_batch(images)
    result = tf.raw_ops.ImageProjectiveTransformV3(
        images=batch,
        transforms=_rows(transforms, 8),
        output_shape=tf.shape(batch)[1:3] if output_shape is None else output_shape,
        fill_value=0.0,
        interpolation=interpolation.upper(),
        name=name,
    )
    if output_shape is None:
        result.set_shape(batch.shape)
    return result[as_given]


def rotate(
    images: Any, angles: Any, interpolation: str = "NEAREST", name: str | None = None
) -> tf.Tensor:
    """Anticlockwise, in radians, about the centre."""
    _, height, width, _ = tf.unstack(tf.shape(_as_batch(images)[0]))
    transforms = angles_to_projective_transforms(angles, height, width)
    return transform(images, transforms, interpolation, name=name)


def translate(
    images: Any, translations: Any, interpolation: str = "NEAREST", name: str | None = None
) -> tf.Tensor:
    """By [dx, dy]: to the right, and down."""
    transforms = translations_to_projective_transforms(translations)
    return transform(images, transforms, interpolation, name=name)


def angles_to_projective_transforms(
    angles: Any, image_height: Any, image_width: Any, name: str | None = None
) -> tf.Tensor:
    angles = _rows(angles, 1)
    cos, sin, zero = tf.cos(angles), tf.sin(angles), tf.zeros_like(angles)
    x, y = (
        (tf.reshape(tf.cast(size, tf.float32), [-1, 1]) - 1) / 2
        for size in (image_width, image_height)
    )
    # The offsets keep the centre, (x, y), where it is.
    columns = [cos, -sin, x - (cos * x - sin * y), sin, cos, y - (sin * x + cos * y), zero, zero]
    return tf.concat(columns, axis=1, name=name or "rotations")


def translations_to_projective_transforms(translations: Any, name: str | None = None) -> tf.Tensor:
    dx, dy = tf.unstack(_rows(translations, 2), axis=1)
    one, zero = tf.ones_like(dx), tf.zeros_like(dx)
    return tf.stack([one, zero, -dx, zero, one, -dy, zero, zero], 1, name or "translations")


def flat_transforms_to_matrices(transforms: Any) -> tf.Tensor:
    return tf.reshape(tf.pad(_rows(transforms, 8), [[0, 0], [0, 1]], constant_values=1), [-1, 3, 3])


def matrices_to_flat_transforms(transform_matrices: Any) -> tf.Tensor:
    entries = _rows(transform_matrices, 9)
    return entries[:, :8] / entries[:, 8:]


def compose_transforms(*transforms: Any) -> tf.Tensor:
    matrices = map(flat_transforms_to_matrices, transforms)
    return matrices_to_flat_transforms(functools.reduce(tf.matmul, matrices))


def _rows(values: Any, width: int) -> tf.Tensor:
    return tf.reshape(tf.cast(tf.convert_to_tensor(values), tf.float32), [-1, width])


def _as_batch(images: Any) -> tuple[tf.Tensor, tuple[Any, ...]]:
    """Returns NHWC images, and the index that takes a result back to the given layout."""
    images = tf.convert_to_tensor(images)
    layouts = {2: ((None, ..., None), (0, ..., 0)), 3: ((None,), (0,)), 4: ((...,), (...,))}
    if images.shape.rank not in layouts:
        raise UsageError(f"images must have a known rank of 2, 3 or 4; received {images.shape}.")
    expand, contract = layouts[images.shape.rank]
    return images[expand], contract
