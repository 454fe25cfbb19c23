"""`train`: whole runs, its data and its usage."""

import gzip
import os
import re
import shutil
import signal
import subprocess

import numpy as np
import pytest

from harness import idx
from harness.paths import BUILD, DDPRUN, TRAIN
from harness.processes import Job, children_of, free_port
from harness.reference import accuracy

HAS_CUDA_BACKEND = (BUILD / "lib/ddprun/libddprun_backend_cuda.so").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("long_run")
def test_the_headline_command_trains_fashion_mnist(ddprun, network):
    # One test host stands for the machine, so that the default port is certain to be free.
    (machine,) = network.add("workstation")
    command = [*machine.enter, DDPRUN, "--nnodes", 2, "--nproc-per-node", 4, "train"]
    first = ddprun.spawn(command)
    first.wait_for("1 of 2 nodes joined; waiting for node rank 1")
    second = ddprun.spawn(command)
    assert (first.wait(), second.wait()) == (0, 0), (first, second)

    assert "data: Fashion-MNIST, 60000 training and 10000 test images" in first.stdout
    assert "model: 784-256-128-100-10, 247766 parameters; 8 ranks on CPU with Gloo" in first.stdout
    assert "epoch 5/5  step 1175/1175" in first.stdout
    assert accuracy(first) >= 0.85
    assert second.stdout == ""
    assert "only this machine can reach" in second.stderr
    warnings = int(len(os.sched_getaffinity(0)) < 4)
    assert second.stderr.count("for 4 workers") == warnings
    assert len(second.stderr.splitlines()) == 3 + warnings, second


def test_a_short_run_crosses_two_hosts(ddprun, network):
    job = ddprun.job("train", "--steps", 60, workers=2, hosts=network.add("gpu01", "gpu02"))
    job.agreed(0)
    assert "master is 10.211.0.1:29500" in job[0].stderr
    assert accuracy(job[0]) > 0.6


@pytest.mark.slow
def test_without_fashion_mnist_it_trains_on_a_generated_task_and_says_so(ddprun, network):
    (host,) = network.add("bare")
    host.run("mount", "-t", "tmpfs", "tmpfs", "/usr/share/datasets")
    node = ddprun.run("--nproc-per-node", 2, "train", prefix=host.enter)
    assert "a generated task, because Fashion-MNIST is not installed" in node.stdout
    assert accuracy(node) >= 0.85


def test_train_runs_as_one_rank_without_a_launcher(ddprun):
    node = ddprun.spawn([TRAIN, "--generated", "--steps", 3])
    assert node.wait() == 0, node
    assert "1 rank on CPU" in node.stdout


@pytest.mark.slow
def test_longer_runs_agree_loosely_across_world_sizes(ddprun):
    one, four = (
        accuracy(ddprun.run("--nproc-per-node", n, "train", "--steps", 150)) for n in (1, 4)
    )
    assert one == pytest.approx(four, abs=0.01)
    assert one > 0.75


def test_on_a_slow_network_it_says_what_dominates(ddprun, network):
    hosts = network.add("gpu01", "gpu02")
    hosts[0].limit_rate("4mbit")  # 200 ms a step, which outweighs any wait for a busy CPU
    job = ddprun.job("train", "--generated", "--hidden", 32, "--steps", 15, workers=1, hosts=hosts)
    job.agreed(0)
    assert int(re.search(r"(\d+)% of each step waits for the network", job[0].stdout)[1]) > 50
    assert "try --accumulate 4 or --compress" in job[0].stdout


def test_plain_and_gzipped_files_give_the_same_run(ddprun, tmp_path):
    losses = []
    for zipped in (False, True):
        idx.write_dataset(tmp_path / str(zipped), zipped=zipped)
        node = ddprun.run(
            "train", "--data", tmp_path / str(zipped), "--batch-size", 16, "--lr", 0.01, "--seed", 7
        )
        losses.append(re.findall(r"loss \S+|accuracy \S+", node.stdout))
    assert losses[0] == losses[1]
    assert len(losses[0]) > 5


IMAGES = "train-images-idx3-ubyte"
LABELS = "train-labels-idx1-ubyte"


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (
            IMAGES,
            lambda data: data[:-7],
            "is truncated: its header promises 1250 values, but it holds 1243",
        ),
        (IMAGES, lambda data: data[:6], "ends inside its header"),
        (IMAGES, lambda data: b"", "ends inside its header"),
        (IMAGES, lambda data: data + b"x", "holds more than the 1250 values"),
        (IMAGES, lambda data: gzip.compress(data)[:-30], "its gzip stream ends early"),
        (IMAGES, lambda data: gzip.compress(data)[:-8] + bytes(8), "its gzip stream is corrupt"),
        (IMAGES, lambda data: b"<html>404</html>", "is not an IDX file"),
        (IMAGES, lambda data: b"\0\0\x0d" + data[3:], "holds IDX type 0x0d"),
        (IMAGES, lambda data: data[:4] + b"\xff" * 12, "impossible header"),
        (LABELS, lambda data: idx.encode(np.zeros(49)), "holds 50 images, but"),
        (LABELS, lambda data: data[:-1] + b"\x2a", "has label 42 at index 49"),
        (LABELS, lambda data: None, "has no train-labels-idx1-ubyte"),
        (
            "t10k-images-idx3-ubyte",
            lambda data: idx.encode(np.zeros((50, 4, 4))),
            "has 16 pixels an image",
        ),
    ],
)
def test_a_bad_data_file_gives_one_message(ddprun, tmp_path, name, damage, message):
    idx.write_dataset(tmp_path / "data")
    path = tmp_path / "data" / name
    damaged = damage(path.read_bytes())
    path.unlink()
    if damaged is not None:
        path.write_bytes(damaged)
    node = ddprun.run("--nproc-per-node", 4, "train", "--data", path.parent, exit_code=1)
    assert node.stderr.count(message) == 1, node
    assert name in node.verdict


@pytest.mark.parametrize(
    "arguments", ["--lr nan", "--epochs 0", "--batch-size -1", "--seed -1", "--nope"]
)
def test_bad_usage_of_train_is_said_once(ddprun, arguments):
    node = ddprun.run("--nproc-per-node", 3, "train", *arguments.split(), exit_code=2)
    assert node.stderr.count("see train --help") == 1, node
    assert arguments.split()[0] in node.verdict


def test_a_diverging_run_says_so(ddprun):
    node = ddprun.run("train", "--generated", "--lr", 1000, "--weight-decay", 1000, exit_code=1)
    assert "the loss is not finite" in node.verdict


def test_a_worker_with_a_gpu_never_falls_back_to_the_cpu(ddprun):
    missing = "GPU-00000000-0000-0000-0000-000000000000"
    node = ddprun.spawn([TRAIN], env={"DDPRUN_GPU_INDEX": 0, "CUDA_VISIBLE_DEVICES": missing})
    assert node.wait() == 1
    assert (
        "CUDA cannot use it" if HAS_CUDA_BACKEND else "this build of ddprun left it out"
    ) in node.stderr
    assert "--device cpu" in node.stderr
    assert node.stdout == ""


def test_a_cuda_error_reaches_the_verdict(ddprun):
    # A MIG id is passed on unchecked, so this one is assigned and then cannot be used.
    job = ddprun.job("train", nodes=1, workers=1, env={"CUDA_VISIBLE_DEVICES": "MIG-none"})
    assert "was assigned" in job.agreed(1, kind="exception", rank=0)["cause"]["summary"]


def test_train_and_ddprun_need_no_nvidia_library():
    for program in (TRAIN, DDPRUN):
        libraries = subprocess.check_output([shutil.which("ldd"), program], text=True)
        assert "libc.so" in libraries
        assert not re.search("libcu|libnccl|libnvidia", libraries)


@pytest.mark.parametrize(
    ("other_arguments", "other_env", "message"),
    [
        (
            [],
            {"CUDA_VISIBLE_DEVICES": "MIG-none"},
            "back end: rank 0 has Gloo, but rank 1 has NCCL",
        ),
        (["--generated"], {}, "ranks disagree on the data"),
        (["--seed", 2], {}, "ranks disagree on the options"),
    ],
)
def test_ranks_that_disagree_are_told_so(ddprun, other_arguments, other_env, message):
    common = ["--nnodes", 2, "--nproc-per-node", 1, "--master-port", free_port(), "--node-rank"]
    job = Job(
        [
            ddprun.start(*common, 0, "train"),
            ddprun.start(*common, 1, "train", *other_arguments, env=other_env),
        ]
    )
    job.agreed(1, kind="mismatch", rank=None)
    assert job[0].verdict.count(message) == 1, job


@pytest.mark.parametrize("rank", range(8))
def test_killing_any_worker_ends_both_nodes_and_both_name_it(ddprun, rank):
    job = ddprun.job("train", "--generated", "--epochs", 1000, workers=4)
    job[0].wait_for("step 1/")
    (keeper,) = children_of(job[rank // 4].pid)
    pid = children_of(keeper)[rank % 4]
    os.kill(pid, signal.SIGKILL)
    job.agreed(137, kind="signal", rank=rank, node_rank=rank // 4)
    assert (
        f"rank {rank} on {os.uname().nodename} (local rank {rank % 4}, pid {pid})" in job[0].verdict
    )
    assert "also:" not in job[0].verdict
