"""Through random kills of workers and of any node, training ends as an unbroken run does."""

import json
import os
import random
import re
import signal

import pytest

from harness.paths import WORKERS
from harness.processes import Job, children_of, wait_until

PLAIN, TRAINERS = WORKERS / "torch_snapshots.py", WORKERS / "trainer_snapshots.py"
PROGRAMS = {
    "ddp": [PLAIN, "--epochs", 6],
    "fsdp": [PLAIN, "--epochs", 6, "--kind", "fsdp"],
    "lightning": [TRAINERS, "lightning.pytorch", "--set", "max_epochs=12"],
    "trainer": [TRAINERS, "transformers", "--set", "num_train_epochs=12"],
}


def told(nodes, key):
    lines = (line for node in nodes for line in re.findall(r"^\{.*\}$", node.stdout, re.M))
    return {line for line in lines if key in json.loads(line)}


def through_faults(ddprun, network, program, dice, let_it_train):
    """Three nodes and a spare, after kills of the first node, another node and a worker."""
    hosts = network.add("gpu1", "gpu2", "gpu3", "gpu4")
    flags = [
        "--nnodes",
        3,
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        f"{hosts[0].address}:29400",
    ]
    flags += ["--max-restarts", 9, "--preload", "off"]

    def start(index):
        # No two nodes share a disk.
        folder = ["--checkpoint-dir", f"disk{len(ddprun.nodes)}"]
        node = ddprun.start(*flags, *folder, *program, prefix=hosts[index].enter)
        node.wait_for("nodes joined|starts rank|spare")
        return node

    def workers():
        keepers = [(at, pid) for at, node in enumerate(nodes) for pid in children_of(node.pid)]
        return {at: pid for at, keeper in keepers for pid in children_of(keeper)}

    nodes = [start(index) for index in range(4)]
    for fault in ["first node", *dice.sample(["worker", "node"], 2)]:
        let_it_train(Job(nodes))
        index = 0 if fault == "first node" else dice.choice(list(workers()))
        if fault == "worker":
            os.kill(workers()[index], signal.SIGKILL)
        else:
            nodes[index].signal(signal.SIGKILL)
            nodes[index].wait()
            nodes[index] = start(index)
    return nodes


@pytest.mark.full
@pytest.mark.usefixtures("long_run")
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_same_weights_and_samples(ddprun, network, name):
    dice = random.Random(name)
    # Else a node with one rank would use more threads, which round otherwise.
    ddprun.environment["OMP_NUM_THREADS"] = "1"
    unbroken = ddprun.run("--nproc-per-node", 3, *PROGRAMS[name])

    def steps():
        return len(told(ddprun.nodes[1:], "samples")) // 3

    def let_it_train(job):
        goal = steps() + dice.randint(6, 12)
        wait_until(lambda: steps() >= goal, job)

    nodes = through_faults(ddprun, network, PROGRAMS[name], dice, let_it_train)
    assert Job(nodes).agreed(0)["attempts"] >= 4
    assert any("from a copy on another node" in node.stderr for node in nodes)
    assert told(nodes, "ended") == told([unbroken], "ended")
    # A killed node takes its last lines with it.
    assert told(ddprun.nodes[1:], "samples") <= told([unbroken], "samples")


@pytest.mark.full
@pytest.mark.usefixtures("long_run")
@pytest.mark.parametrize("seed", range(3))
def test_train_comes_to_the_same_weights(ddprun, network, seed):
    """Its weights and Adam's averages depend on every batch and on their order."""
    ddprun.environment["OMP_NUM_THREADS"] = "1"
    train = ["train", "--generated", "--hidden", 8, "--batch-size", 768, "--schedule", "constant"]
    generations = [0]

    def newest():
        sealed = ddprun.directory.glob("disk*/step-*/sealed")
        return max((int(each.parent.name.split("-")[2]) for each in sealed), default=0)

    def let_it_train(job):
        wait_until(lambda: newest() > generations[-1], job)
        generations.append(newest())

    def arrays(pattern):
        parts = [each.read_bytes() for each in ddprun.directory.glob(f"{pattern}/*.distcp")]
        return {each for each in parts if len(each) > 1000}

    endless = [*train, "--steps", 10**9]
    job = Job(through_faults(ddprun, network, endless, random.Random(seed), let_it_train))
    let_it_train(job)
    job[0].signal(signal.SIGHUP)
    assert job.agreed(129)["attempts"] >= 4
    errors = "".join(node.stderr for node in job.nodes)
    assert "from a copy on another node" in errors and "starts at step 0" not in errors
    step = max(map(int, re.findall(r"the snapshot of step (\d+) is in", errors)))
    ddprun.run("--nproc-per-node", 3, "--checkpoint-dir", "unbroken", *train, "--steps", step)
    (expected,) = arrays(f"unbroken/step-{step}-*")
    assert arrays(f"disk*/step-{step}-*") == {expected}
