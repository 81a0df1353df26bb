"""The part of Fashion-MNIST that ships with the package. `tools/cut_sample.py` makes it."""

import functools
import importlib.resources

import numpy as np

from tpu_trainer.input.examples import Source, from_arrays

NAME = "fashion-mnist-sample"
_CLASS_NAMES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
    "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip


def open_sample() -> Source:
    resource = importlib.resources.files("tpu_trainer.input") / "sample" / "fashion_mnist.npz"
    with resource.open("rb") as file, np.load(file) as arrays:
        splits = {
            split: functools.partial(
                from_arrays, split, arrays[f"{split}_images"], arrays[f"{split}_labels"]
            )
            for split in ("train", "test")
        }
    return Source(NAME, "the bundled sample", _CLASS_NAMES, splits, is_shuffled=True)
