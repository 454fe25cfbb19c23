"""The fault matrix for shell and plain Python workers."""

import os
import signal
from pathlib import Path

import pytest

from harness.processes import UNTIL_GO, children_of, wait_for_exit

IDLE = 'echo "ready $RANK ${$}"; exec sleep 600'
# The ranks meet first, since on busy cores some start after others have been judged.
ALL_RAISE = """
import glob, os, time
open(f"up.{os.environ['RANK']}", "w").close()
while len(glob.glob("up.*")) < 8:
    time.sleep(0.005)
raise ValueError(f"no shard for rank {os.environ['RANK']}")
"""


def on_rank(rank, action):
    return ["bash", "-c", f'if [ "$RANK" = {rank} ]; then {action}; fi; {IDLE}']


@pytest.mark.parametrize("rank", range(4))
@pytest.mark.parametrize(
    ("action", "exit_code", "kind", "text"),
    [
        ("exit 7", 7, "exit", "exited with code 7"),
        ("kill -KILL ${$}", 137, "signal", "was killed by SIGKILL"),
        ("kill -TERM ${$}", 143, "signal", "was killed by SIGTERM"),
        ("sh -c 'kill -SEGV ${$}'; exit", 139, "signal", "was killed by SIGSEGV (exit code 139)"),
    ],
)
def test_a_failing_shell_worker(ddprun, rank, action, exit_code, kind, text):
    job = ddprun.job(*on_rank(rank, f"echo last words >&2; {action}"))
    report = job.agreed(
        exit_code, kind=kind, rank=rank, node_rank=rank // 2, host=os.uname().nodename
    )
    assert text in job[0].verdict
    assert "last words" in report["cause"]["evidence"]
    assert report["outcome"] == "failed"
    assert report["other_causes"] == []
    assert job[0].verdict.endswith("were stopped by ddprun\n")


@pytest.mark.parametrize(
    "flags", [["--local-ranks-filter", 0], ["--redirects", 3, "--log-dir", "logs"]]
)
def test_last_lines_are_shown_even_when_output_is_hidden(ddprun, flags):
    job = ddprun.job(*flags, *on_rank(3, "echo out; echo disk quota exceeded >&2; exit 4"))
    job.agreed(4, rank=3, evidence=["out", "disk quota exceeded"])
    assert job[1].stderr.count("disk quota exceeded") == 1


def test_workers_text_is_bounded_and_clean(ddprun):
    script = ddprun.script(
        "noisy.py",
        "import os\n"
        "os.write(2, b'line\\n' * 5000 + b'x' * 100000 + b'\\n')\n"
        "os.write(2, b'old\\r\\x1b[31mred\\x1b[0m ')\n"
        "os.write(2, b'\\x1b]0;title\\x07\\xff\\xfe \\x00\"quoted\"\\n')\n"
        "os._exit(5)\n",
    )
    job = ddprun.job("--redirects", 3, "--log-dir", "logs", script, workers=1)
    assert job.agreed(5)["cause"]["evidence"][-1] == 'red \ufffd\ufffd "quoted"'
    assert len(job[0].verdict) < 2000
    assert "\x1b" not in job[0].verdict


def test_the_same_error_on_every_rank_is_said_once(ddprun):
    job = ddprun.job(ddprun.script("bad.py", ALL_RAISE), workers=4)
    report = job.agreed(1, kind="exception", ranks="0-7")
    assert "each of ranks 0-7 raised an exception" in job[0].verdict
    assert job[0].verdict.count("ValueError: no shard") == 1
    assert report["other_causes"] == []


def test_two_independent_faults_are_both_reported(ddprun):
    job = ddprun.job("sh", "-c", IDLE)
    pids = job.ready(2)
    # With the agents held, both deaths are in before either is judged.
    for node in job.nodes:
        node.signal(signal.SIGSTOP)
    os.kill(pids[0], signal.SIGSEGV)
    os.kill(pids[3], signal.SIGKILL)
    for rank in (0, 3):
        wait_for_exit(pids[rank])
    for node in job.nodes:
        node.signal(signal.SIGCONT)
    report = job.agreed(job[0].wait())
    causes = {
        cause["rank"]: cause["summary"] for cause in [report["cause"], *report["other_causes"]]
    }
    assert causes == {0: "was killed by SIGSEGV", 3: "was killed by SIGKILL"}
    assert "ddprun: also: rank" in job[0].verdict


def test_a_rank_that_finishes_first_is_no_failure(ddprun):
    wait = f"[ $RANK -lt 3 ] || {UNTIL_GO}"
    job = ddprun.job("--stall-warn", 0.3, "sh", "-c", wait)
    job[0].wait_for("ranks 0-2 finished, but rank 3 is still running")
    ddprun.go()
    job.agreed(0)


@pytest.mark.parametrize("sleeper", ["time", "ctypes.PyDLL(None)"], ids=["free", "gil-held"])
def test_a_rank_that_outlasts_the_others_shows_its_stack(ddprun, sleeper):
    script = ddprun.script(
        "outlast.py",
        "import ctypes, os, time\n"
        "def upload():\n"
        "    while open('go', 'w'):\n"
        f"        {sleeper}.sleep(600)\n"
        "if os.environ['RANK'] == '3':\n"
        "    upload()\n"
        "while not os.path.exists('go'):\n"
        "    time.sleep(0.01)\n",
    )
    job = ddprun.job("--stall-warn", 1, script)
    for node in job.nodes:
        node.wait_for(r"still running\n(.*\n)* +rank 3 \(.*\) is sleeping:\n(.*\n)*.* in upload$")
    job[0].signal(signal.SIGTERM)
    job.agreed(143)


def test_alarming_text_and_handled_exceptions_are_no_failure(ddprun):
    script = ddprun.script(
        "calm.py",
        "import sys, threading, time, traceback\n"
        "try:\n"
        "    raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')\n"
        "except RuntimeError:\n"
        "    traceback.print_exc()\n"
        "    sys.excepthook(*sys.exc_info())\n"
        "    threading.Thread(target=lambda: 1 / 0).start()\n"
        "    time.sleep(1.5)\n"
        "print('Segmentation fault; Connection closed by peer', file=sys.stderr)\n",
    )
    ddprun.job(script).agreed(0)


def test_a_handled_exception_is_not_blamed_for_another_ranks_fault(ddprun):
    script = ddprun.script(
        "handling.py",
        "import os, time\n"
        "try:\n"
        "    open('no-checkpoint')\n"
        "except OSError:\n"
        "    print('ready', os.environ['RANK'], os.getpid())\n"
        "    time.sleep(600)\n",
    )
    job = ddprun.job(script)
    os.kill(job.ready(2)[2], signal.SIGTERM)
    assert job.agreed(143, rank=2)["other_causes"] == []
    assert "did not end within" not in job[0].stderr


def test_a_peers_absence_alone_is_undetermined(ddprun):
    job = ddprun.job(
        "--teardown-timeout", 0.5, *on_rank(1, "echo Connection closed by peer >&2; exit 1")
    )
    evidence = job.agreed(1, kind="undetermined", rank=None)["cause"]["evidence"]
    assert "Connection closed by peer" in evidence[1]


def test_a_known_error_comes_with_advice(ddprun):
    script = ddprun.script(
        "oom.py", "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')\n"
    )
    assert "ddprun: advice: use less GPU memory" in ddprun.run(script, exit_code=1).verdict


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_a_killed_agent(ddprun, victim):
    job = ddprun.job("sh", "-c", f"setsid sleep 600 & {IDLE}", nodes=3)
    job.ready(2)
    job[victim].signal(signal.SIGKILL)
    assert job[victim].wait() == -signal.SIGKILL
    assert "its keeper killed this node's workers" in job[victim].stderr

    others = [node for node in job.nodes if node is not job[victim]]
    for node in others:
        assert node.wait() == 125
        assert (node.report["cause"]["kind"], node.report["cause"]["node_rank"]) == (
            "node_lost",
            victim,
        )
    # Without the server, each node times the job for itself.
    assert others[0].verdict.splitlines()[1:] == others[1].verdict.splitlines()[1:]


def test_killing_the_agents_whole_process_group_leaves_the_keeper_to_clean_up(ddprun):
    job = ddprun.job("sh", "-c", f"setsid sleep 600 & {IDLE}", nodes=1)
    job.ready(2)
    os.killpg(job[0].pid, signal.SIGKILL)
    assert job[0].wait() == -signal.SIGKILL
    assert ddprun.survivors() == {}


def test_killing_by_name_or_by_command_line_would_miss_the_keeper(ddprun):
    job = ddprun.job("sh", "-c", IDLE, nodes=1)
    job.ready(2)
    (keeper,) = children_of(job[0].pid)
    for file in ("comm", "cmdline"):
        assert Path(f"/proc/{keeper}/{file}").read_text().strip("\n\0") == "ddp-keeper"
    job[0].signal(signal.SIGTERM)
    job.agreed(143)


def test_a_killed_keeper(ddprun):
    job = ddprun.job("sh", "-c", f"setsid sleep 600 & {IDLE}")
    job.ready(2)
    os.kill(*children_of(job[1].pid), signal.SIGKILL)
    assert "keeper process" in job.agreed(125, kind="node_lost", node_rank=1)["cause"]["summary"]


@pytest.mark.parametrize("node", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_operators_stop_on_any_node(ddprun, node, number):
    job = ddprun.job("sh", "-c", IDLE)
    job.ready(2)
    job[node].signal(number)
    assert (
        job.agreed(128 + number, kind="stopped", rank=None, node_rank=node)["outcome"] == "stopped"
    )


def test_a_signal_to_agents_and_workers_alike_blames_no_rank(ddprun):
    job = ddprun.job("sh", "-c", IDLE)
    pids = job.ready(2)
    for node in job.nodes:
        node.signal(signal.SIGSTOP)
    for pid in [*pids.values(), job[0].pid, job[1].pid]:
        os.kill(pid, signal.SIGTERM)
    for node in job.nodes:
        node.signal(signal.SIGCONT)
    job.agreed(143, kind="stopped", rank=None)
