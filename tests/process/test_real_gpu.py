"""The real driver, and the worker runtime on the real CUDA and NCCL."""

import os
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import idx
from harness.gpus import ON_SHARED_GPU, shared_gpu
from harness.paths import BUILT_WORKERS, SHOW, TRAIN
from harness.processes import wait_until

FAULTS = BUILT_WORKERS / "runtime_faults"


@pytest.fixture
def own_gpu(real_gpu):
    return {"CUDA_VISIBLE_DEVICES": real_gpu, "NCCL_SOCKET_IFNAME": "lo"}


@pytest.mark.parametrize("visible", [None, "0"])
def test_the_driver_names_the_gpu(ddprun, real_gpu, visible):
    env = {"CUDA_VISIBLE_DEVICES": visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    assert ddprun.run(SHOW, env=env).json_lines()[0]["DDPRUN_GPU_UUID"] == real_gpu


def test_a_gpu_that_is_already_held(ddprun, own_gpu):
    holder = ddprun.start(FAULTS, "hang", 0, env=own_gpu)
    holder.wait_for("ready")
    assert "is already held by pid" in ddprun.run("true", env=own_gpu).stderr
    holder.signal(signal.SIGTERM)
    assert holder.wait() == 143


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    ("fault", "exit_code", "kind", "text"),
    [
        ("throw", 1, "exception", "std::out_of_range: no batch 17"),
        ("return", 1, "early_exit", "still needed it"),
        ("skip-start", 1, "early_exit", "still needed it"),
        ("hang", 124, "stall", "did not arrive"),
    ],
)
def test_a_fault_on_the_runtime(ddprun, real_gpu, fault, exit_code, kind, text, rank):
    words = [*ON_SHARED_GPU, FAULTS, fault, rank, 15 if fault == "hang" else 60]
    job = ddprun.job("--teardown-timeout", 2, *words, workers=1, env=shared_gpu(real_gpu))
    assert text in job.agreed(exit_code, kind=kind, rank=rank)["cause"]["summary"]


def test_the_peer_of_a_killed_rank_knows_that_it_is_a_victim(ddprun, real_gpu):
    job = ddprun.job(*ON_SHARED_GPU, FAULTS, "none", 0, workers=1, env=shared_gpu(real_gpu))
    os.kill(job.ready(1)[1], signal.SIGKILL)
    assert job.agreed(137, rank=1)["other_causes"] == []


def test_a_run_on_the_gpu_ends_with_the_weights_of_one_on_the_cpu(ddprun, real_gpu, tmp_path):
    idx.write_dataset(tmp_path / "data", 200)
    words = [TRAIN, "--data", "data", "--hidden", 16, "--batch-size", 32, "--epochs", 2]
    words += ["--clip-norm", 0.5, "--bucket-bytes", 500, "--checkpoint-dir"]
    ddprun.run("--nproc-per-node", 3, *words, "cpu")
    node = ddprun.run(
        "--nproc-per-node", 3, *ON_SHARED_GPU, *words, "gpu", env=shared_gpu(real_gpu)
    )
    assert "with NCCL" in node.stdout
    cpu, gpu = (load_file(tmp_path / on / "step-000000014.safetensors") for on in ("cpu", "gpu"))
    for name in cpu:
        np.testing.assert_allclose(gpu[name], cpu[name], atol=1e-4)


def test_train_resumes_after_a_rank_is_killed(ddprun, real_gpu, tmp_path):
    shell = ["sh", "-c", 'echo "ready $RANK $$$$"; exec "$@"', "sh"]
    words = [TRAIN, "--generated", "--steps", 60, "--checkpoint-dir", "saved"]
    words = [*ON_SHARED_GPU, *shell, *words, "--checkpoint-every", 5]
    job = ddprun.job("--max-restarts", 1, *words, workers=1, env=shared_gpu(real_gpu))
    pid = job.ready(1)[1]
    wait_until(lambda: list(tmp_path.glob("saved/step-*")), "a checkpoint")
    os.kill(pid, signal.SIGKILL)
    assert job.agreed(0)["attempts"] == 2
    assert "resumed at step" in job[0].stdout
