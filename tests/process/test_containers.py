"""ddprun as a container's first process, under gVisor's quirks, and under tight limits."""

import os
import signal
import subprocess

import pytest

from harness.paths import BUILT_WORKERS, COUNTER, DDPRUN, IS_SANITIZED, WORKERS
from harness.processes import UNTIL_GO, children_of, wait_until

AS_PID_1 = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
needs_namespaces = pytest.mark.usefixtures("network")


@needs_namespaces
@pytest.mark.parametrize("flags", [[], ["--signals-to-handle", "SIGINT"]])
def test_as_pid_1_sigterm_ends_the_node(ddprun, flags):
    node = ddprun.start(*flags, COUNTER, prefix=AS_PID_1)
    node.wait_for("ready")
    os.kill(*children_of(node.pid), signal.SIGTERM)
    assert node.wait() == 143
    assert node.stdout.count("got SIGTERM") == (0 if flags else 1)


@needs_namespaces
def test_as_pid_1_it_reaps_orphans_and_keeps_the_exit_code(ddprun):
    node = ddprun.start("sh", "-c", f"echo ready; {UNTIL_GO}; exit 7", prefix=AS_PID_1)
    node.wait_for("ready")
    (init,) = children_of(node.pid)
    before = children_of(init)
    enter = ["nsenter", f"--target={init}", "--user", "--preserve-credentials", "--pid"]
    subprocess.run([*enter, "sh", "-c", "sleep 600 &"], check=True, stdout=subprocess.DEVNULL)
    (orphan,) = set(children_of(init)) - set(before)
    os.kill(orphan, signal.SIGKILL)
    wait_until(lambda: children_of(init) == before, "the orphan to be reaped")
    ddprun.go()
    assert node.wait() == 7


@pytest.fixture
def gvisor():
    if IS_SANITIZED:
        pytest.skip("a sanitizer must be the first library to be loaded")
    return {"LD_PRELOAD": BUILT_WORKERS / "liblike_gvisor.so"}


def test_under_gvisors_quirks_workers_get_their_signals(ddprun, gvisor):
    node = ddprun.start("--nproc-per-node", 2, COUNTER, env=gvisor | {"RANK_WITHOUT_HANDLER": 1})
    node.wait_for("ready", 2)
    node.signal(signal.SIGUSR1)
    node.wait_for("rank 0 got SIGUSR1")
    node.signal(signal.SIGTERM)
    assert node.wait() == 143
    assert node.stdout.count("saved") == 2 and node.report["other_causes"] == []


@pytest.mark.slow
def test_under_gvisors_quirks_the_store_serves_its_job(ddprun, network, gvisor):
    hosts = network.add("gpu01", "gpu02")
    ddprun.job(WORKERS / "all_reduce.py", workers=1, hosts=hosts, env=gvisor).agreed(0)


def test_an_environment_too_large_to_send_is_named(ddprun):
    # The kernel's limit on an environment follows the stack's.
    export = 'for n in $(seq 45); do export V$n=$V0; done; exec "$@"'
    prefix = ["prlimit", "--stack=67108864", "sh", "-c", export, "sh"]
    env = {"V0": "v" * 100_000}
    node = ddprun.run("--hosts", "localhost", "true", prefix=prefix, env=env, exit_code=2)
    assert "the environment and the arguments take 4 MiB" in node.stderr


def test_a_file_size_limit_below_the_environment_is_named(ddprun):
    prefix = ["prlimit", "--fsize=8192"]
    node = ddprun.run("true", prefix=prefix, env={"PADDING": "x" * 9000}, exit_code=126)
    assert "File too large" in node.verdict


@needs_namespaces
def test_the_lack_of_any_temporary_folder_is_named(ddprun):
    mounts = 'mount -t tmpfs -o ro x /dev/shm && mount -t tmpfs -o ro x /tmp && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mounts, "sh"]
    # The mount would hide the path of a checkout in /tmp.
    node = ddprun.spawn([*prefix, "./ddprun", "--tee", 3, "true"], cwd=DDPRUN.parent)
    assert node.wait() == 2
    assert "cannot create its log files in $TMPDIR, /tmp or /dev/shm" in node.verdict
