"""Real JAX on CPUs. It runs only on test hosts, since it can look for a cloud's metadata."""

import signal
import textwrap

import pytest

from harness.paths import ROOT

full = pytest.mark.full
RELEASES = ["jax", pytest.param("jax-0.4", marks=full)]

HEAD = """
import os, sys, time
import jax
import numpy as np
from jax.experimental import multihost_utils

rank = int(os.environ["RANK"])
jax.config.update("jax_cpu_collectives_implementation", "gloo")

def gather():
    return list(multihost_utils.process_allgather(np.int32(jax.process_index())))

def load_batch():
    time.sleep(600)
"""
JOINED = """
jax.distributed.initialize()
assert gather() == list(range(int(os.environ["WORLD_SIZE"]))) and jax.process_index() == rank
print("ready", rank, os.getpid(), flush=True)
"""


@pytest.fixture(params=RELEASES)
def jax(request, need):
    python = ROOT / "build" / "python" / request.param / "bin" / "python"
    need(python.exists(), f"scripts/test installs {python}")
    return {"PYTHON_EXEC": python, "JAX_PLATFORMS": "cpu"}


@pytest.fixture
def start(ddprun, network, jax, long_run):
    """No test passes by sitting out a grace."""
    hosts = network.add("gpu01", "gpu02")

    def start_nodes(text, *options, head=JOINED, env=None):
        script = ddprun.script("program.py", HEAD + head + textwrap.dedent(text))
        graces = ["--teardown-timeout", "1h", "--shutdown-timeout", "1h"]
        variables = jax | (env or {})
        return ddprun.job(*graces, *options, script, hosts=hosts, workers=1, env=variables)

    return start_nodes


def test_an_exception_is_named_and_a_restart_makes_a_new_world(start):
    text = """
        multihost_utils.reached_preemption_sync_point(0)
        if rank == 1 and os.environ["DDPRUN_ATTEMPT"] == "0":
            raise ValueError("bad batch")
        if os.environ["DDPRUN_ATTEMPT"] == "0":
            load_batch()
        assert gather() == [0, 1]
    """
    job = start(text, "--max-restarts", 1)
    assert [node.wait() for node in job.nodes] == [0, 0], job
    assert "rank 1 on gpu02" in job[0].stderr and "ValueError: bad batch" in job[0].stderr


def test_a_stuck_rank_is_named(start):
    job = start("rank == 1 and load_batch()\ngather()", "--stall-timeout", 3)
    job.agreed(124, kind="stall", ranks="1")
    assert "has not entered a JAX call" in job[0].verdict and "load_batch" in job[0].verdict


@full
@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("rest", ["gather()", "load_batch()"])
@pytest.mark.parametrize(
    ("fault", "code", "kind"),
    [
        ("os.kill(os.getpid(), 9)", 137, "signal"),
        ("1 / 0", 1, "exception"),
        ("sys.exit(3)", 3, "exit"),
        ("raise SystemExit(3)", 3, "exit"),
    ],
)
def test_survivors_are_consequences(start, culprit, rest, fault, code, kind):
    job = start(f"if rank == {culprit}: {fault}\n{rest}")
    assert job.agreed(code, kind=kind, rank=culprit)["other_causes"] == [], job


@full
def test_a_survivor_that_aborts_before_the_culprits_exit_is_seen_is_a_consequence(start):
    text = """
        if rank == 0:
            os.execvp("sh", ["sh", "-c", "until [ -e aborted ]; do sleep 0.01; done; exit 9"])
        os.system(f"(tail --pid {os.getpid()} -s 0.01 -f /dev/null; touch aborted) &")
        load_batch()
    """
    job = start(text)
    assert job.agreed(9, rank=0)["other_causes"] == [], job
    assert "rank 1 lost a peer" in job[0].verdict


@full
@pytest.mark.parametrize("late", [0, 1])
def test_a_rank_that_never_initialises_is_named(start, late):
    text = f"rank == {late} and load_batch()\njax.distributed.initialize()"
    start(text, "--stall-timeout", 3, head="").agreed(124, kind="stall", ranks=str(late))


@full
def test_a_shutdown_in_finally_does_not_hide_the_exception(start):
    job = start("try: rank == 1 and 1 / 0; gather()\nfinally: jax.distributed.shutdown()")
    job.agreed(1, kind="exception", rank=1)


@full
def test_a_rank_that_ends_early_is_named(start):
    job = start("rank == 0 and gather()", "--stall-timeout", 3)
    job.agreed(124, kind="stall", ranks="1")
    assert "has ended its program" in job[0].verdict


@full
def test_a_stop_ends_a_program_that_never_asks_about_preemption(start):
    job = start("load_batch()")
    job.ready(1)
    job[0].signal(signal.SIGTERM)
    job.agreed(143)


@full
def test_a_program_that_asks_about_preemption_gets_to_save(start):
    text = """
        step = 0
        while not multihost_utils.reached_preemption_sync_point(step):
            step += 1
            gather()
            step == 1 and print("asked", flush=True)
        print("saved at", step, flush=True)
    """
    job = start(text)
    for node in job.nodes:
        node.wait_for("asked")
    job[0].signal(signal.SIGTERM)
    job.agreed(143)
    assert job[0].wait_for(r"saved at \d+") == job[1].wait_for(r"saved at \d+")


@full
def test_the_programs_own_arguments_and_address_win(start, network):
    address = f"{network.hosts[0].address}:1234"
    text = f"""
        jax.distributed.initialize("{address}", 2, 1 - rank, coordinator_bind_address="[::]:1234")
        assert jax.process_index() == 1 - rank
    """.replace(network.hosts[0].address, network.hosts[1].address)
    job = start(text, head="")
    assert [node.wait() for node in job.nodes] == [0, 0], job


@full
@pytest.mark.parametrize(("workers", "seen"), [(2, ["0", "1"]), (1, ["all"])])
def test_each_worker_takes_its_own_gpu_and_a_lone_one_takes_all(
    ddprun, alone, jax, gpus, workers, seen
):
    text = (
        "jax.distributed.initialize()\nprint('sees', jax.config.read('jax_cuda_visible_devices'))"
    )
    script = ddprun.script("program.py", HEAD + text)
    node = ddprun.run("--nproc-per-node", workers, script, env=gpus | jax)
    assert sorted(node.wait_for(r"sees (\w+)", workers)) == seen
