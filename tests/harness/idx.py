"""Small data sets in MNIST's layout."""

import gzip
import struct

import numpy as np


def encode(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        + array.astype(np.uint8).tobytes()
    )


def write_dataset(directory, count=50, side=5, zipped=False):
    """Returns the training images and labels."""
    directory.mkdir(exist_ok=True)
    random = np.random.default_rng(0)
    for part in ("t10k", "train"):
        images = random.integers(0, 256, (count, side, side))
        labels = random.integers(0, 10, count)
        for name, array in (
            (f"{part}-images-idx3-ubyte", images),
            (f"{part}-labels-idx1-ubyte", labels),
        ):
            data = gzip.compress(encode(array)) if zipped else encode(array)
            (directory / (name + ".gz" * zipped)).write_bytes(data)
    return images, labels
