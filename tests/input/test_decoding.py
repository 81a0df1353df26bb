"""However images are batched for decoding, each gets the pixels that it would get alone."""

import io
import time

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tpu_trainer.common import tf_internals
from tpu_trainer.input import decoding
from tpu_trainer.input.examples import Example
from tpu_trainer.input.framing import Framing

BROKEN = 0, 70, 199


@pytest.fixture(scope="module")
def images():
    """Of many sizes. One chunk starts with a large one, and others have one inside."""
    rng = np.random.RandomState(0)
    sides = [(150, 170) if n in (5, 100, 128) else rng.randint(1, 20, 2) for n in range(330)]
    return [rng.randint(256, size=(*each, 3)).astype("uint8") for each in sides]


def examples_of(images):
    def example(number, image):
        file = io.BytesIO()
        Image.fromarray(image).save(file, "PNG")
        content = b"no image" if number in BROKEN else file.getvalue()
        return Example(f"{number}.png", 0, lambda: content)

    return [example(*each) for each in enumerate(images)]


@pytest.mark.parametrize("framing", [None, Framing(8), Framing(8, crop=0.8)])
def test_images_come_in_order_with_their_own_pixels(images, framing):
    decoded = decoding.decode_all(examples_of(images), framing)
    for number, (image, actual) in enumerate(zip(images, decoded, strict=True)):
        if number in BROKEN:
            assert isinstance(actual, OSError)
            continue
        with tf_internals.eager():
            expected = framing(tf.constant(image)) if framing else image
        np.testing.assert_array_equal(actual, expected)


def test_small_images_are_resized_many_to_a_call(images, monkeypatch):
    calls, framed = [], decoding._framed
    monkeypatch.setattr(decoding, "_framed", lambda *given: calls.append(1) or framed(*given))
    list(decoding.decode_all(examples_of(images)[192:], Framing(8)))
    assert len(calls) == 3


def test_an_early_exit_drops_what_is_queued(images):
    reads, contents = [], examples_of(images)[1].read()

    def read():
        reads.append(1)
        time.sleep(0.05)
        return contents

    decoded = decoding.decode_all(
        [*examples_of(images)[128 + 64 : 256], *[Example("slow.png", 0, read)] * 500], Framing(8)
    )
    next(decoded)
    decoded.close()
    assert len(reads) < 150  # Three batches of 64 were under way.
