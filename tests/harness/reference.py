"""`train`'s model in PyTorch, and the steps that `train` has recorded."""

import gzip
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from harness.paths import BUILT_WORKERS

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def accuracy(node):
    return float(re.fullmatch(r"test accuracy (\d\.\d{4})", node.stdout.splitlines()[-1])[1])


def fashion_mnist(part):
    """The images as rows of bytes, and the labels."""

    def read(name, header):
        data = gzip.decompress((FASHION_MNIST / f"{part}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header).copy()

    return read("images-idx3", 16).reshape(-1, 784), read("labels-idx1", 8).astype(np.int64)


def perceptron(widths=(784, 256, 128, 100, 10)):
    import torch

    layers = []
    for inputs, outputs in zip(widths, widths[1:]):
        layers += [torch.nn.Linear(inputs, outputs), torch.nn.ReLU()]
    return torch.nn.Sequential(*layers[:-1])


def record_steps(ddprun, data, ranks, steps, *settings, env=None):
    """Returns the folder of the records, and rank 0's of each step with the whole batch's loss."""
    out = ddprun.directory / f"out-{len(ddprun.nodes)}"
    out.mkdir()
    nodes = min(ranks, 2)
    words = [BUILT_WORKERS / "dump_gradients", data, out, ",".join(map(str, steps)), *settings]
    ddprun.job(*words, nodes=nodes, workers=ranks // nodes, env=env).agreed(0)
    records = []
    for step in steps:
        copies = [load_file(out / f"{step}.{rank}") for rank in range(ranks)]
        loss = sum(copy.pop("loss")[0] for copy in copies)
        assert all(np.array_equal(copy[name], copies[0][name]) for copy in copies for name in copy)
        records.append(
            {name: each.astype(np.float64) for name, each in copies[0].items()} | {"loss": loss}
        )
    return out, records
