"""Ending a job: politely first, and then completely."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from harness import cgroups
from harness.paths import PYTHON
from harness.processes import children_of, wait_for_exit, wait_until

CHECKPOINTING = """
import os, signal, subprocess, sys, time
helper = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
signals = []
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, lambda number, _: signals.append(number))
print("ready", os.environ["RANK"], os.getpid(), flush=True)
while not signals:
    time.sleep(0.01)
print("saving", flush=True)
while not os.path.exists("saved"):
    time.sleep(0.01)
print("helper says", helper.communicate(b"intact")[0].decode(), "after", signals, flush=True)
"""


@pytest.mark.parametrize("hook", [[], ["--no-python-hook"]])
@pytest.mark.parametrize(
    "wrapper",
    [
        'exec "$@"',
        '"$@"; echo "wrapper ends with $?"',
        """tail -f /dev/null & sh -c '"$@" | cat' inner "$@"; echo "wrapper ends with $?" """,
    ],
)
def test_a_stop_lets_the_training_process_finish_with_its_helpers(ddprun, tmp_path, wrapper, hook):
    script = ddprun.script("checkpointing.py", CHECKPOINTING)
    job = ddprun.job(*hook, "bash", "-c", wrapper, "wrapper", PYTHON, script, workers=1)
    job.ready(1)
    job[1].signal(signal.SIGTERM)
    for node in job.nodes:
        node.wait_for("waiting up to 30s for workers to end")
        node.wait_for("saving")
        node.signal(signal.SIGTERM)  # as Slurm repeats it
    (tmp_path / "saved").touch()
    job.agreed(143, kind="stopped")
    for node in job.nodes:
        assert "helper says intact after [15]" in node.stdout
        assert ("wrapper ends with 0" in node.stdout) == ("wrapper ends" in wrapper)


def test_the_grace_is_held_for_the_training_process_when_its_wrapper_is_gone(ddprun, tmp_path):
    script = ddprun.script("checkpointing.py", CHECKPOINTING)
    job = ddprun.job(
        "bash",
        "-c",
        'echo "wrapper ${$}"; "$@"; true',
        "wrapper",
        PYTHON,
        script,
        nodes=1,
        workers=1,
    )
    job.ready(1)
    job[0].signal(signal.SIGTERM)
    job[0].wait_for("saving")
    wrapper = int(*job[0].wait_for(r"wrapper (\d+)"))
    os.kill(wrapper, signal.SIGKILL)
    wait_for_exit(wrapper)
    job[0].wait_for("waiting up to")
    (tmp_path / "saved").touch()
    job.agreed(143)
    assert "helper says intact" in job[0].stdout


def is_asleep(shell):
    return [Path(f"/proc/{pid}/comm").read_text() for pid in children_of(shell)] == ["sleep\n"]


def test_a_script_that_is_the_worker_itself_runs_its_trap(ddprun):
    job = ddprun.job(
        "bash",
        "-c",
        'trap "echo trapped; exit" TERM; echo "ready $RANK ${$}"; while :; do sleep 600; done',
    )
    # Bash runs its trap only when the command that it waits for has ended.
    for pid in job.ready(2).values():
        wait_until(lambda pid=pid: is_asleep(pid), "the shell to start its sleep")
    job[0].signal(signal.SIGTERM)
    job.agreed(143)
    assert [node.stdout.count("trapped") for node in job.nodes] == [2, 2]


def test_a_second_ctrl_c_kills_on_every_node(ddprun):
    job = ddprun.job("--shutdown-timeout", 600, ddprun.script("checkpointing.py", CHECKPOINTING))
    job.ready(2)
    job[1].signal(signal.SIGINT)
    job[1].wait_for("press Ctrl-C again")
    job[1].signal(signal.SIGINT)
    job.agreed(130, kind="stopped")


def test_workers_that_overrun_the_grace_are_killed(ddprun):
    job = ddprun.job("--shutdown-timeout", 0.3, ddprun.script("checkpointing.py", CHECKPOINTING))
    job.ready(2)
    job[0].signal(signal.SIGTERM)
    job.agreed(143)
    assert all("did not end within 0.3s (--shutdown-timeout)" in node.stderr for node in job.nodes)


def test_a_stopped_worker_is_woken_to_take_its_signal(ddprun):
    job = ddprun.job(
        "--teardown-timeout", 600, "sh", "-c", 'echo "ready $RANK ${$}"; exec sleep 600'
    )
    pids = job.ready(2)
    os.kill(pids[1], signal.SIGSTOP)
    os.kill(pids[2], signal.SIGKILL)
    job.agreed(137, rank=2)


ESCAPES = """
setsid sleep 600 &
(nohup setsid sh -c 'trap "" TERM; sleep 600 & sleep 600' >/dev/null 2>&1 &)
setsid env -i "DDPRUN_TEST_MARKER=$DDPRUN_TEST_MARKER" sleep 600 <&- >&- 2>&- &
hop() { [ "$1" -lt 2000 ] && { (hop $(($1 + 1))) & }; }
(hop 0)
"""


@pytest.mark.parametrize("exit_code", [0, 3])
def test_everything_that_descends_from_the_job_is_swept(ddprun, exit_code):
    ddprun.job("bash", "-c", f"{ESCAPES}exit {exit_code}").agreed(exit_code)
    assert ddprun.survivors() == {}


USES_OPENMP = """
import glob, os, subprocess, sys, time, torch
torch.ones(1 << 20).sum()
own = glob.glob(f"/dev/shm/*_{os.getpid()}_*")
if len(sys.argv) > 1:
    print(*own, flush=True)
    time.sleep(600)
helper = subprocess.Popen([sys.executable, __file__, "helper"], stdout=subprocess.PIPE)
print(*own, helper.stdout.readline().decode(), flush=True)
os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; exit $?', "wrapper", PYTHON]])
def test_killed_processes_leave_no_openmp_files(ddprun, need, wrapper):
    node = ddprun.run(*wrapper, ddprun.script("openmp.py", USES_OPENMP), exit_code=137)
    files = node.stdout.split()
    need(files, "a PyTorch with LLVM's or Intel's OpenMP, as conda-forge's")
    assert [os.path.exists(each) for each in files] == [False, False]


@pytest.mark.parametrize("kill_keeper", [False, True])
def test_nothing_else_is_swept(ddprun, kill_keeper):
    # The shell becomes ddprun, so the bystander is ddprun's own child.
    prefix = ["sh", "-c", 'sleep 600 >&- 2>&- & echo "bystander $!"; exec "$@"', "sh"]
    neighbour = ddprun.start("sh", "-c", "echo up; exec sleep 600")
    neighbour.wait_for("^up")
    fault = "kill -KILL $PPID; sleep 600" if kill_keeper else "exit 3"
    node = ddprun.run(
        "sh",
        "-c",
        f"setsid sleep 600 & {fault}",
        prefix=prefix,
        exit_code=125 if kill_keeper else 3,
    )

    neighbour.signal(signal.SIGTERM)
    assert neighbour.wait() == 143
    assert list(ddprun.kill_survivors()) == [int(*node.wait_for(r"bystander (\d+)"))]
    wait_until(lambda: not ddprun.survivors(), "the bystander to end")


def test_a_process_that_cannot_be_killed_is_named(ddprun, need):
    freezer = cgroups.own_cgroup("freezer")
    need(freezer, "needs root and the cgroup v1 freezer, which holds off even SIGKILL")
    worker = 'echo "ready $RANK ${$}"; exec sleep 600'
    job = ddprun.job("--teardown-timeout", 0.2, "sh", "-c", worker, workers=1)
    pids = job.ready(1)
    with cgroups.frozen(freezer, pids[1]):
        os.kill(pids[0], signal.SIGKILL)
        job.agreed(137, rank=0)
    assert f"pid {pids[1]} (" in job[1].wait_for(".* could not be killed within 5s")[0]


def test_a_delegated_cgroup_is_used_and_removed(ddprun, need):
    unified = cgroups.own_cgroup("")
    need(unified, "needs root, to create a cgroup")
    worker = ["sh", "-c", "trap '' TERM; setsid sleep 600 & grep ^0:: /proc/self/cgroup"]
    with cgroups.child_of(unified) as group:
        assert ddprun.run(*worker, prefix=cgroups.entering(group)).stdout.endswith(
            f"/{group.name}\n"
        )
        os.setxattr(group, "user.delegate", b"1")
        assert (
            f"/{group.name}/ddprun-" in ddprun.run(*worker, prefix=cgroups.entering(group)).stdout
        )
        assert list(group.glob("ddprun-*")) == []


FLOOD = 'echo "ready $RANK ${$}" >&2; exec yes'


def test_a_blocked_stdout_does_not_stop_supervision(ddprun):
    reader, writer = os.pipe()
    job = ddprun.job("sh", "-c", FLOOD, stdout=writer)
    pids = job.ready(2)
    for pid in pids.values():
        wait_until(
            lambda pid=pid: "pipe_write" in open(f"/proc/{pid}/wchan").read(), "a blocked worker"
        )
    os.kill(pids[3], signal.SIGKILL)
    for node in job.nodes:
        node.wait_for("root cause: rank 3")
        wait_until(node.report_file.exists, "the report")
        assert node.report["cause"]["rank"] == 3
        node.signal(signal.SIGTERM)
        assert node.wait() == 137
        assert "some output was dropped" in node.stderr
        assert [each["place"] for each in node.report["missing_output"]] == ["stdout"]
    os.close(reader)
    os.close(writer)


def test_the_next_job_removes_what_a_killed_agent_and_keeper_left(ddprun):
    worker = "touch $TORCHELASTIC_ERROR_FILE; echo $TORCHELASTIC_ERROR_FILE ready; exec sleep 600"
    living, killed = (ddprun.start("sh", "-c", worker) for _ in range(2))
    for node in (living, killed):
        node.wait_for("ready")
    left = killed.stdout.split()[0]
    (keeper,) = children_of(killed.pid)
    pids = [killed.pid, keeper, *children_of(keeper)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)
    killed.wait()
    assert Path(left).exists()
    following = ddprun.start("sleep", 600)
    wait_until(lambda: not Path(left).parent.exists(), "the folder to go")
    assert Path(living.stdout.split()[0]).exists()
    for node in (living, following):
        node.signal(signal.SIGTERM)
        node.wait()


def test_a_closed_stdout_is_reported_once_and_the_job_goes_on(ddprun):
    reader, writer = os.pipe()
    os.close(reader)
    node = ddprun.run("--nproc-per-node", 2, "seq", 500000, stdout=writer)
    os.close(writer)
    assert node.stderr.count("cannot write to stdout: Broken pipe") == 1


def test_it_runs_with_no_standard_streams_at_all(ddprun):
    prefix = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    node = ddprun.run(
        "sh", "-c", "echo hello; exit 3", prefix=prefix, exit_code=3, stdout=subprocess.DEVNULL
    )
    assert node.report["cause"]["evidence"] == ["hello"]
