"""Small image data sets on disk."""

import numpy as np
from PIL import Image

COLORS = {"blue": (20, 20, 220), "red": (220, 20, 20)}


def write_folders(root, counts=(("train", 10), ("test", 3)), size=12):
    """Noisy squares of one colour, as `<split>/<colour>/<n>.png`."""
    random = np.random.default_rng(0)
    for split, count in counts:
        for name, color in COLORS.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = (color + random.integers(0, 30, (size, size, 3))).astype("uint8")
                Image.fromarray(pixels).save(root / split / name / f"{index}.png")
    return root
