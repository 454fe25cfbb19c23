"""How much of an unbroken job's speed is left under faults, beside torchrun and ft_launcher.

Two nodes and a spare run on test hosts. Every 30 s a worker is killed; every fourth time it is the
second node instead, which is started again 10 s later. The peers cannot outlive the first node.
torchrun has no spare, and its lost node is started again at once.
"""

import argparse
import contextlib
import math
import os
import random
import re
import signal
import statistics
import tempfile
import time
from pathlib import Path

from harness.hosts import Network
from harness.paths import DDPRUN, PYTHON, ROOT, TORCHRUN
from harness.processes import Launcher, children_of, has_exited

PROGRAM = Path(__file__).with_name("goodput_train.py")
BETWEEN_FAULTS, UNTIL_REPLACED, WARM_UP = 30, 10, 15
FT_LAUNCHER = [PYTHON, "-m", "nvidia_resiliency_ext.fault_tolerance.launcher"]
LAUNCHERS = {
    "ddprun": [DDPRUN, "--checkpoint-dir", "saved"],
    "torchrun": TORCHRUN,
    "ft_launcher": [*FT_LAUNCHER, "--ignore-missing-fault-tol-cfg"],
}
PEERS_VARIABLES = {
    # Without it, torchrun's workers find the last attempt's keys in the store.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1,
    "GLOO_SOCKET_IFNAME": "eth0",
    "PYTHONPATH": ROOT / "build/ft_launcher",
}


def family_of(pid):
    with contextlib.suppress(OSError):
        return [pid, *(each for child in children_of(pid) for each in family_of(child))]
    return []


class Run:
    def __init__(self, launcher, hosts, command, arguments):
        self.launcher, self.hosts = launcher, hosts
        flags = ["--nnodes", 2, "--nproc-per-node", 1, "--max-restarts", 1000, "--rdzv-id", "j"]
        flags += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"{hosts[0].name}:29500"]
        self.words = [*command, *flags, PROGRAM, *arguments]
        self.variables = {"OMP_NUM_THREADS": 1} | ({} if command[0] == DDPRUN else PEERS_VARIABLES)
        self.nodes = [self.start(host) for host in hosts[:2]]
        self.nodes[0].wait_for("^step 1 at")
        # After a failure, three torchruns keep taking two places from each other.
        self.has_spare = command is not TORCHRUN
        if self.has_spare:
            self.nodes.append(self.start(hosts[2]))
        time.sleep(WARM_UP)

    def start(self, host):
        return self.launcher.spawn([*host.enter, *self.words], env=self.variables)

    def found(self, pattern):
        text = "".join(node.stdout for node in self.launcher.nodes)
        return [tuple(map(float, each)) for each in re.findall(pattern, text, re.M)]

    def steps(self):
        return sorted(self.found(r"^step (\d+) at ([\d.]+)$"), key=lambda each: each[1])

    def workers(self):
        pids = [int(pid) for _, pid in self.found(r"^ready (\d+) (\d+)")]
        return [pid for pid in pids if not has_exited(pid, 0)]

    def lose_a_node(self):
        workers = set(self.workers())
        index = next(at for at in (1, 2) if workers & set(family_of(self.nodes[at].pid)))
        for pid in family_of(self.nodes[index].pid):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(UNTIL_REPLACED if self.has_spare else 0)
        self.nodes[index] = self.start(self.hosts[index])

    def measure(self, periods, has_faults):
        """Steps a second, and for each fault the seconds until a step and until a new step."""
        (first, began), faults = self.steps()[-1], []
        for period in range(periods):
            time.sleep(
                max(0, began + period * BETWEEN_FAULTS + random.uniform(1, 4) - time.monotonic())
            )
            if not has_faults:
                continue
            while len(self.workers()) < 2 and time.monotonic() < began + periods * BETWEEN_FAULTS:
                time.sleep(0.1)
            faults.append((period % 4 == 1, time.monotonic(), max(self.steps())[0]))
            if period % 4 == 1:
                self.lose_a_node()
            elif workers := self.workers():
                os.kill(random.choice(workers), signal.SIGKILL)
        time.sleep(max(0, began + periods * BETWEEN_FAULTS - time.monotonic()))
        speed = (max(self.steps())[0] - first) / (periods * BETWEEN_FAULTS)
        return speed, [(is_node, *self.losses(at, step)) for is_node, at, step in faults]

    def losses(self, fault_at, furthest):
        ready = [at for _, at in self.found(r"^ready (\d+) .* at ([\d.]+)$") if at > fault_at]
        running_at = max(sorted(ready)[:2], default=math.inf)
        later = (at for step, at in self.steps() if at > running_at and step >= furthest)
        return running_at - fault_at, next(later, math.inf) - running_at


@contextlib.contextmanager
def running(command, *arguments):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        network = Network(Path(folder))
        with contextlib.closing(network), Launcher(Path(folder)) as launcher:
            hosts = network.add("gpu1", "gpu2", "gpu3")
            for host in hosts:
                host.know_names(*(f"{each.address} {each.name}" for each in hosts))
            try:
                yield Run(launcher, hosts, command, arguments)
            finally:
                launcher.kill_survivors()


def best_interval():
    """Young's: the root of twice a save's cost times the time between faults, in steps."""
    with running([DDPRUN], 10) as run:
        cost = statistics.median(each for each, _ in run.found(r"^saved in ((\d+)\.\d+)$"))
    steps = round(math.sqrt(2 * cost * BETWEEN_FAULTS) / 0.1)
    print(f"torch.save takes {cost:.2f} s, so the peers save every {steps} steps")
    return steps


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--faults", type=int, default=8)
    parser.add_argument("--only", nargs="+", choices=LAUNCHERS, default=list(LAUNCHERS))
    options = parser.parse_args()
    random.seed(1)
    with running([DDPRUN], 10**9) as run:
        unbroken, _ = run.measure(1, has_faults=False)
    print(f"with no faults and no saving: {unbroken:.2f} steps/s")
    interval = best_interval() if options.only != ["ddprun"] else 0
    for name in options.only:
        with running(LAUNCHERS[name], *([] if name == "ddprun" else [interval])) as run:
            if name == "ddprun":
                speed, _ = run.measure(2, has_faults=False)
                print(
                    f"ddprun's snapshots cost {100 * (1 - speed / unbroken):.1f} % with no faults"
                )
            speed, faults = run.measure(options.faults, has_faults=True)
        print(f"{name}: {100 * speed / unbroken:.1f} % of the unbroken job's speed")
        for is_node, kind in ((False, "worker"), (True, "node")):
            if losses := [each[1:] for each in faults if each[0] == is_node]:
                back, redone = map(statistics.mean, zip(*losses, strict=True))
                print(f"  a lost {kind}: {back:.2f} s until all run, {redone:.2f} s to redo steps")


if __name__ == "__main__":
    main()
