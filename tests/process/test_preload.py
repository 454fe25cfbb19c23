"""--preload."""

import json
import os
import signal

import pytest

from harness.paths import OLDEST_PYTHON, PYTHON
from harness.processes import has_exited, wait_until

# A standby that has imported this has nothing left to do but to say that it is ready.
MODULE = """import os
RANK = os.environ.get("RANK")
os.environ["SET_BY_MODULE"] = "1"
if RANK is None:
    print("noise")
    open(f"standby{os.getpid()}", "w").close()
"""
PROGRAM = """import json, os, signal, sys, time
import heavy

sys.stdout.reconfigure(encoding="utf-8")
changing = ("DDPRUN_ATTEMPT", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT")
links = [os.readlink(f"/proc/self/fd/{fd}") for fd in (0, 1, 2)]
print(json.dumps({
    "RANK": os.environ["RANK"], "attempt": int(os.environ["DDPRUN_ATTEMPT"]),
    "warm": heavy.RANK is None, "pid": os.getpid(),
    "same": {
        "argv": sys.argv, "path": sys.path, "name": __name__, "file": __file__,
        "streams": [link.split(":")[0] for link in links],
        "descriptors": len(os.listdir("/proc/self/fd")),
        "leads": os.getsid(0) == os.getpid(), "interrupt": str(signal.getsignal(2)),
        "variables": {name: value for name, value in os.environ.items()
                      if name not in changing},
    }}))
while not os.path.exists(f"end{os.environ['DDPRUN_ATTEMPT']}"):
    time.sleep(0.02)
raise ValueError("bad batch 17")
"""


@pytest.fixture
def start(ddprun):
    ddprun.script("heavy.py", MODULE)
    ddprun.script("program.py", PROGRAM)
    return lambda *words, restarts=1, modules="heavy", **options: ddprun.start(
        "--max-restarts", restarts, "--preload", modules, *words, **options
    )


def is_waiting(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] == "S"


def standbys(folder, count):
    wait_until(lambda: len(list(folder.glob("standby*"))) == count, "the standbys")
    pids = [int(path.name.removeprefix("standby")) for path in folder.glob("standby*")]
    wait_until(lambda: all(has_exited(pid, 0) or is_waiting(pid) for pid in pids), "their imports")
    return pids


def lines_of(node, attempt, count=1):
    node.wait_for(f'"attempt": {attempt}.*}}}}$', count)
    return [line for line in node.json_lines() if line["attempt"] == attempt]


@pytest.mark.parametrize(
    ("program", "python"),
    [(["program.py"], PYTHON), (["-m", "program"], PYTHON), (["program.py"], OLDEST_PYTHON)],
    ids=["script", "module", "oldest"],
)
def test_a_warm_worker_cannot_tell_itself_from_a_cold_one(start, need, tmp_path, program, python):
    need(python.exists(), "needs conda-forge, for an old Python")
    words = ["--nproc-per-node", 2, *program, "a b", "${local_rank}"]
    node = start(*words, env={"PYTHON_EXEC": python})
    pids = standbys(tmp_path, 2)
    (tmp_path / "end0").touch()
    cold, warm = lines_of(node, 0, 2), lines_of(node, 1, 2)
    (tmp_path / "end1").touch()
    assert node.wait() == 1
    assert [line["warm"] for line in cold + warm] == [False, False, True, True]
    assert {line["pid"] for line in warm} == set(pids)
    assert [line["same"] for line in warm] == [line["same"] for line in cold]
    assert "noise" not in node.stdout
    cause = node.report["cause"]
    assert (cause["kind"], cause["summary"]) == ("exception", "ValueError: bad batch 17")
    assert "standby" not in json.dumps(cause) and "sitecustomize" not in node.stderr


def test_every_restart_is_warm(start, tmp_path):
    node = start("program.py", restarts=2)
    for attempt in range(2):
        standbys(tmp_path, attempt + 1)
        (tmp_path / f"end{attempt}").touch()
        assert lines_of(node, attempt + 1)[0]["warm"]
    node.signal(signal.SIGTERM)
    assert node.wait() == 143


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_standby_that_died_or_hangs_is_replaced_by_a_cold_start(start, tmp_path, number):
    node = start("program.py")
    os.kill(standbys(tmp_path, 1)[0], number)
    if number == signal.SIGKILL:
        node.wait_for("the standby for local rank 0 .* died")
    (tmp_path / "end0").touch()
    assert not lines_of(node, 1)[0]["warm"]
    node.signal(signal.SIGTERM)
    assert node.wait() == 143


def test_a_module_that_cannot_be_imported_is_named_once(start, tmp_path):
    node = start("--nproc-per-node", 2, "program.py", modules="heavy,no_such_module")
    node.wait_for("restarts will be cold: import no_such_module raised ModuleNotFoundError")
    (tmp_path / "end0").touch()
    assert [line["warm"] for line in lines_of(node, 1, 2)] == [False, False]
    node.signal(signal.SIGTERM)
    assert node.wait() == 143
    assert node.stderr.count("will be cold") == 1


def test_standbys_die_with_a_killed_agent(ddprun, start, tmp_path):
    node = start("program.py")
    standbys(tmp_path, 1)
    node.signal(signal.SIGKILL)
    wait_until(lambda: not ddprun.survivors(), "everything to end")


def test_a_python_that_ignores_the_hook_gets_no_standby(ddprun, start):
    isolated = ddprun.script("python-isolated", f'#!/bin/sh\nexec {PYTHON} -I "$@"\n')
    script = ddprun.script("once.py", "import time\nopen('runs', 'a').write('x')\ntime.sleep(2)\n")
    assert start(script, env={"PYTHON_EXEC": isolated}).wait() == 0
    assert (ddprun.directory / "runs").read_text() == "x"


@pytest.mark.parametrize(
    ("words", "text"),
    [
        (["--preload", "torch", "true"], "is for a Python script"),
        (["--preload", "torch", "--no-python-hook", "-m", "json"], "drop --no-python-hook"),
        (["--preload", "a/b.py", "-m", "json"], "Python modules between commas"),
    ],
)
def test_what_cannot_be_preloaded_is_refused(ddprun, words, text):
    assert text in ddprun.command("--max-restarts", 1, *words, exit_code=2).stderr
