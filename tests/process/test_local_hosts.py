"""--hosts with localhost: what every transport that relays the streams has in common."""

import fcntl
import os
import re
import signal
import subprocess
import sys
import termios

import pytest

from harness.paths import DDPRUN, PYTHON, WORKERS
from harness.processes import wait_until
from harness.terminal import Terminal

TWO = ["--hosts", "localhost,localhost"]


def test_more_nodes_than_are_opened_at_once(ddprun):
    job = ddprun.run("--hosts", ",".join(["localhost"] * 25), "sh", "-c", "echo $GROUP_RANK")
    assert sorted(job.stdout.splitlines()) == sorted(f"[{n}] {n}" for n in range(25))


def test_lines_of_all_nodes_arrive_whole_behind_a_slow_reader(ddprun):
    reader, writer = os.pipe()
    job = ddprun.start(*TWO, "--nproc-per-node", 2, "seq", 200000, stdout=writer)
    os.close(writer)
    capacity = fcntl.fcntl(reader, fcntl.F_GETPIPE_SZ)

    def unread():
        return int.from_bytes(fcntl.ioctl(reader, termios.FIONREAD, bytes(4)), sys.byteorder)

    wait_until(lambda: unread() > capacity / 2, "the pipe to fill")
    with open(reader) as pipe:
        lines = pipe.read().splitlines()
    assert job.wait() == 0
    assert len(lines) == 800000
    for rank in range(4):
        own = [line for line in lines if line.startswith(f"[{rank}] ")]
        assert own == [f"[{rank}] {n}" for n in range(1, 200001)]


def test_a_stop_gets_past_a_reader_that_never_reads(ddprun):
    reader, writer = os.pipe()
    job = ddprun.start(*TWO, "sh", "-c", "echo go >&2; exec yes", stdout=writer)
    job.wait_for("go")
    job.signal(signal.SIGTERM)
    assert job.wait() == 143
    assert "job stopped" in job.stderr
    os.close(reader)
    os.close(writer)


def test_bytes_pass_unchanged_and_stdin_reaches_its_rank(ddprun, tmp_path):
    data = bytes(range(256)) * 2000 + b"\n"
    (tmp_path / "data").write_bytes(data)
    with open(tmp_path / "data") as source:
        job = ddprun.run(*TWO, "--label", "never", "--stdin-rank", 1, "cat", stdin=source)
    assert job.raw["stdout"] == data


def test_input_that_nobody_reads_delays_no_signal(ddprun):
    with subprocess.Popen(["yes"], stdout=subprocess.PIPE) as endless:
        job = ddprun.start(*TWO, WORKERS / "signal_counter.py", stdin=endless.stdout)
        job.wait_for("ready", 2)
        job.signal(signal.SIGTERM)
        assert job.wait() == 143
    assert job.stdout.count("saved") == 2


def test_workers_see_the_launchers_terminal(ddprun):
    code = "import os; print('width', os.get_terminal_size().columns, flush=True)\n"
    code += "import time\nwhile not os.path.exists('go'): time.sleep(0.01)\n"
    code += "if os.environ['RANK'] == '0': print('hello', input('name? '))"
    with Terminal(ddprun, [DDPRUN, *TWO, PYTHON, "-c", code], columns=120) as terminal:
        terminal.wait_for("[0-1] width 116")
        ddprun.go()
        terminal.wait_for("name?")
        terminal.type("you", "Enter")
        terminal.wait_for("hello you")
        terminal.wait_for("exit code 0")


def test_a_killed_agent_is_named_once(ddprun):
    job = ddprun.start(
        *TWO, "sh", "-c", "echo agent $RANK $(cut -d' ' -f4 /proc/$PPID/stat); exec sleep 600"
    )
    os.kill(int(dict(job.wait_for(r"agent (\d) (\d+)", 2))["0"]), signal.SIGKILL)
    assert job.wait() == 125
    assert job.stderr.count("root cause") == 1
    assert "node 0 (localhost) was lost: it was killed by SIGKILL" in job.verdict


def test_dry_run_lists_the_hosts_and_contacts_none(ddprun):
    job = ddprun.run(
        "--hosts", "gpu[08-10]", "--nnodes", 2, "--dry-run", "train.py", env={"PATH": "/"}
    )
    assert re.findall(r"^node \d +--hosts +(\S+)", job.stdout, re.M) == ["gpu08", "gpu09"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hosts=-oProxyCommand=x"], "a host must be a host name or an IP address"),
        (["--hosts=-l@a"], "'-l' is not a user's name"),
        (["--hosts", "a;b"], "a host must be"),
        (["--hosts", ""], "no host is named"),
        (["--hosts", "a:29600"], "if that is a port, write port=N"),
        (["--hosts", "a[2-1]"], "not a rising range"),
        (["--hosts", "a,b", "--nnodes", 3], "--nnodes is 3, but --hosts names only 2 hosts"),
        (["--hosts", "a", "--node-rank", 0], "--node-rank is for one node"),
        (["--hosts", "a,b", "--master-addr", "localhost"], "cannot meet on loopback"),
        (["--hostfile", "absent"], "cannot read 'absent': No such file"),
        (["--env", "NOT_SET"], "write --env NOT_SET=VALUE"),
    ],
)
def test_bad_usage(ddprun, flags, message):
    job = ddprun.run(*flags, "true", exit_code=2, env={"PATH": "/"})
    assert message in job.stderr and len(job.stderr.splitlines()) == 1
