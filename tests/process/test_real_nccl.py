"""PyTorch's faults and stalls on the real NCCL, with every rank on one real GPU."""

import os
import signal

import pytest

from harness.gpus import ON_SHARED_GPU, shared_gpu
from harness.paths import PYTHON, WORKERS

FAULTS = [*ON_SHARED_GPU, PYTHON, "-u", WORKERS / "torch_faults.py", "--cuda"]
STALLS = [*ON_SHARED_GPU, PYTHON, "-u", WORKERS / "torch_stalls.py", "--cuda"]
# Ranks that take turns on one GPU need seconds to connect.
END_SOON = ["--stall-timeout", 10, "--teardown-timeout", 2]


@pytest.fixture
def job(ddprun, real_gpu, torch_with_cuda):
    # PyTorch's watchdog sleeps four times this long before it ends a rank.
    variables = shared_gpu(real_gpu) | {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 500}
    return lambda *words, env=None, nodes=2, workers=1: ddprun.job(
        *words, nodes=nodes, workers=workers, env=variables | (env or {})
    )


@pytest.mark.parametrize(
    ("fault", "rank", "exit_code", "kind", "text"),
    [
        ("raise", 0, 1, "exception", 'raise ValueError("bad batch 17")'),
        ("slow-finally", 1, 1, "exception", "ValueError: bad batch 17"),
        ("segfault", 1, 139, "signal", "in go_wrong"),
        ("kill", 0, 137, "signal", "was killed by SIGKILL"),
        ("exit", 1, 3, "exit", "giving up on this shard"),
        ("leave", 0, 1, "early_exit", "still needed it"),
        ("leave", 1, 1, "early_exit", "still needed it"),
        ("gpu-memory", 1, 1, "exception", "advice: use less GPU memory"),
        ("gpu-ordinal", 1, 1, "exception", "select device LOCAL_RANK"),
        ("gpu-assert", 1, 1, "exception", "advice: usually an index out of range"),
    ],
)
def test_one_fault(job, fault, rank, exit_code, kind, text):
    nodes = job("--teardown-timeout", 5, *FAULTS, f"{rank}:{fault}")
    assert nodes.agreed(exit_code, kind=kind, rank=rank)["other_causes"] == []
    assert text in nodes[0].verdict


def test_without_the_hook_the_verdict_comes_from_stderr(job):
    nodes = job("--no-python-hook", *FAULTS, "1:raise")
    nodes.agreed(1, kind="exception", rank=1, summary="ValueError: bad batch 17")


def test_two_ranks_that_select_one_gpu(job):
    nodes = job(*ON_SHARED_GPU, "env", "-u", "NCCL_HOSTID", *FAULTS[len(ON_SHARED_GPU) :])
    assert "two ranks selected one GPU" in nodes.agreed(1, kind="exception")["cause"]["advice"]


def test_an_interface_that_nccl_cannot_find(job):
    nodes = job(*ON_SHARED_GPU, "env", "NCCL_SOCKET_IFNAME=none", *FAULTS[len(ON_SHARED_GPU) :])
    assert "NCCL_SOCKET_IFNAME" in nodes.agreed(1, kind="exception")["cause"]["advice"]


@pytest.mark.parametrize(
    ("scenario", "rank", "kind", "text"),
    [
        ("sleep", 1, "stall", "has not entered all_reduce #"),
        ("gil", 1, "stall", "in hold_up"),
        ("late", 1, "stall", "is sleeping"),
        ("unconnected", 0, "stall", "is sleeping"),
        ("unconnected", 1, "stall", "is sleeping"),
        ("receive", 1, "stall", "has not entered recv"),
        ("kernel", 1, "stall", "rank 1"),
        ("short", 0, "mismatch", "entered barrier, but rank 1 entered all_reduce"),
    ],
)
def test_a_rank_that_holds_the_others_up(job, scenario, rank, kind, text):
    nodes = job(*END_SOON, *STALLS, scenario, rank)
    nodes.agreed(124, kind=kind, rank=rank)
    assert text in nodes[0].verdict


def test_mismatched_collectives_show_both_sides(job):
    nodes = job(*END_SOON, *STALLS, "broadcast", 2, nodes=1, workers=3)
    summary = nodes.agreed(124, kind="mismatch", rank=2)["cause"]["summary"]
    assert "broadcast (7 x float32), but ranks 0-1 entered all_reduce (10 x float32)" in summary


def test_a_stopped_rank(job):
    nodes = job(*END_SOON, *STALLS, "forever", 0)
    os.kill(nodes.ready(1)[0], signal.SIGSTOP)
    assert "is stopped" in nodes.agreed(124, kind="stall", rank=0)["cause"]["summary"]


def test_without_a_flight_recorder_the_counts_are_enough(job):
    nodes = job(*END_SOON, *STALLS, "sleep", 0, env={"TORCH_FR_BUFFER_SIZE": 0})
    nodes.agreed(124, kind="stall", rank=0)


def test_without_the_hook_nccls_own_counts_name_the_rank(job):
    nodes = job("--no-python-hook", *END_SOON, *STALLS, "sleep", 1)
    assert "AllReduce" in nodes.agreed(124, kind="stall", rank=1)["cause"]["summary"]


@pytest.mark.parametrize(("scenario", "kind"), [("sleep", "stall"), ("short", "mismatch")])
def test_when_pytorchs_own_timeout_fires_first(job, scenario, kind):
    nodes = job("--teardown-timeout", 3, *STALLS, scenario, 1, "--timeout", 8)
    nodes.agreed(124, kind=kind, rank=1)


@pytest.mark.parametrize("hook", [[], ["--no-python-hook"]], ids=["hook", "ras"])
def test_a_healthy_job_is_left_alone(job, hook):
    nodes = job(*hook, "--stall-warn", 4, *STALLS, "healthy", 1)
    nodes.agreed(0)
    assert "stall" not in nodes[0].stderr
