"""Decodes and resizes examples. Any that cannot be decoded are skipped, counted and named."""

import concurrent.futures
import functools
import io
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps, features
from tqdm import tqdm

from tpu_trainer.common import tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.input.examples import Examples, Pixels
from tpu_trainer.input.framing import Framing
from tpu_trainer.input.record_files import Record

MOST_PIXELS = 89_000_000  # Pillow starts to warn just above this.
FORMATS: tuple[str, ...] = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
if "avif" in features.get_supported_modules():  # From Pillow 11.3.
    FORMATS += ("AVIF",)
HEIF_SUFFIXES = (".heic", ".heif", ".hif")  # Pillow cannot decode these.

# What Pillow raises for a file that is cut short, or is no image. The last is for AVIF.
_UNDECODABLE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError)
_MOST_NAMED = 10
_CHUNK = 64
_WORTH_A_THREAD_SECS = 0.001


class TooLargeError(UsageError):
    pass


def has_image_header(file: str | IO[bytes]) -> bool:
    try:
        Image.open(file, formats=FORMATS).close()
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        return True  # It is refused when it is read.
    except _UNDECODABLE:
        return False
    return True


def open_image(content: bytes, name: str) -> Image.Image:
    """Reads only the header, so that a huge image is refused at once."""
    try:
        image = Image.open(io.BytesIO(content), formats=FORMATS)
        size = f"{image.width:,} by {image.height:,}"
        if image.width * image.height <= MOST_PIXELS:
            return image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        size = "far larger"
    raise TooLargeError(
        f"An image may have at most {MOST_PIXELS:,} pixels; {name} is {size}. Shrink or remove it."
    )


def to_rgb(content: bytes | Pixels, name: str) -> Pixels:
    image: Image.Image
    if isinstance(content, bytes):
        image = open_image(content, name)
        ImageOps.exif_transpose(image, in_place=True)
    elif content.shape[2:] == (3,):
        return content
    else:
        image = Image.fromarray(content[..., 0] if content.shape[2:] == (1,) else content)
    if image.mode.startswith("I;16"):  # Pillow would clip these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def decode_all(examples: Examples, framing: Framing | None) -> Iterator[Pixels | Exception]:
    """Yields each image in order, or the error for it. Without `framing` it keeps its size."""
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        for start in range(0, len(examples), _CHUNK):
            chunk = list(examples[start : start + _CHUNK])
            # TFRecord files are read sequentially, so read them here and only decode in the
            # threads.
            readers = [
                each.read.now() if isinstance(each.read, Record) else each.read for each in chunk
            ]
            started = time.perf_counter()
            first = _decode(readers[0], chunk[0].name, framing)
            is_slow = time.perf_counter() - started > _WORTH_A_THREAD_SECS
            yield first
            names = [each.name for each in chunk[1:]]
            yield from (pool.map if is_slow else map)(
                _decode, readers[1:], names, itertools.repeat(framing)
            )


def usable(
    examples: Examples, framing: Framing | None, doing: str = "Decoding"
) -> Iterator[tuple[int, Pixels]]:
    """Each image that can be decoded, with its index. At the end it warns of the rest."""
    skipped = []
    with progress_bar(doing, len(examples)) as bar:
        for index, image in enumerate(decode_all(examples, framing)):
            bar.update()
            if isinstance(image, TooLargeError):
                raise image
            if isinstance(image, Exception):
                skipped.append(examples[index].name)
            else:
                yield index, image
    named = some_of(skipped, _MOST_NAMED)
    if any(name.lower().endswith(HEIF_SUFFIXES) for name in skipped):
        named += ". Convert HEIC files to JPEG."
    if skipped and len(skipped) == len(examples):
        raise UsageError(f"Images must be {', '.join(FORMATS)}; none could be decoded: {named}")
    if skipped:
        logger.warning("Skipped %d images that cannot be decoded: %s", len(skipped), named)


def progress_bar(doing: str, total: int) -> "tqdm[Any]":
    """Shown only on a terminal."""
    return tqdm(desc=doing, total=total, unit=" images", leave=False, disable=None, delay=1)


def _decode(
    read: Callable[[], bytes | Pixels], name: str, framing: Framing | None
) -> Pixels | Exception:
    try:
        image = to_rgb(read(), name)
    except TooLargeError as error:
        return error
    except UsageError:  # Its whole file is damaged.
        raise
    except _UNDECODABLE as error:
        return error
    if framing is None or not framing.changes(image.shape):
        return image
    with tf_internals.eager(), tf.device("CPU:0"):
        return np.asarray(_compiled(framing)(image))


@functools.cache
def _compiled(framing: Framing) -> Any:
    any_image = tf.TensorSpec([None, None, 3], tf.uint8)
    return tf.function(framing.__call__, autograph=False).get_concrete_function(any_image)
