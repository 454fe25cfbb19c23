"""Repeats the fault matrix with a random culprit and timing, on busy cores, beside torchrun."""

import argparse
import collections
import contextlib
import dataclasses
import os
import random
import re
import signal
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from harness.paths import TORCHRUN, TRAIN, WORKERS
from harness.processes import Job, Launcher, free_port, has_exited

NODES, PER_NODE = 2, 2
# A launcher that is still there this long after the fault counts as hung.
HUNG = 20

SHELL = 'trap "exit 7" USR2; sleep 600 & echo "ready $RANK ${$}"; wait'
TRAINING = 'echo "ready $RANK ${$}"; exec "$0" --generated --epochs 1000'
SIGNALS = {"kill": signal.SIGKILL, "segfault": signal.SIGSEGV, "abort": signal.SIGABRT}
SIGNALS |= {"exit": signal.SIGUSR2, "agent-killed": signal.SIGKILL, "stop": signal.SIGTERM}
KINDS = {"raise": "exception", "slow-finally": "exception", "exit": "exit", "leave": "early_exit"}
KINDS |= {"agent-killed": "node_lost", "stop": "stopped"}
CRASHES = ["kill", "segfault", "abort"]
FAULTS = {
    "shell": [*CRASHES, "exit", "agent-killed", "stop"],
    "train": [*CRASHES, "agent-killed", "stop"],
    "torch": [*CRASHES, "exit", "raise", "slow-finally", "leave"],
}


@dataclasses.dataclass
class Trial:
    worker: str
    fault: str
    culprit: int
    delay: float

    @property
    def node(self):
        return self.culprit // PER_NODE

    def program(self):
        if self.worker == "torch":
            fault = f"{self.culprit}:{self.fault}"
            return [WORKERS / "torch_faults.py", fault, "--after", self.delay]
        script = [SHELL] if self.worker == "shell" else [TRAINING, TRAIN]
        return ["--no-python", "bash", "-c", *script]

    def strike(self, job):
        """Returns when the fault happened."""
        pids = job.ready(PER_NODE)
        if self.worker == "torch":
            return float(*job[self.node].wait_for(r"fault at ([\d.]+)"))
        if self.worker == "train":
            job[0].wait_for("^epoch ")
        time.sleep(self.delay)
        hits_agent = self.fault in ("agent-killed", "stop")
        now = time.monotonic()
        os.kill(job[self.node].pid if hits_agent else pids[self.culprit], SIGNALS[self.fault])
        return now


@dataclasses.dataclass
class Result:
    trial: Trial
    right: bool
    seconds: float  # infinite if it hung
    orphans: int


def start_torchrun(launcher, trial):
    flags = ["--nnodes", NODES, "--nproc-per-node", PER_NODE, "--master-port", free_port()]
    commands = ([*TORCHRUN, *flags, "--node-rank", n, *trial.program()] for n in range(NODES))
    return Job([launcher.spawn(command) for command in commands])


def ddprun_is_right(job, trial):
    witnesses = [n for n in job.nodes if trial.fault != "agent-killed" or n is not job[trial.node]]
    rank = None if trial.fault in ("agent-killed", "stop") else trial.culprit
    expected = (KINDS.get(trial.fault, "signal"), rank, trial.node, [])
    return all(
        (report["cause"]["kind"], report["cause"]["rank"], report["cause"]["node_rank"])
        + (report["other_causes"],)
        == expected
        for report in (node.report for node in witnesses)
    )


def torchrun_is_right(job, trial):
    pattern = r"Root Cause.*?rank +: (\d+)"
    blamed = [re.findall(pattern, node.stderr, re.DOTALL) for node in job.nodes]
    return blamed == [[str(trial.culprit)]] * NODES


def run(trial, peer):
    with tempfile.TemporaryDirectory() as directory, Launcher(Path(directory)) as launcher:
        job = start_torchrun(launcher, trial) if peer else launcher.job(*trial.program())
        began = trial.strike(job)
        ended = all(has_exited(node.pid, began + HUNG - time.monotonic()) for node in job.nodes)
        seconds = time.monotonic() - began if ended else float("inf")
        orphans = len(launcher.kill_survivors()) if ended else 0
        launcher.kill_survivors()
        for node in job.nodes:
            node.wait()
        right = ended and (torchrun_is_right if peer else ddprun_is_right)(job, trial)
        if not peer and (orphans or not right):
            print(f"WRONG, with {orphans} orphans: {trial}{job}", flush=True)
        return Result(trial, right, seconds, orphans)


@contextlib.contextmanager
def busy_cores():
    spin = ["sh", "-c", 'while kill -0 "$PPID"; do :; done']
    spinners = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def summarise(name, results):
    """One row of the table. Returns the median time from a crash to the last process gone."""
    times = [each.seconds for each in results if each.trial.fault in CRASHES]
    median = statistics.median(times) if times else float("nan")
    right = sum(each.right for each in results)
    hung = sum(each.seconds == float("inf") for each in results)
    orphans = sum(each.orphans for each in results)
    cells = [name, len(results), right, hung, orphans, len(times), f"{median * 1000:.0f} ms"]
    print("|", " | ".join(map(str, cells)), "|")
    return median


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=80, help="for each kind of worker")
    parser.add_argument("--peer-runs", type=int, default=14, help="of PyTorch under torchrun")
    parser.add_argument("--workers", nargs="+", choices=FAULTS, default=list(FAULTS))
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    dice = random.Random(options.seed)

    def trials(worker, count):
        for number in range(count):
            fault = FAULTS[worker][number % len(FAULTS[worker])]
            yield Trial(worker, fault, dice.randrange(NODES * PER_NODE), dice.uniform(0, 0.5))

    results = collections.defaultdict(list)
    with busy_cores():
        for worker in options.workers:
            results[worker] = [run(trial, peer=False) for trial in trials(worker, options.runs)]
        peer = [run(trial, peer=True) for trial in trials("torch", options.peer_runs)]

    print("| Launcher and workers | Runs | Right | Hung | Orphans | Crashes | Crash to gone |")
    medians = {name: summarise(f"ddprun, {name}", rows) for name, rows in results.items()}
    summarise("ddprun, all", [row for rows in results.values() for row in rows])
    if peer and "torch" in medians:
        ratio = summarise("torchrun, torch", peer) / medians["torch"]
        print(f"torchrun takes {ratio:.1f} times as long after a crash")


if __name__ == "__main__":
    main()
