"""Programs that catch their errors, and wrappers that carry on or are not shells."""

import signal

import pytest

from harness.paths import OLDEST_PYTHON, PYTHON, WORKERS

CATCHING = """
import os, sys, time
def main():
    try:
        if os.environ["RANK"] == "1":
            raise ValueError("the real cause")
        while not os.path.exists("gone"):
            time.sleep(0.01)
        raise RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")
    except Exception:
        sys.exit(4)
    finally:
        if os.environ["RANK"] == "1":
            open("gone", "w").close()
            time.sleep(float(sys.argv[1]))
main()
"""


# As a library's thread does when it loses a peer while Python shuts down.
COMPLAINS_LATE = """
import os, sys, time
class Library:
    def __del__(self, os=os, time=time, open=open):
        open("gone", "w").close()
        while not os.access("missed", os.F_OK):
            time.sleep(0.01)
        os.write(2, b"UNAVAILABLE: Connection reset by peer\\n")
if os.environ["RANK"] == "1":
    library = Library()
    print("no data", file=sys.stderr)
    sys.exit(3)
while not os.path.exists("gone"):
    time.sleep(0.01)
os.system(f"(tail --pid {os.getpid()} -s 0.01 -f /dev/null; touch missed) &")
raise RuntimeError("[gloo/transport/tcp/pair.cc] Connection closed by peer")
"""


def test_what_is_printed_after_a_program_has_ended_does_not_explain_its_exit(ddprun):
    job = ddprun.job(ddprun.script("late.py", COMPLAINS_LATE), workers=1)
    job.agreed(3, kind="exit", rank=1, summary="exited with code 3: no data")


@pytest.mark.parametrize("clean_up", [0, 600])
def test_an_error_that_is_caught_in_silence_and_turned_into_an_exit(ddprun, clean_up):
    job = ddprun.job(
        "--teardown-timeout", 1, ddprun.script("catching.py", CATCHING), clean_up, workers=1
    )
    report = job.agreed(4, rank=1, summary="ValueError: the real cause")
    assert report["other_causes"] == []


@pytest.mark.parametrize("python", [PYTHON, OLDEST_PYTHON])
@pytest.mark.parametrize(("status", "code"), [("'bad config'", 1), ("3", 3)])
def test_an_exit_that_a_thread_holds_up_ends_the_job(ddprun, need, python, status, code):
    need(python.exists(), "Python 3.9 comes from conda-forge")
    text = "import sys, threading\nthreading.Thread(target=threading.Event().wait).start()\n"
    text += f"sys.exit({status})"
    node = ddprun.run(ddprun.script("held.py", text), env={"PYTHON_EXEC": python}, exit_code=code)
    assert (node.report["cause"]["kind"], node.report["cause"]["summary"]) == (
        "exit",
        f"SystemExit: {status.strip(chr(39))}",
    )


def test_an_exit_that_was_caught_is_no_failure(ddprun):
    text = """
import pickle, sys, threading, time
assert pickle.loads(pickle.dumps(sys.exit)) is sys.exit
try:
    sys.exit(2)
except SystemExit as caught:
    assert caught.code == 2
threading.Thread(target=time.sleep, args=(2.5,)).start()
"""
    assert len(ddprun.run(ddprun.script("caught.py", text)).stderr.splitlines()) == 2


PROBE = '"$PYTHON_EXEC" -c "import apex" 2>/dev/null || echo no apex; sleep 1; '


@pytest.mark.parametrize(
    ("ending", "code", "shown"),
    [("echo disk full >&2; exit 7", 7, "exited with code 7"), ("kill -SEGV ${$}", 139, "SIGSEGV")],
)
def test_a_probe_that_failed_earlier_is_not_the_cause(ddprun, ending, code, shown):
    verdict = ddprun.run("sh", "-c", PROBE + ending, exit_code=code).verdict
    assert shown in verdict and "ModuleNotFoundError" not in verdict


def test_a_wrapper_that_fails_with_its_probes_code_has_its_last_line_shown(ddprun):
    assert (
        "disk full"
        in ddprun.run("sh", "-c", PROBE + "echo disk full >&2; exit 1", exit_code=1).verdict
    )


def test_a_probe_that_failed_earlier_is_no_alarm(ddprun):
    assert "apex" not in ddprun.run("sh", "-c", PROBE + "true").stderr


def test_a_stop_reaches_the_program_behind_a_python_wrapper(ddprun):
    text = "import subprocess, sys\nsubprocess.run([sys.executable, sys.argv[1]])"
    node = ddprun.start(ddprun.script("wrapper.py", text), WORKERS / "signal_counter.py")
    node.wait_for("ready")
    node.signal(signal.SIGTERM)
    assert node.wait() == 143
    assert node.stdout.count("got SIGTERM") == node.stdout.count("saved") == 1


@pytest.mark.parametrize("agent_is_late", [False, True])
def test_a_python_program_that_reads_a_failed_ones_output_hides_nothing(ddprun, agent_is_late):
    ddprun.script("train.py", "import os; open('pid', 'w').write(str(os.getpid())); 1 / 0")
    late = "cat; while kill -0 $(cat pid) 2>/dev/null; do sleep 0.01; done; sleep 0.1"
    reader = f"{PYTHON} -c pass"
    if agent_is_late:
        # The keeper is the worker's parent, and the agent is the keeper's.
        agent = "$(cut -d' ' -f4 /proc/$PPID/stat)"
        reader = f"kill -STOP {agent}; {reader}; kill -CONT {agent}"
    line = f"{PYTHON} train.py | ({late}; {reader})"
    assert "ZeroDivisionError" in ddprun.run("bash", "-c", line, exit_code=1).verdict


@pytest.mark.parametrize("shell", ["bash", "sh"])
def test_an_exception_in_all_that_a_shell_waits_for_is_a_failure(ddprun, shell):
    ddprun.script("train.py", "1 / 0")
    node = ddprun.run(shell, "-c", f"{PYTHON} train.py & wait", exit_code=1)
    assert "ZeroDivisionError" in node.verdict


def test_an_exception_in_a_background_helper_gets_a_warning(ddprun):
    ddprun.script("helper.py", "1 / 0")
    line = f"{PYTHON} helper.py & tail -s 0.01 -f --pid $! /dev/null; wait"
    node = ddprun.run("bash", "-c", line)
    assert "rank 0 ended on an error: ZeroDivisionError" in node.stderr


def test_the_error_of_the_background_program_that_ends_last_is_shown(ddprun):
    wait = "import os, time\nopen('began', 'w')\nwhile not os.path.exists('over'): time.sleep(0.01)"
    ddprun.script("train.py", wait + "\nraise ValueError('bad batch')")
    helper = f"until [ -e began ]; do sleep 0.01; done; {PYTHON} -c 1/0; touch over"
    line = f"{PYTHON} train.py & trainer=$!; ({helper}) & wait $trainer"
    assert "ValueError: bad batch" in ddprun.run("sh", "-c", line, exit_code=1).verdict
