"""Limits, shortages and CPU binding."""

import os

import pytest

from harness.paths import STAND_INS


def test_soft_limits_are_raised_to_the_hard_ones(ddprun):
    prefix = ["prlimit", "--nofile=64:900", "--memlock=0:65536"]
    assert ddprun.run("bash", "-c", "ulimit -Sn; ulimit -Sl", prefix=prefix).stdout == "900\n64\n"


def test_fewer_cpus_than_workers(ddprun):
    prefix = ["taskset", "--cpu-list", min(os.sched_getaffinity(0))]
    assert (
        "has only 1 CPU for 3 workers"
        in ddprun.run("--nproc-per-node", 3, "true", prefix=prefix).stderr
    )
    assert "CPU for" not in ddprun.run("true", prefix=prefix).stderr


@pytest.mark.parametrize(("size", "warns"), [("64m", True), ("1g", False)])
def test_a_tiny_dev_shm(ddprun, network, size, warns):
    (host,) = network.add("gpu01")
    host.run("mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", "/dev/shm")
    assert ("free in /dev/shm" in ddprun.run("true", prefix=host.enter).stderr) == warns


def test_numa_binding_puts_each_worker_beside_its_gpu(ddprun, network, tmp_path, need):
    cpus = sorted(os.sched_getaffinity(0))[:2]
    need(len(cpus) == 2, "needs two CPUs")
    for node, cpu in enumerate(cpus):
        (tmp_path / f"cpu/cpu{cpu}/node{node}").mkdir(parents=True)
        (tmp_path / f"pci/devices/0000:1{node}:00.0").mkdir(parents=True)
        (tmp_path / f"pci/devices/0000:1{node}:00.0/numa_node").write_text(f"{node}\n")
    (host,) = network.add("gpu01")
    host.run("mount", "--bind", tmp_path / "cpu", "/sys/devices/system/cpu")
    host.run("mount", "--bind", tmp_path / "pci", "/sys/bus/pci")

    env = {
        "LD_LIBRARY_PATH": STAND_INS,
        "STAND_IN_GPUS": "GPU-a,GPU-b,GPU-c",
        "CUDA_VISIBLE_DEVICES": "1,0,2",
    }
    worker = ["sh", "-c", "echo $RANK $(taskset -cp ${$} | cut -d: -f2)"]
    prefix = [*host.enter, "taskset", "--cpu-list", f"{cpus[0]},{cpus[1]}"]
    node = ddprun.run("--numa-binding", "node", *worker, prefix=prefix, env=env)
    assert sorted(node.stdout.splitlines()) == [
        f"0 {cpus[1]}",
        f"1 {cpus[0]}",
        f"2 {cpus[0]},{cpus[1]}",
    ]
    assert "leaves the workers on GPU 2 unbound" in node.stderr


def test_numa_binding_without_gpus_says_that_it_does_nothing(ddprun):
    assert "no GPU is assigned" in ddprun.run("--numa_binding=socket", "true").stderr
