"""Signals that do not end the job, and Unix habits."""

import signal

import pytest

COUNTING = """
import os, signal, time
counts = {signal.SIGUSR1: 0, signal.SIGUSR2: 0}
def count(number, _):
    counts[number] += 1
    os.write(1, b"got %d %d\\n" % tuple(counts.values()))
if os.environ["RANK"] != "3":
    for number in counts:
        signal.signal(number, count)
print("ready", os.environ["RANK"], os.getpid(), flush=True)
while not os.path.exists("go"):
    time.sleep(0.01)
"""


@pytest.mark.parametrize("receivers", [[0], [1], [0, 1]])
def test_usr1_and_usr2_reach_each_handler_once_and_the_job_goes_on(ddprun, receivers):
    script = ddprun.script("counting.py", COUNTING)
    job = ddprun.job("sh", "-c", '"$PYTHON_EXEC" "$0"; exit', script)
    job.ready(2)
    for number, line in ((signal.SIGUSR1, "got 1 0"), (signal.SIGUSR2, "got 1 1")):
        for receiver in receivers:
            job[receiver].signal(number)
        job[0].wait_for(line, 2)
        job[1].wait_for(line)
    ddprun.go()
    job.agreed(0)
    assert [node.stdout.count("got") for node in job.nodes] == [4, 2]
    assert "SIGUSR1 was not sent to rank 3" in job[1].stderr


def test_a_signal_in_signals_to_handle_is_forwarded_and_ends_the_job(ddprun):
    flags = ["--signals-to-handle", "SIGTERM,SIGUSR1", "--shutdown-timeout", 1]
    job = ddprun.job(*flags, ddprun.script("counting.py", COUNTING), workers=1)
    job.ready(1)
    job[1].signal(signal.SIGUSR1)
    job.agreed(128 + signal.SIGUSR1, kind="stopped")
    assert all("got 1 0" in node.stdout for node in job.nodes)


def test_nohup_is_honoured(ddprun):
    job = ddprun.job(ddprun.script("counting.py", COUNTING), workers=1, prefix=["nohup"])
    job.ready(1)
    job[0].signal(signal.SIGHUP)
    job[0].signal(signal.SIGUSR1)
    job[1].wait_for("got 1 0")
    ddprun.go()
    job.agreed(0)
