"""Decodes and resizes a split's images, once."""

import io
import os
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps
from tqdm import tqdm

from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger
from tpu_trainer.input.examples import Example, Pixels, Split

# What Pillow raises for a file that is cut short, is no image, or would fill the memory.
_UNDECODABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MOST_NAMED = 10


def load(examples: Sequence[Example], image_size: int) -> Split:
    """Holds the images in memory as RGB squares. Undecodable ones are named and left out."""
    _check_fits(len(examples), image_size)
    images = np.empty((len(examples), image_size, image_size, 3), np.uint8)
    labels: list[int] = []
    skipped = []
    for example in tqdm(examples, "Decoding", unit=" images", leave=False, disable=None, delay=1):
        try:
            images[len(labels)] = decode(example.read(), image_size)
        except _UNDECODABLE:
            skipped.append(example.name)
        else:
            labels.append(example.label)
    named = ", ".join(skipped[:_MOST_NAMED]) + ", ..." * (len(skipped) > _MOST_NAMED)
    if not labels:
        raise UsageError(f"Images must be {', '.join(_FORMATS)}; none could be decoded: {named}")
    if skipped:
        logger.warning("Skipped %d images that cannot be decoded: %s", len(skipped), named)
    return Split(images[: len(labels)], np.array(labels, np.int32))


def decode(content: bytes | Pixels, size: int) -> Pixels:
    image: Image.Image
    if isinstance(content, bytes):
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        ImageOps.exif_transpose(image, in_place=True)
    elif content.shape == (size, size, 3):
        return content
    else:
        image = Image.fromarray(content[..., 0] if content.shape[2:] == (1,) else content)
    if image.mode.startswith("I;16"):  # Pillow would clip these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


def _check_fits(count: int, size: int) -> None:
    needed = count * size * size * 3
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise UsageError(
            f"Decoded images must fit in the {memory / 2**30:.0f} GiB of memory; {count} at "
            f"{size} px need {needed / 2**30:.0f} GiB. Lower --image_size."
        )
