"""--preload."""

import json
import os
import signal
import subprocess

import pytest

from harness.paths import OLDEST_PYTHON, PYTHON
from harness.processes import has_exited, wait_until

# A standby that has imported this has nothing left to do but to say that it is ready.
MODULE = """import os
IS_WARM = "DDPRUN_AGENT_SOCKET" not in os.environ
os.environ["SET_BY_MODULE"] = "1"
print("noise")
{more}
if IS_WARM:
    os.mknod(f"standby{{os.getpid()}}")
"""
PROGRAM = """import json, os, signal, sys, time
import heavy

sys.stdout.reconfigure(encoding="utf-8")
changing = ("DDPRUN_ATTEMPT", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT",
            "TORCHELASTIC_ERROR_FILE", "PMI_PORT", "PMIX_NAMESPACE", "PMIX_SERVER_URI21",
            "PMIX_SERVER_URI3", "PMIX_SERVER_URI41")
links = [os.readlink(f"/proc/self/fd/{fd}") for fd in (0, 1, 2)]
print(json.dumps({
    "RANK": os.environ["RANK"], "attempt": int(os.environ["DDPRUN_ATTEMPT"]),
    "warm": heavy.IS_WARM, "pid": os.getpid(), "value": heavy.VALUE,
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
    ddprun.script("heavy.py", MODULE.format(more="VALUE = os.environ['RANK']"))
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
    assert [line["value"] for line in warm] == ["0", "1"]
    assert node.stdout.count("noise") == 4
    cause = node.report["cause"]
    assert (cause["kind"], cause["summary"]) == ("exception", "ValueError: bad batch 17")
    assert "standby" not in json.dumps(cause) and "sitecustomize" not in node.stderr


HOME = "VALUE = os.environ.get('CACHE_HOME')"
SET_HOME = "os.environ['CACHE_HOME'] = 'scratch'"
# What the program does before its import, what the module does, what happens between the attempts,
# the value that a cold worker would find, and why it must be cold.
DEPENDENCIES = {
    "a variable": (SET_HOME, HOME, "", "scratch", "starts cold, .* sets CACHE_HOME before it imp"),
    "a variable, only on a restart": (
        f"if os.environ['DDPRUN_ATTEMPT'] == '1': {SET_HOME}",
        *(HOME, "", "scratch", "starts again cold, because the program sets CACHE_HOME"),
    ),
    "another variable": ("os.environ['OTHER'] = '1'", HOME, "", None, None),
    "a variable that the module sets": (
        "os.environ['SET_BY_MODULE'] = '0'",
        *("VALUE = None", "", None, None),
    ),
    "the directory": (
        "os.chdir('sub')",
        *(
            "VALUE = os.path.basename(os.getcwd())",
            "touch sub/end0",
            "sub",
            "its working directory",
        ),
    ),
    "the path": (
        "sys.path.insert(0, 'sub')",
        *("VALUE = 1", "echo 'VALUE, IS_WARM = 2, False' > sub/heavy.py", 2, "another heavy on"),
    ),
    "a harmless path": ("sys.path.append('sub')", "VALUE = 1", "", 1, None),
    "its source": ("", "VALUE = 1", "echo 'VALUE = 2' >> heavy.py", 2, "heavy.py has changed"),
    "a checkpoint": ("", "VALUE = os.path.exists('last')", "touch last", True, "last has changed"),
    "a seed": (
        "import random; random.seed(1)",
        *("import random; VALUE = random.randrange(1000)", "", 137, "runs line 2 of program.py"),
    ),
    "a patched module": (
        "json.LR = 5",
        "import json; VALUE = json.LR if not IS_WARM else 1",
        "",
        5,
        "runs line 2",
    ),
    "its arguments": (
        "sys.argv += ['-x']",
        "import sys; VALUE = sys.argv[1:]",
        "",
        ["-x"],
        "runs line 2",
    ),
    "another module of its own": (
        "import seeding",
        *("import random; VALUE = random.randrange(1000)", "", 137, "runs line 2 of seeding.py"),
    ),
    "another library": (
        "import tqdm",
        "VALUE = 1",
        "",
        1,
        "imports tqdm, which is not in --preload",
    ),
    "definitions": (
        "HERE = os.path.dirname(__file__)\ndef seed(): os.system('x')",
        "VALUE = 1",
        "",
        1,
        None,
    ),
    "a file's access": (
        "",
        "VALUE = os.access('last', os.R_OK)",
        "touch last",
        True,
        "last has ch",
    ),
    "a folder": ("", "VALUE = os.listdir('sub')", "touch sub/a", ["a"], "sub has changed"),
}


@pytest.mark.parametrize("case", DEPENDENCIES.values(), ids=DEPENDENCIES)
def test_a_restart_is_cold_exactly_where_a_warm_one_would_differ(ddprun, start, tmp_path, case):
    before, inside, between, value, why = case
    (tmp_path / "sub").mkdir()
    ddprun.script("seeding.py", "import random\nrandom.seed(1)\n")
    ddprun.script("heavy.py", MODULE.format(more=inside))
    ddprun.script("program.py", PROGRAM.replace("import heavy", f"{before}\nimport heavy"))
    node = start("program.py")
    standbys(tmp_path, 1)
    subprocess.run(between, shell=True, cwd=tmp_path, check=True)
    (tmp_path / "end0").touch()
    (cold,), (second,) = lines_of(node, 0), lines_of(node, 1)
    assert (second["value"], second["warm"]) == (value, why is None)
    if why:
        node.wait_for(why)
    else:
        assert second["same"] == cold["same"]
    node.signal(signal.SIGTERM)
    assert node.wait() == 143


@pytest.mark.parametrize(
    ("inside", "why"),
    [("os.environ['MASTER_PORT']", "reads MASTER_PORT"), ("dict(os.environ)", "copies the env")],
)
def test_a_module_that_depends_on_its_attempt_is_not_preloaded(ddprun, start, inside, why):
    ddprun.script("heavy.py", MODULE.format(more=f"VALUE = len({inside})"))
    node = start("program.py")
    node.wait_for(f"restarts will be cold: import heavy {why}")
    node.signal(signal.SIGTERM)
    assert node.wait() == 143


@pytest.mark.slow
@pytest.mark.usefixtures("long_run")
def test_pytorch_and_lightning_restart_warm_and_know_their_rank(ddprun, start, tmp_path):
    inside = """import torch, torch._dynamo
from lightning.pytorch.utilities import rank_zero_only
VALUE = rank_zero_only.rank"""
    ddprun.script("heavy.py", MODULE.format(more=inside))
    node = start("--nproc-per-node", 2, "program.py", modules="torch,torch._dynamo,lightning,heavy")
    standbys(tmp_path, 2)
    lines_of(node, 0, 2)
    (tmp_path / "end0").touch()
    assert [(each["warm"], each["value"]) for each in lines_of(node, 1, 2)] == [
        (True, 0),
        (True, 1),
    ]
    node.signal(signal.SIGTERM)
    assert node.wait() == 143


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


@pytest.mark.parametrize(
    "deed", ["open('log', 'w')", "logging.FileHandler('log', 'w')", "os.remove('log')"]
)
def test_a_standby_leaves_the_running_attempts_files_alone(ddprun, start, tmp_path, deed):
    (tmp_path / "log").write_text("kept")
    ddprun.script("heavy.py", MODULE.format(more=f"import logging\nVALUE = 1\nif IS_WARM: {deed}"))
    node = start("program.py")
    node.wait_for("restarts will be cold: import heavy .* could disturb the running job")
    assert (tmp_path / "log").read_text() == "kept"
    node.signal(signal.SIGTERM)
    assert node.wait() == 143
