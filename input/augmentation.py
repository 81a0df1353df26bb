"""Changes made to training images. They are given their random numbers, and draw none."""

import dataclasses
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.uint8]  # [batch, height, width, 3]
Draws = NDArray[np.float32]  # [batch, draws], uniform in [0, 1)


class Augmentation(Protocol):
    draws: ClassVar[int]  # The random numbers needed for one image.

    def __call__(self, images: Images, draws: Draws) -> Images: ...


@dataclasses.dataclass(frozen=True)
class PadCropFlip:
    """Pads each side with black, crops back to size anywhere, and mirrors half of the images."""

    padding: int
    draws: ClassVar[int] = 3

    def __call__(self, images: Images, draws: Draws) -> Images:
        return _crop_and_flip(np.pad(images, _margins(self.padding)), self.padding, draws)


@dataclasses.dataclass(frozen=True)
class ShiftFlip:
    """Shifts by up to a fraction of the side, repeating the edge, and mirrors half the images."""

    fraction: float
    draws: ClassVar[int] = 3

    def __call__(self, images: Images, draws: Draws) -> Images:
        reach = round(self.fraction * images.shape[1])
        return _crop_and_flip(np.pad(images, _margins(reach), mode="edge"), reach, draws)


def _margins(width: int) -> list[tuple[int, int]]:
    return [(0, 0), (width, width), (width, width), (0, 0)]


def _crop_and_flip(padded: Images, margin: int, draws: Draws) -> Images:
    count, height, width, _ = padded.shape
    size = height - 2 * margin, width - 2 * margin, 3
    top, left = (draws[:, :2].astype(np.float64) * (2 * margin + 1)).astype(int).T
    windows = np.lib.stride_tricks.sliding_window_view(padded, size, axis=(1, 2, 3))
    crops: Images = windows[np.arange(count), top, left, 0]
    flipped = draws[:, 2] < 0.5
    crops[flipped] = crops[flipped, :, ::-1]
    return crops
