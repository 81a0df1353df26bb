"""Stateless augmentations of a batch of training images: the caller supplies the randomness.

`images` is uint8 [batch, side, side, 3]. `draws` is float32 [batch, n]: each image's n random
numbers, uniform in [0, 1).
"""

import dataclasses
import math
from typing import ClassVar, Protocol

import tensorflow as tf


class Augmentation(Protocol):
    draws: ClassVar[int]  # The random numbers needed for one image.

    def __call__(self, images: tf.Tensor, draws: tf.Tensor) -> tf.Tensor: ...


@dataclasses.dataclass(frozen=True)
class PadCropFlip:
    """Zero padding, a random crop back to the original size, and a random horizontal flip."""

    padding: int
    draws: ClassVar[int] = 3

    def __call__(self, images: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        rows, columns = _shifted_places(images.shape[1], self.padding, draws)
        padded = tf.pad(images, [[0, 0], [self.padding] * 2, [self.padding] * 2, [0, 0]])
        return _pick(padded, rows + self.padding, columns + self.padding)


@dataclasses.dataclass(frozen=True)
class ShiftFlip:
    """A random shift of up to `fraction` of the side, with edge fill, and a horizontal flip."""

    fraction: float
    draws: ClassVar[int] = 3

    def __call__(self, images: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        side = images.shape[1]
        places = _shifted_places(side, round(self.fraction * side), draws)
        return _pick(images, *(tf.clip_by_value(each, 0, side - 1) for each in places))


@dataclasses.dataclass(frozen=True)
class AffineCutout:
    """A random rotation, shear, zoom and shift, followed by cutout.

    The four amounts are normally distributed, and the fields give their standard deviations.
    """

    rotation_degrees: float = 45
    zoom: float = 0.1
    shift_pixels: float = 20
    shear_degrees: float = 0
    cutout_chance: float = 0.75
    cutout_side: float = 0.1  # As a fraction of the image's side.
    squares: ClassVar[int] = 5
    draws: ClassVar[int] = 7 + 2 * squares

    def __call__(self, images: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
        side = images.shape[1]
        moved = tf.raw_ops.ImageProjectiveTransformV3(
            images=images,
            transforms=self.transforms(side, draws[:, :6]),
            output_shape=[side, side],
            fill_value=0.0,
            interpolation="BILINEAR",
            fill_mode="REFLECT",
        )
        is_blank = self._squares(side, draws[:, 7:]) & (draws[:, 6:7, None] < self.cutout_chance)
        return tf.ensure_shape(moved, images.shape) * tf.cast(~is_blank[..., None], tf.uint8)

    def transforms(self, side: int, draws: tf.Tensor) -> tf.Tensor:
        """For each image, the projective transform from output to input coordinates."""
        normal = tf.math.ndtri(tf.clip_by_value(draws, 1e-6, 1 - 1e-6))
        angle = normal[:, 0] * math.radians(self.rotation_degrees)
        slanted = angle + normal[:, 1] * math.radians(self.shear_degrees)
        wide, tall = tf.unstack(1 / tf.maximum(1 + normal[:, 2:4] * self.zoom, 0.1), axis=1)
        right, down = tf.unstack(normal[:, 4:6] * self.shift_pixels, axis=1)
        a, b = tf.cos(angle) * wide, -tf.sin(slanted) * tall
        c, d = tf.sin(angle) * wide, tf.cos(slanted) * tall
        centre, zero = (side - 1) / 2, tf.zeros_like(a)
        x, y = centre * (1 - a - b) + right, centre * (1 - c - d) + down
        return tf.stack([a, b, x, c, d, y, zero, zero], 1)

    def _squares(self, side: int, draws: tf.Tensor) -> tf.Tensor:
        length = max(1, round(self.cutout_side * side))
        starts = tf.floor(tf.reshape(draws, [-1, 2, self.squares, 1]) * (side - length + 1))
        within = tf.range(side, dtype=tf.float32) - starts
        rows, columns = tf.unstack(tf.cast((within >= 0) & (within < length), "float32"), axis=1)
        return tf.matmul(rows, columns, transpose_a=True) > 0


def _shifted_places(side: int, reach: int, draws: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The input row and column for each output row and column."""
    shifts = tf.cast(tf.cast(draws[:, :2], tf.float64) * (2 * reach + 1), tf.int32) - reach
    forwards = tf.range(side)
    across = tf.where(draws[:, 2:] < 0.5, forwards[::-1], forwards)
    return forwards + shifts[:, :1], across + shifts[:, 1:]


def _pick(images: tf.Tensor, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
    return tf.gather(tf.gather(images, rows, batch_dims=1), columns, axis=2, batch_dims=1)
