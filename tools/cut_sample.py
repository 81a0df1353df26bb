"""Cuts the demo's sample from Fashion-MNIST: the first images of each class, unaltered.

apt-get install dataset-fashion-mnist
python tools/cut_sample.py /usr/share/datasets/fashion-mnist input/sample/fashion_mnist.npz
"""

import gzip
import pathlib
import sys

import numpy as np

SPLITS = {"train": ("train", 600), "test": ("t10k", 100)}  # File prefix, and images a class.


def read_idx(path: pathlib.Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main(source: str, destination: str) -> None:
    arrays = {}
    for split, (prefix, each) in SPLITS.items():
        images = read_idx(pathlib.Path(source, f"{prefix}-images-idx3-ubyte.gz"), 16)
        labels = read_idx(pathlib.Path(source, f"{prefix}-labels-idx1-ubyte.gz"), 8)
        chosen = np.sort([np.flatnonzero(labels == label)[:each] for label in range(10)], axis=None)
        arrays[f"{split}_images"] = images.reshape(-1, 28, 28)[chosen]
        arrays[f"{split}_labels"] = labels[chosen]
    np.savez_compressed(destination, **arrays)


if __name__ == "__main__":
    main(*sys.argv[1:])
