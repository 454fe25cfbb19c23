"""Running out of descriptors, processes or disk."""

import pytest

from harness import cgroups

# A sanitizer needs descriptors and threads of its own.
without_sanitizers = pytest.mark.slow

# Once rank 0 runs, rank 1 starts threads until it cannot.
GLUTTON = """
import os, threading, time
open(f"up.{os.environ['RANK']}", "w").close()
while not os.path.exists("up.0"):
    time.sleep(0.01)
while os.environ["RANK"] == "1":
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
time.sleep(600)
"""
FILLER = "import sys; open(sys.argv[1], 'wb', 0).writelines([bytes(4096)] * 99)"
CROWD = """
import os, socket, time
address = ("127.0.0.1", int(os.environ["MASTER_PORT"]))
links = []
for _ in range(40):
    links.append(socket.create_connection(address))
    links[-1].sendall(bytes(1))  # at once, because silent connections are dropped to make room
while not os.path.exists("go"):
    time.sleep(0.02)
"""


@pytest.fixture
def few_processes(need):
    """Returns a command prefix for a limit."""
    parent = cgroups.own_cgroup("pids") or cgroups.own_cgroup("")
    need(parent, "needs root, to create a cgroup")
    with cgroups.child_of(parent) as group:
        need((group / "pids.max").exists(), "the pids controller is not available to this cgroup")

        def at_most(count):
            (group / "pids.max").write_text(str(count))
            return cgroups.entering(group)

        yield at_most


def endings(ddprun, prefixes, advice):
    """Runs a job under each limit. It either works, or says what to raise."""
    codes = set()
    for prefix in prefixes:
        node = ddprun.start("--nproc-per-node", 3, "sleep", 0.1, prefix=prefix)
        codes.add(node.wait())
        assert (advice if node.wait() else "job succeeded") in node.stderr, node
        assert ddprun.survivors() == {}
    return codes


@without_sanitizers
def test_any_limit_on_open_files(ddprun):
    prefixes = (["prlimit", f"--nofile={count}"] for count in range(4, 30))
    assert endings(ddprun, prefixes, "advice: raise the hard limit on open files") == {0, 125, 126}


@without_sanitizers
def test_any_limit_on_processes(ddprun, few_processes):
    prefixes = map(few_processes, range(1, 10))
    assert endings(ddprun, prefixes, "advice: raise the limit on processes") == {0, 125, 126}


@without_sanitizers
def test_a_worker_that_takes_every_process_is_named_on_every_node(ddprun, few_processes):
    job = ddprun.job(ddprun.script("glutton.py", GLUTTON), workers=1, prefix=few_processes(40))
    job.agreed(1, kind="exception", rank=1)
    assert "advice: raise the limit on processes" in job[0].verdict


@without_sanitizers
def test_a_store_that_is_out_of_descriptors_says_so(ddprun):
    worker = ddprun.script("crowd.py", CROWD)
    node = ddprun.start("--nproc-per-node", 2, worker, prefix=["prlimit", "--nofile=64"])
    node.wait_for(r"connections to port \d+ must wait.*ulimit -Hn")
    ddprun.go()
    assert node.wait() == 0


def test_a_full_disk_loses_no_verdict(ddprun, network, tmp_path):
    (host,) = network.add("gpu01")
    disk = tmp_path / "disk"
    disk.mkdir()
    host.run("mount", "-t", "tmpfs", "-o", "size=64k", "tmpfs", disk)
    worker = ddprun.script("fill.py", FILLER)
    options = {"prefix": host.enter, "env": {"TMPDIR": disk}, "exit_code": 1}
    # The second starts on a disk that is full already.
    for _ in range(2):
        node = ddprun.run("--report", disk / "report.json", worker, disk / "big", **options)
        assert "OSError: [Errno 28] No space left on device" in node.verdict
        assert "advice: free some space" in node.verdict
        assert "report.json: No space left on device" in node.stderr
    assert host.output("ls", "-A", disk).split() == ["big"]
