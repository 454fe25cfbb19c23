"""The hook must see every ending, and otherwise not be seen."""

import json
import os
import sys

import pytest

from harness.paths import BUILT_WORKERS, OLDEST_PYTHON, PYTHON, WORKERS


@pytest.fixture(params=["oldest", "newest"])
def python(request, need):
    if request.param == "oldest":
        need(
            OLDEST_PYTHON.exists(),
            "scripts/test gets Python 3.9 from conda-forge, which is not at hand",
        )
    return {"PYTHON_EXEC": OLDEST_PYTHON if request.param == "oldest" else PYTHON}


# With stderr gone, only the hook can know.
MUTE = "import os, sys, time\nos.dup2(os.open(os.devnull, os.O_WRONLY), 2)\n"


@pytest.mark.parametrize(
    ("source", "summary"),
    [
        ("raise ValueError('caf\\xe9 \\udcff')", "ValueError: café ?"),
        ("sys.excepthook = lambda *_: None\n1 / 0", "ZeroDivisionError: division by zero"),
        (
            "sys.excepthook = lambda *_: time.sleep(600)\n1 / 0",
            "ZeroDivisionError: division by zero",
        ),
        ("import no_such_module", "ModuleNotFoundError: No module named 'no_such_module'"),
        (
            "try:\n  {}['a']\nexcept KeyError as e:\n  raise OSError('wrapped') from e",
            "OSError: wrapped",
        ),
    ],
)
def test_an_uncaught_exception(ddprun, python, source, summary):
    node = ddprun.run(
        "--teardown-timeout", 0.5, ddprun.script("a.py", MUTE + source), env=python, exit_code=1
    )
    assert node.report["cause"]["summary"] == summary
    assert 'a.py", line' in node.verdict


def test_a_module_and_a_syntax_error(ddprun, python):
    ddprun.script("entry.py", MUTE + "raise KeyError(3)")
    assert (
        ddprun.run("-m", "entry", env=python, exit_code=1).report["cause"]["summary"]
        == "KeyError: 3"
    )
    node = ddprun.run(ddprun.script("broken.py", "def f(:\n"), env=python, exit_code=1)
    assert node.report["cause"]["summary"].startswith("SyntaxError")


UNWINDING = """
import ctypes, os, sys, time
class Cleanup:
    def __enter__(self): pass
    def __exit__(self, *_):
        # PyDLL keeps the GIL, so the hook cannot answer meanwhile.
        ctypes.PyDLL(None).system(f"touch unwinding; sleep {sys.argv[1]}".encode())
        time.sleep(600)
rank = os.environ["RANK"]
if rank == "0":
    while not os.path.exists("unwinding"):
        time.sleep(0.01)
    raise RuntimeError("Connection closed by peer")
if rank == "1":
    with Cleanup():
        raise ValueError("the real one")
if rank == "2":
    try:
        raise OSError("handled long ago")
    except OSError:
        time.sleep(600)
"""


@pytest.mark.parametrize("mute_for", [0, 0.7])
def test_an_unwinding_exception_outranks_a_handled_one_and_a_finished_rank(
    ddprun, python, mute_for
):
    script = ddprun.script("unwinding.py", UNWINDING)
    job = ddprun.job("--teardown-timeout", 1, script, mute_for, env=python)
    job.agreed(1, kind="exception", rank=1, summary="ValueError: the real one")


LATE_AND_INNOCENT = """
import ctypes, os, time
rank = os.environ["RANK"]
if rank == "2":
    ctypes.PyDLL(None).system(b"touch mute; sleep 0.7")
    time.sleep(600)
while not os.path.exists("mute"):
    time.sleep(0.01)
if rank == "0":
    raise RuntimeError("Connection closed by peer")
"""


def test_a_late_answer_that_shows_nothing_ends_the_wait_for_it(ddprun):
    script = ddprun.script("late.py", LATE_AND_INNOCENT)
    job = ddprun.job("--teardown-timeout", 600, script, nodes=3, workers=1)
    job.agreed(1, kind="early_exit", rank=1)


@pytest.mark.parametrize("path", [None, "own"])
def test_the_worker_and_its_children_see_no_trace(ddprun, python, tmp_path, path):
    (tmp_path / "own").mkdir()
    ddprun.script("own/sitecustomize.py", "print('own sitecustomize')\nMARK = 1\n")
    script = ddprun.script(
        "look.py",
        "import json, os, subprocess, sys\n"
        "look = ' -c \"import sys; print(sorted(sys.modules))\"'\n"
        "child = subprocess.getoutput(sys.executable + look)\n"
        "print(json.dumps({'RANK': 0, 'path': sys.path, 'variable': os.environ.get('PYTHONPATH'),\n"
        "  'child': child, 'mark': getattr(sys.modules.get('sitecustomize'), 'MARK', 0)}))\n",
    )
    env = python | {"PYTHONPATH": path}
    hooked, plain = (ddprun.run(*flags, script, env=env) for flags in ([], ["--no-python-hook"]))
    assert hooked.stdout == plain.stdout
    assert (
        hooked.json_lines()[0]["mark"]
        == hooked.stdout.count("own sitecustomize\n")
        == (1 if path else 0)
    )


def test_it_imports_nothing_but_built_in_modules(ddprun, python):
    # Yama's permission can only be given through ctypes.
    has_yama = os.path.exists("/proc/sys/kernel/yama")
    script = ddprun.script(
        "modules.py", f"import sys{', ctypes' * has_yama}\nprint(*sys.modules)\n"
    )
    hooked, plain = (
        set(ddprun.run(*flags, script, env=python).stdout.split())
        for flags in ([], ["--no-python-hook"])
    )
    assert "_ddprun_hook" in hooked
    own = {"_ddprun_hook", "_ddprun_hook.finders", "_ddprun_hook.link", "sitecustomize"}
    own |= {"_ddprun_hook.tracing"} if has_yama else set()
    assert hooked - plain <= own | {"_socket", "atexit", "faulthandler"}


def test_a_short_script_succeeds_however_late_threads_start(ddprun, python):
    # With freed memory overwritten, a thread that uses it is sure to crash.
    variables = f"LD_PRELOAD={BUILT_WORKERS / 'liblate_threads.so'}", "MALLOC_PERTURB_=165"
    script = "import _thread; print(_thread._count())"
    assert ddprun.run("env", *variables, python["PYTHON_EXEC"], "-c", script).stdout == "1\n"


@pytest.mark.parametrize(
    ("ending", "code"),
    [("sys.exit(3)", 3), ("try: sys.exit(3)\nexcept SystemExit: pass", 0), ("1 / 0", 1)],
)
def test_a_file_that_is_left_open_is_flushed(ddprun, python, tmp_path, ending, code):
    text = f"import sys\nlog = open('log', 'w')\nlog.write('kept')\n{ending}"
    ddprun.run(ddprun.script("open.py", text), env=python, exit_code=code)
    assert (tmp_path / "log").read_text() == "kept"


def test_no_python_hook_adds_nothing(ddprun):
    environment = ddprun.run("--no-python-hook", "env").stdout
    assert "PYTHONPATH" not in environment
    assert "DDPRUN_CRASH_FILE" not in environment


FORKING = """
import ctypes, os, sys
for ending in (lambda: 1 / 0, lambda: ctypes.string_at(0), sys.exit):
    if (pid := os.fork()) == 0:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        ending()
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
"""


def test_fork_is_silent_and_a_childs_end_is_not_the_workers(ddprun, python):
    node = ddprun.run(
        ddprun.script("forking.py", FORKING), env=python | {"PYTHONWARNINGS": "always"}
    )
    assert node.stdout.split() == ["1", "-11", "0"]
    assert len(node.stderr.splitlines()) == 2, node


def test_a_fork_beside_the_users_own_thread_still_warns(ddprun):
    script = "import threading, time\n"
    script += "threading.Thread(target=time.sleep, args=(9,), daemon=True).start()\n"
    node = ddprun.run(ddprun.script("forking.py", script + FORKING))
    assert ("multi-threaded" in node.stderr) == (sys.version_info >= (3, 12))


@pytest.mark.slow
def test_dataloader_workers_see_the_same_with_and_without_it(ddprun):
    script = ddprun.script(
        "loading.py",
        "import torch\n"
        "if __name__ == '__main__':\n"
        "    for method in ('fork', 'spawn'):\n"
        "        options = {'num_workers': 2, 'multiprocessing_context': method}\n"
        "        loader = torch.utils.data.DataLoader(range(8), **options)\n"
        "        print(int(sum(loader)))\n",
    )
    env = {"PYTHONWARNINGS": "always", "OMP_NUM_THREADS": 1}
    hooked, plain = (ddprun.run(*flags, script, env=env) for flags in ([], ["--no-python-hook"]))
    assert hooked.stdout == plain.stdout == "28\n28\n"
    assert hooked.stderr.splitlines()[1:-1] == plain.stderr.splitlines()[1:-1]


@pytest.mark.parametrize(
    "mischief",
    [
        "os.closerange(3, 100); mine = [open('mine', 'w') for _ in range(9)]; time.sleep(1.2)",
        "sys.modules.clear()",
        "os.execv(sys.executable, [sys.executable, '-c', 'print(\"done\")'])",
    ],
)
def test_it_cannot_break_the_worker(ddprun, python, tmp_path, mischief):
    node = ddprun.run(
        ddprun.script("a.py", f"import os, sys, time\n{mischief}\nprint('done')\n"), env=python
    )
    assert node.stdout == "done\n"
    assert len(node.stderr.splitlines()) == 2, node
    assert not (tmp_path / "mine").exists() or (tmp_path / "mine").read_text() == ""


def test_an_unreachable_agent_is_no_matter(ddprun):
    node = ddprun.run(
        "env", "DDPRUN_AGENT_SOCKET=@nobody", PYTHON, "-Xdev", WORKERS / "show_environment.py"
    )
    assert "PYTHONPATH" not in json.loads(node.stdout)
    assert len(node.stderr.splitlines()) == 2, node


def test_a_wrapper_may_survive_its_programs_exception(ddprun):
    wrapper = '"$0" -c "1 / 0" || "$0" -c "print(\'second try\')"'
    assert ddprun.run("sh", "-c", wrapper, PYTHON).stdout == "second try\n"


@pytest.mark.parametrize("rest", ["| cat", "; true", "; sleep 1.2"])
def test_an_exception_behind_a_wrapper_that_loses_the_code_is_a_failure(ddprun, rest):
    node = ddprun.run("sh", "-c", f'"$0" -c "1 / 0" {rest}', PYTHON, exit_code=1)
    assert node.report["cause"]["summary"] == "ZeroDivisionError: division by zero"
    assert "its wrapper exited with code 0" in node.verdict


def test_a_failed_program_that_hangs_behind_a_wrapper_ends_the_job(ddprun):
    script = ddprun.script("a.py", "import atexit, time\natexit.register(time.sleep, 600)\n1 / 0\n")
    node = ddprun.run(
        "--teardown-timeout", 0.2, "sh", "-c", '"$@"; true', "sh", PYTHON, script, exit_code=1
    )
    assert node.report["cause"]["summary"] == "ZeroDivisionError: division by zero"
