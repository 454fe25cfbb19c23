"""From a worker's crash to the next attempt's first all-reduce, beside torchrun."""

import os
import random
import re
import signal
import statistics
import tempfile
import time
from pathlib import Path

from harness.paths import DDPRUN, TORCHRUN, WORKERS
from harness.processes import Launcher, free_port

NODES, PER_NODE, CRASHES = 2, 2, 9
# Time for standbys to get ready, and for a failure not to count as immediate.
PAUSE = 10.5
TORCH = [WORKERS / "torch_first_all_reduce.py"]
# It is ready as soon as it runs, so all that is left is the launcher's own share.
SHELL = ["--no-python", "sh", "-c", "echo ready $RANK ${$} at $(date +%s.%N); exec sleep 600"]
CASES = {
    "ddprun's own share": ([DDPRUN], SHELL, time.time),
    "ddprun --preload off": ([DDPRUN, "--preload", "off"], TORCH, time.monotonic),
    "ddprun": ([DDPRUN], TORCH, time.monotonic),
    "torchrun": (TORCHRUN, TORCH, time.monotonic),
}


def megabytes(launcher):
    """Of all the job's processes, counting shared pages once."""
    sums = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in launcher.survivors())
    return sum(int(re.search(r"Pss:\s+(\d+)", each)[1]) for each in sums) / 1000


def recoveries(launcher, command, program, clock):
    flags = ["--nnodes", NODES, "--nproc-per-node", PER_NODE, "--max-restarts", 100]
    flags += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    nodes = [launcher.spawn([*command, *flags, *program], env=env) for _ in range(NODES)]

    def workers_of(attempt):
        pattern = r"^ready \d+ (\d+) at ([\d.]+)"
        found = (node.wait_for(pattern, PER_NODE * (attempt + 1))[-PER_NODE:] for node in nodes)
        return [(int(pid), float(at)) for matches in found for pid, at in matches]

    workers = workers_of(0)
    for crash in range(CRASHES):
        time.sleep(PAUSE)
        if crash == 0:
            print(f"(the next job holds {megabytes(launcher):.0f} MB)")
        crashed_at = clock()
        os.kill(random.choice(workers)[0], signal.SIGKILL)
        workers = workers_of(crash + 1)
        yield 1000 * (max(at for _, at in workers) - crashed_at)


def main():
    random.seed(1)
    medians = {}
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as folder, Launcher(Path(folder)) as launcher:
            times = list(recoveries(launcher, *case))
        medians[name] = statistics.median(times)
        print(f"{name}: {medians[name]:.0f} ms ({min(times):.0f} to {max(times):.0f})", flush=True)
    for name in ("ddprun --preload off", "ddprun"):
        print(f"{name} is {medians['torchrun'] / medians[name]:.1f} times as fast as torchrun")


if __name__ == "__main__":
    main()
