"""What a launch costs beside torchrun, and what the Python hook adds to a worker."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from harness.paths import DDPRUN, PYTHON, TORCHRUN


def medians(runs, *commands):
    """Takes the commands in turn, so that they meet the same noise."""
    times = [[] for _ in commands]
    for _ in range(runs):
        for command, seconds in zip(commands, times):
            began = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            seconds.append(time.perf_counter() - began)
    return [statistics.median(seconds) * 1000 for seconds in times]


def main():
    job = ["--nproc-per-node", "4", "--no-python", "true"]
    ours, theirs = medians(15, [DDPRUN, *job], [*TORCHRUN, *job])
    print(f"4 workers that do nothing: ddprun {ours:.1f} ms, torchrun {theirs:.0f} ms")
    print(f"torchrun takes {theirs / ours:.0f} times as long")

    with tempfile.TemporaryDirectory() as directory:
        # Where the hook's folder is read-only, Python compiles it at every start.
        uncached = ["-B", "-X", f"pycache_prefix={Path(directory)}"]
        for name, flags in (("cached", []), ("not cached", uncached)):
            worker = [PYTHON, *flags, "-c", "pass"]
            hooked, plain = medians(200, [DDPRUN, *worker], [DDPRUN, "--no-python-hook", *worker])
            print(f"the hook adds {hooked - plain:.1f} ms to {plain:.1f} ms, bytecode {name}")


if __name__ == "__main__":
    main()
