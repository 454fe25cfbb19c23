"""`train` beside PyTorch's DDP: the same model, batch, optimiser and two ranks."""

import os
import re
import statistics
import subprocess

from harness.paths import DDPRUN, PYTHON, ROOT

STEPS = 1175
PROGRAMS = {
    "train": ["train", "--steps"],
    "PyTorch DDP": [PYTHON, ROOT / "tests/benchmarks/torch_train.py"],
}
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT / "tests")}


def command(program, steps, *options):
    return [DDPRUN, "--device", "cpu", "--nproc-per-node", "2", *options, *program, str(steps)]


def samples_per_second(program, *options):
    run = subprocess.run(
        command(program, STEPS, *options),
        env=ENVIRONMENT,
        check=True,
        capture_output=True,
        text=True,
    )
    return float(re.search(r"(\d+) samples/s", run.stdout)[1])


def main():
    speeds = {name: [] for name in PROGRAMS}
    for _ in range(9):
        for name, program in PROGRAMS.items():
            speeds[name].append(samples_per_second(program))
    for name, each in speeds.items():
        print(
            f"{name}: {statistics.median(each):.0f} samples/s ({min(each):.0f} to {max(each):.0f})"
        )
    ours, theirs = map(statistics.median, speeds.values())
    print(f"train is {ours / theirs:.2f} times as fast")


if __name__ == "__main__":
    main()
