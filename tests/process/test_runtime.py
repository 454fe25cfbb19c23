"""The worker runtime as a library, on Gloo and on the NCCL back end with stand-ins."""

import os
import signal
import subprocess

import pytest

from harness.gpus import UUIDS, with_fault
from harness.paths import BUILD, BUILT_WORKERS, ROOT, TRAIN

FAULTS = BUILT_WORKERS / "runtime_faults"
SMALL = ["--generated", "--hidden", 8, "--batch-size", 2048]


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_operation_on_every_type(ddprun, backend, ranks):
    node = ddprun.run("--nproc-per-node", ranks, BUILT_WORKERS / "collectives", env=backend)
    assert node.stdout.count(f"is right on {'Stand-in GPU' if backend else 'CPU'}") == ranks


def test_the_cuda_kernels_match_their_references(ddprun, gpus):
    node = ddprun.run("--nproc-per-node", 1, BUILT_WORKERS / "kernels", env=gpus)
    assert node.stdout.count("matches its reference") == 6


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ("blocking", "a blocking communicator"),
        ("call-before-polling", "ncclAllReduce (7, 0) came before the last call was polled"),
        ("work-before-polling", "cudaMemsetAsync came before NCCL's last call was polled"),
        ("wrong-device", "the wrong current device"),
        ("host-pointer", "ncclAllReduce (7, 0) got a host pointer"),
        ("host-pointer-in-kernel", "a kernel got a host pointer"),
        ("host-pointer-in-struct", "a kernel got a host pointer"),
        ("divergent-barrier", "not every thread of a block"),
        ("free-in-flight", "cudaFree waits for a collective"),
        ("copy-behind-work", "a copy of pageable memory waits"),
    ],
)
def test_the_stand_ins_refuse_a_breach_of_the_rules(ddprun, gpus, rule, said):
    node = ddprun.spawn([BUILT_WORKERS / "breaches", rule], env=gpus)
    assert node.wait() == 99 and said in node.stderr, node


def test_the_stand_ins_do_not_take_padding_for_a_pointer(ddprun, gpus):
    node = ddprun.spawn([BUILT_WORKERS / "breaches", "old-padding"], env=gpus)
    assert node.wait() == 0 and node.stdout == "3\n", node


def test_the_stand_ins_expose_missing_waits_and_stray_accesses(ddprun, gpus):
    def run(rule):
        env = ddprun.environment | gpus | {"CUDA_VISIBLE_DEVICES": "0,1"}
        return subprocess.run(
            [BUILT_WORKERS / "breaches", rule], env=env, capture_output=True, text=True
        )

    assert run("none").stdout == "3\n"
    assert run("no-barrier").stdout == "0\n"
    assert "nan" in run("early-read").stdout
    host_read = run("host-read")
    assert host_read.returncode == -signal.SIGSEGV or "SEGV" in host_read.stderr
    said = "use-after-poison" if BUILD.name == "sanitize" else "reaches outside its allocation"
    assert said in run("overrun").stderr


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        (
            "error-at-3",
            "NCCL failure in a collective: unhandled system error: Error while creating",
        ),
        ("init-error", "NCCL failure in initialisation"),
        ("out-of-memory", "CUDA failure in cudaMalloc: out of memory"),
        ("illegal-address", "an illegal memory access"),
        ("cublas", "cuBLAS failure in cublasCreate"),
    ],
)
def test_an_error_on_the_gpu_is_that_ranks_own(ddprun, gpus, fault, text):
    job = ddprun.job("--teardown-timeout", 2, *with_fault(fault, 2, TRAIN, *SMALL), env=gpus)
    assert text in job.agreed(1, kind="exception", ranks="2")["cause"]["summary"]


@pytest.mark.parametrize("fault", ["init-hang", "hang-at-3", "hang-at-3,abort-hang"])
def test_no_wait_for_nccl_is_unbounded(ddprun, gpus, fault):
    job = ddprun.job(FAULTS, "none", 0, 1, workers=1, env=gpus | {"STAND_IN_FAULT": fault})
    assert "did not finish within 1 s" in job.agreed(124, kind="stall")["cause"]["evidence"][-1]
    assert "stand-in: aborted" in job[0].stderr + job[1].stderr


def test_nccl_peers_of_a_killed_rank_know_that_they_are_victims(ddprun, gpus):
    job = ddprun.job(FAULTS, "none", 0, env=gpus)
    os.kill(job.ready(2)[1], signal.SIGKILL)
    assert job.agreed(137, rank=1)["other_causes"] == []


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(
    ("fault", "exit_code", "kind", "text"),
    [
        ("throw", 1, "exception", "std::out_of_range: no batch 17"),
        ("throw-in-thread", 134, "exception", "std::logic_error: loader broke"),
        ("return", 1, "early_exit", "still needed it"),
        ("skip-start", 1, "early_exit", "still needed it"),
        ("hang", 124, "stall", "did not arrive"),
    ],
)
def test_faults(ddprun, backend, fault, exit_code, kind, text, rank):
    timeout = 2 if fault == "hang" else 60
    job = ddprun.job("--teardown-timeout", 2, FAULTS, fault, rank, timeout, env=backend)
    assert text in job.agreed(exit_code, kind=kind, rank=rank)["cause"]["summary"]


def test_a_worker_checks_that_it_has_the_gpu_it_was_assigned(ddprun, gpus):
    node = ddprun.run(
        "--nproc-per-node",
        1,
        "env",
        f"CUDA_VISIBLE_DEVICES={UUIDS[1]}",
        TRAIN,
        env=gpus,
        exit_code=1,
    )
    assert f"was assigned {UUIDS[0]}, but CUDA gave it the GPU with UUID bbbbbbbb" in node.verdict


@pytest.mark.slow
def test_the_gpu_check_runs_from_a_bundle(ddprun, gpus, tmp_path):
    env = gpus | {"DDPRUN_BUILD": BUILD}
    pack = ddprun.spawn([ROOT / "scripts/gpu-check", "--pack", tmp_path / "bundle"], env=env)
    assert pack.wait() == 0, pack
    # PyTorch and compute-sanitizer need a real GPU.
    parts = ["kernels", "collectives", "pinning", "shared-gpu", "check"]
    node = ddprun.spawn([tmp_path / "bundle/gpu-check", *parts], env=gpus)
    assert node.wait() == 0, node
    assert [line.split()[:2] for line in node.stdout.splitlines()[-5:]] == [
        ["ok", part] for part in parts
    ]
