"""Pillow reads images for training, and TensorFlow in an export. They must agree."""

import random

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from support.images import encoded, noise
from tpu_trainer.input import decoding, framing

decode = tf.function(framing.decode, input_signature=[tf.TensorSpec([], tf.string)])


def with_orientation(kind, orientation, endian):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = endian, "A camera", orientation
    return encoded(noise(0, 16, 24), kind, exif=exif)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_every_exif_orientation(kind):
    for orientation in range(1, 9):
        for endian in "<>":
            content = with_orientation(kind, orientation, endian)
            expected = decoding.to_rgb(content, "")
            assert expected.shape[0] == (24 if orientation >= 5 else 16)
            np.testing.assert_array_equal(decode(content), expected)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *[(mode, "PNG") for mode in ("RGB", "L", "LA", "RGBA", "P", "1")],
        *[(mode, "JPEG") for mode in ("RGB", "L", "CMYK")],
        ("RGB", "BMP"),
        ("P", "GIF"),
    ],
)
def test_every_kind_of_pixel(mode, kind):
    content = encoded(Image.fromarray(noise(1, 16, 24)).convert(mode), kind)
    np.testing.assert_allclose(decode(content), decoding.to_rgb(content, "").astype(int), atol=1)


def test_damaged_exif_never_loses_the_image():
    whole, rng = with_orientation("JPEG", 6, "<"), random.Random(0)
    start = whole.index(b"II*") + 4
    for _ in range(100):
        content = bytearray(whole)
        for place in rng.sample(range(start, start + 34), 3):
            content[place] = rng.choice([0, 1, 255, rng.randrange(256)])
        assert sorted(decode(bytes(content)).shape) == [3, 16, 24]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_refused_from_its_header():
    content = encoded(Image.new("1", (10_000, 9_000)), "PNG")[:200]
    with pytest.raises(decoding.TooLargeError, match=r"at most 89,000,000 pixels; big\.png"):
        decoding.to_rgb(content, "big.png")
