"""Warm workers that nobody asked for."""

import contextlib
import os
import platform
import signal
from pathlib import Path

import pytest

from harness import cgroups
from harness.processes import Job, children_of, free_port, wait_until

RECVMSG = {"x86_64": "47", "aarch64": "212"}[platform.machine()]
# A cold worker has none of an optimiser's imports yet.
PROGRAM = """import os, sys, time
import torch

print("attempt", os.environ["DDPRUN_ATTEMPT"], os.getpid(), "torch._dynamo" in sys.modules)
while not os.path.exists("go"):
    time.sleep(0.02)
"""


def standbys_of(node, *workers):
    keepers_children = [pid for child in children_of(node.pid) for pid in children_of(child)]
    return [pid for pid in keepers_children if pid not in workers]


def wait_until_warm(node, *workers):
    """A standby is ready when it waits for the keeper's message."""

    def is_warm():
        with contextlib.suppress(OSError):
            calls = (
                Path(f"/proc/{pid}/syscall").read_text() for pid in standbys_of(node, *workers)
            )
            return any(each.split()[0] == RECVMSG for each in calls)

    wait_until(is_warm, "a standby")


def worker_in(attempt, node):
    ((pid, is_warm),) = node.wait_for(rf"^attempt {attempt} (\d+) (True|False)$")
    return int(pid), is_warm == "True"


def test_a_pytorch_job_restarts_warm_and_so_does_its_spare(ddprun):
    flags = ["--nnodes", 2, "--max-restarts", 1, "--rdzv-backend", "c10d"]
    flags += ["--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    script = ddprun.script("a.py", PROGRAM)
    first = ddprun.start(*flags, script)
    first.wait_for("nodes joined")
    lost = ddprun.start(*flags, "--preload", "off", script)
    pid, is_warm = worker_in(0, first)
    assert not is_warm
    spare = ddprun.start(*flags, script)
    wait_until_warm(first, pid)
    wait_until_warm(spare)
    assert not standbys_of(lost, worker_in(0, lost)[0])
    lost.signal(signal.SIGKILL)
    assert worker_in(1, first)[1] and worker_in(1, spare)[1]
    ddprun.go()
    Job([first, spare]).agreed(0)


@pytest.mark.full
def test_a_script_that_acts_before_its_import_restarts_cold_without_a_word(ddprun):
    script = ddprun.script("a.py", "import random; random.seed(1)\n" + PROGRAM)
    node = ddprun.start("--max-restarts", 1, script)
    pid, _ = worker_in(0, node)
    wait_until_warm(node, pid)
    os.kill(pid, signal.SIGKILL)
    assert not worker_in(1, node)[1]
    ddprun.go()
    assert node.wait() == 0 and "cold" not in node.stderr


@pytest.mark.full
def test_standbys_go_when_memory_gets_short(ddprun, need):
    parent = cgroups.own_cgroup("memory")
    need(parent, "needs root and cgroup v1, to limit memory")
    with cgroups.child_of(parent) as group:
        script = ddprun.script("a.py", PROGRAM)
        node = ddprun.start("--max-restarts", 1, script, prefix=cgroups.entering(group))
        pid, _ = worker_in(0, node)
        wait_until_warm(node, pid)
        used = int((group / "memory.usage_in_bytes").read_text())
        (group / "memory.limit_in_bytes").write_text(str(used + (100 << 20)))
        wait_until(lambda: not standbys_of(node, pid), "the standby to go")
        ddprun.go()
        assert node.wait() == 0
