"""Decodes and resizes examples. Any that cannot be decoded are skipped, counted and named."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import io
import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import tensorflow as tf
from PIL import Image, ImageOps, features
from tqdm import tqdm

from tpu_trainer.common import storage, tf_internals
from tpu_trainer.common.errors import UsageError
from tpu_trainer.common.log import logger, some_of
from tpu_trainer.input.examples import Example, Examples, Pixels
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
_MOST_SMALL_PIXELS = 128 * 128
_BATCHES_AHEAD = 3  # Pillow holds the GIL for most of a small image's time, so more gain nothing.

Decoded = list[Pixels | Exception]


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
    """Yields each image in order, or the error for it. Without `framing` it keeps its size.

    A large image, or one to download, gets a thread to itself. Small ones go to the threads in
    batches, since handing one over and calling TensorFlow for it take longer than decoding it.
    """
    pending: collections.deque[concurrent.futures.Future[Decoded]] = collections.deque()
    is_abandoned = threading.Event()

    def submit(some: Examples, *decoded: Pixels | Exception) -> None:
        wanted = itertools.takewhile(lambda _: not is_abandoned.is_set(), some)
        images = itertools.chain(decoded, map(_decode, wanted))
        pending.append(pool.submit(_frame_batch, images, framing))

    with (
        concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool,
        contextlib.ExitStack() as cleanup,
    ):
        cleanup.callback(is_abandoned.set)  # Or Ctrl-C would wait for all that is queued.
        for start in range(0, len(examples), _CHUNK):
            chunk = list(examples[start : start + _CHUNK])
            is_at_hand = isinstance(chunk[0].read, Record) or storage.is_local(chunk[0].name)
            first, *rest = map(_safe_for_threads, chunk)
            image = _decode(first)
            if is_at_hand and _is_small(image):
                submit(rest, image)
                most_pending = _BATCHES_AHEAD if framing else 0  # The rest may be large.
            else:
                submit([], image)
                for each in rest:
                    submit([each])
                most_pending = 0
            while len(pending) > most_pending:
                yield from pending.popleft().result()
        for batch in pending:
            yield from batch.result()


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
    return tqdm(desc=doing, total=total, unit=" images", leave=False, disable=None, delay=0.2)


def _safe_for_threads(example: Example) -> Example:
    """A TFRecord file is read sequentially, so its records are read here."""
    read = example.read
    return dataclasses.replace(example, read=read.now()) if isinstance(read, Record) else example


def _is_small(image: Pixels | Exception) -> bool:
    return isinstance(image, np.ndarray) and image.size <= 3 * _MOST_SMALL_PIXELS


def _decode(example: Example) -> Pixels | Exception:
    try:
        return to_rgb(example.read(), example.name)
    except TooLargeError as error:
        return error
    except UsageError:  # Its whole file is damaged.
        raise
    except _UNDECODABLE as error:
        return error


def _frame_batch(decoded: Iterable[Pixels | Exception], framing: Framing | None) -> Decoded:
    """A large image is resized as soon as it is decoded, so as not to be held."""
    images: Decoded = []
    small: dict[int, Pixels] = {}
    for image in decoded:
        if framing is None or isinstance(image, Exception) or not framing.changes(image.shape):
            images.append(image)
        elif _is_small(image):
            small[len(images)] = image
            images.append(image)
        else:
            images += _framed([image], framing)
    if framing and small:
        for index, image in zip(small, _framed(list(small.values()), framing), strict=True):
            images[index] = image
    return images


def _framed(images: Sequence[Pixels], framing: Framing) -> list[Pixels]:
    """Resizes images of any sizes in one call."""
    flat = [each.reshape(-1) for each in images]
    shapes = np.array([each.shape for each in images], np.int64)
    with tf_internals.eager(), tf.device("CPU:0"):
        return list(_compiled(framing)(np.concatenate(flat), shapes).numpy())


@functools.cache
def _compiled(framing: Framing) -> Any:
    def frame_all(values: tf.Tensor, shapes: tf.Tensor) -> tf.Tensor:
        def frame(place: tuple[tf.Tensor, tf.Tensor, tf.Tensor]) -> tf.Tensor:
            start, end, shape = place
            return framing(tf.reshape(values[start:end], [shape[0], shape[1], 3]))

        sizes = tf.reduce_prod(shapes, 1)
        places = tf.cumsum(sizes, exclusive=True), tf.cumsum(sizes), shapes
        return tf.map_fn(frame, places, fn_output_signature=tf.uint8, parallel_iterations=16)

    specs = tf.TensorSpec([None], tf.uint8), tf.TensorSpec([None, 3], tf.int64)
    return tf.function(frame_all, autograph=False).get_concrete_function(*specs)
