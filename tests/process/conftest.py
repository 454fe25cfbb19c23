import contextlib
import functools
import os
import shlex
import signal
import subprocess
import tempfile
import textwrap
from pathlib import Path

import pytest

from harness import hosts, processes
from harness.batch import Batch
from harness.cluster import Cluster, can_have_cgroups
from harness.gpus import HAS_EMULATION, machine, real_uuids
from harness.paths import DDPRUN, PYTHON
from harness.processes import Job, Launcher, wait_until
from harness.programs import JOINED, PLAIN, TORCH
from harness.servers import Lab


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long matrices")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_configure():
    # ddprun leaves ignored signals ignored, and a shell's background job starts with these so.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


@pytest.fixture
def ddprun(tmp_path):
    """Every test that starts ddprun also asserts that no process or scratch file outlives it."""
    with Launcher(tmp_path) as launcher:
        yield launcher
        # pytest shortens an assertion's message, but shows all of this beside a failure.
        print(Job(launcher.nodes[-8:]))
        assert launcher.survivors() == {}
        assert launcher.scratch_folders() == []


@pytest.fixture
def run_program(ddprun):
    """Starts a program from its text, with one node for each rank, so that all must agree."""

    def start(text, *options, ranks=2, head=TORCH + JOINED):
        script = ddprun.script("program.py", PLAIN + head + textwrap.dedent(text))
        return ddprun.job(*options, script, nodes=ranks, workers=1)

    return start


@pytest.fixture
def long_run(monkeypatch):
    """For a job whose arithmetic alone can outlast a wait on busy cores. Other waits stay shorter
    than ddprun's default timeouts, so that no test passes by sitting one out."""
    monkeypatch.setattr(processes, "PATIENCE", 3 * processes.PATIENCE)


@pytest.fixture
def network(tmp_path):
    if problem := hosts.why_unavailable():
        skip_unless_ci(f"user namespaces are not allowed here: {problem}")
    bridge = hosts.Network(tmp_path)
    yield bridge
    bridge.close()


@pytest.fixture
def alone(ddprun, network):
    """Runs all commands on a test host, where other tests' jobs cannot be taken for `last`."""
    (host,) = network.add("gpu01")
    ddprun.prefix = host.enter
    return host


@pytest.fixture
def lab(ddprun):
    servers = Lab(ddprun)
    yield servers
    servers.close()


@pytest.fixture(scope="session")
def running_clusters():
    """Starts each of the two kinds on first use."""
    if os.geteuid() != 0:
        skip_unless_ci("Slurm and sshd need root")
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(has_cgroups):
            # Short, because it holds a Unix socket.
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            return stack.enter_context(contextlib.closing(Cluster(Path(directory), has_cgroups)))

        yield start


@pytest.fixture
def cluster(request, running_clusters, ddprun):
    """Commands find ddprun on PATH, and no process of a job may outlive the test. Slurm has cgroups
    where it can, unless the test's parameter asks for "cgroup" or "linuxproc"."""
    tracking = getattr(request, "param", None)
    if tracking == "cgroup" and not can_have_cgroups():
        skip_unless_ci("Slurm's cgroup plug-ins need cgroup v1 here")
    running_cluster = running_clusters(tracking != "linuxproc" and can_have_cgroups())
    ddprun.environment["PATH"] = f"{DDPRUN.parent}:/usr/bin:/usr/sbin"
    del ddprun.environment["CUDA_VISIBLE_DEVICES"]
    yield running_cluster
    running_cluster.cancel("--state=PENDING")
    try:
        wait_until(lambda: not running_cluster.launchers(), "the launchers to exit")
    finally:
        running_cluster.cancel()
        running_cluster.wait_until_idle()


@pytest.fixture
def sbatch(ddprun, cluster):
    return lambda options, body: Batch(ddprun, cluster, options, body)


@pytest.fixture
def on_login(ddprun, cluster):
    return lambda line, **options: ddprun.spawn(
        [*cluster.login.enter, *shlex.split(line)], **options
    )


@pytest.fixture
def need():
    """Skips with the reason when something is missing, except in CI, which must have it all."""
    return lambda present, reason: present or skip_unless_ci(reason)


@pytest.fixture
def gpus():
    """The variables of a machine with four emulated GPUs."""
    if not HAS_EMULATION:
        skip_unless_ci("the stand-ins for CUDA and NCCL need NVIDIA's headers")
    return machine()


@pytest.fixture(scope="session")
def real_gpu():
    """The UUID of this machine's first GPU."""
    return (real_uuids() or pytest.skip("this needs a real GPU"))[0]


@pytest.fixture(scope="session")
def torch_with_cuda(real_gpu):
    ask = "import sys, torch; sys.exit(not torch.version.cuda)"
    if subprocess.run([PYTHON, "-c", ask], capture_output=True).returncode != 0:
        pytest.skip(f"{PYTHON} has no PyTorch with CUDA")


@pytest.fixture(params=["gloo", "nccl"])
def backend(request):
    """The variables that choose each of the worker runtime's back ends."""
    return request.getfixturevalue("gpus") if request.param == "nccl" else {}


def skip_unless_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
