"""Image decoding, cropping and resizing as TensorFlow ops, shared by training and exports."""

import dataclasses

import tensorflow as tf

_ORIENTATION_TAG = 0x0112
_MOST_EXIF_BYTES = 2**16 + 64


@dataclasses.dataclass(frozen=True)
class Framing:
    """Resizes an image, or a central crop of it, to a square of `size` pixels."""

    size: int
    crop: float | None = None  # The crop's side, as a fraction of the shorter side.

    def changes(self, shape: tuple[int, ...]) -> bool:
        return shape != (self.size, self.size, 3)

    def __call__(self, image: tf.Tensor) -> tf.Tensor:
        """Takes uint8 [height, width, 3]. An image that already has the size is unchanged."""
        lengths = tf.shape(image)[:2]
        if self.crop:
            side = tf.cast(
                tf.round(tf.cast(tf.reduce_min(lengths), tf.float32) * self.crop), "int32"
            )
            is_framed = tf.reduce_all(tf.equal(lengths, self.size))
            side = tf.where(is_framed, self.size, tf.maximum(side, 1))
            top, left = tf.unstack((lengths - side) // 2)
            image = image[top : top + side, left : left + side]
        resized = tf.image.resize(image, [self.size, self.size], antialias=True)
        return tf.ensure_shape(
            tf.saturate_cast(tf.round(resized), tf.uint8), [self.size, self.size, 3]
        )


def decode(content: tf.Tensor) -> tf.Tensor:
    """A JPEG, PNG, GIF, BMP or WebP file as upright RGB, with the pixels that Pillow gives."""
    is_jpeg = _starts_with(content, b"\xff\xd8\xff")

    def decode_other() -> tf.Tensor:
        # Only a PNG can be asked for three channels whatever it has.
        channels = tf.cond(
            _starts_with(content, b"\x89PNG"),
            lambda: tf.io.decode_png(content, 3),
            lambda: tf.io.decode_image(content, expand_animations=False),
        )
        return tf.gather(channels, tf.range(3) % tf.shape(channels)[2], axis=2)

    image = tf.cond(
        is_jpeg, lambda: tf.io.decode_jpeg(content, 3, dct_method="INTEGER_ACCURATE"), decode_other
    )
    image = tf.ensure_shape(image, [None, None, 3])
    orientation = _orientation(_exif_block(content, is_jpeg))
    return tf.cond(orientation > 1, lambda: _upright(image, orientation), lambda: image)


def _starts_with(content: tf.Tensor, start: bytes) -> tf.Tensor:
    return tf.equal(tf.strings.substr(content, 0, len(start)), start)


def _exif_block(content: tf.Tensor, is_jpeg: tf.Tensor) -> tf.Tensor:
    """What follows the marker of the file's EXIF data. It is empty if there is none."""
    is_png = _starts_with(content, b"\x89PNG")
    marker = tf.where(is_jpeg, b"Exif\0\0", tf.where(is_png, b"eXIf", b"EXIF"))
    searched = tf.where(is_jpeg, tf.strings.substr(content, 0, 2 * _MOST_EXIF_BYTES), content)
    pieces = tf.raw_ops.StringSplitV2(input=[searched], sep=marker, maxsplit=1).values
    after = tf.concat([pieces, [b"", b""]], 0)[1]
    length_field = tf.where(is_jpeg | is_png, 0, tf.minimum(4, tf.strings.length(after)))  # WebP's.
    return tf.strings.substr(after, length_field, _MOST_EXIF_BYTES)


def _orientation(block: tf.Tensor) -> tf.Tensor:
    """The EXIF orientation, from 1 to 8, from the block's first directory."""
    is_little_endian = _starts_with(block, b"II*\0")

    def look_up() -> tf.Tensor:
        data = tf.io.decode_raw(block, tf.uint8)

        def numbers(offsets: tf.Tensor, width: int) -> tf.Tensor:
            places = tf.minimum(offsets[:, None] + tf.range(width, dtype="int64"), size - 1)
            worth = 256 ** tf.range(width, dtype="int64")
            digits = tf.cast(tf.gather(data, places), "int64")
            return tf.reduce_sum(digits * tf.where(is_little_endian, worth, worth[::-1]), 1)

        size = tf.size(data, "int64")
        directory = numbers(tf.constant([4], "int64"), 4)
        entries = directory + 2 + 12 * tf.range(numbers(directory, 2)[0])
        values = numbers(entries + 8, 2)
        is_wanted = tf.equal(numbers(entries, 2), _ORIENTATION_TAG) & (values <= 8)
        return tf.reduce_max(tf.concat([values * tf.cast(is_wanted, "int64"), [1]], 0))

    has_exif = is_little_endian | _starts_with(block, b"MM\0*")
    return tf.cond(has_exif, look_up, lambda: tf.constant(1, "int64"))


def _upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def is_among(*values: int) -> tf.Tensor:
        return tf.reduce_any(tf.equal(orientation, values))

    turned = tf.cond(orientation >= 5, lambda: tf.transpose(image, [1, 0, 2]), lambda: image)
    mirrored = tf.cond(is_among(2, 3, 6, 7), lambda: turned[:, ::-1], lambda: turned)
    return tf.cond(is_among(3, 4, 7, 8), lambda: mirrored[::-1], lambda: mirrored)
