"""Jobs under a real Grid Engine. Nothing of PBS or Flux runs here; only their plans are checked."""

import contextlib
import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

from harness.grid_engine import UNPACKED, GridEngine, GridJob
from harness.paths import DDPRUN
from harness.processes import UNTIL_GO, wait_until
from harness.programs import JOINED, PLAIN, TORCH

PLACE = "sh -c 'echo place $RANK/$WORLD_SIZE on $(hostname)'"
READY = "echo ready $RANK $$$$ $(hostname)"
OURS = {"ddprun", "ddp-keeper", "qrsh", "qrsh_starter", "sleep", "python", "sge_shepherd"}


@pytest.fixture(scope="module")
def running_grid():
    """Starts on first use, so that `need` can come first."""
    with contextlib.ExitStack() as stack:
        started = []

        def start():
            if not started:
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                started.append(stack.enter_context(contextlib.closing(GridEngine(directory))))
            return started[0]

        yield start


@pytest.fixture
def grid(running_grid, ddprun, need):
    """No process of a job may outlive the test."""
    need(os.geteuid() == 0, "Grid Engine needs root")
    need(UNPACKED.exists(), "scripts/test unpacks Grid Engine")
    cluster = running_grid()
    yield cluster
    try:
        wait_until(lambda: not OURS & set(cluster.programs()), "the job's processes to end")
    finally:
        cluster.try_to("qdel", "-u", "root")


@pytest.fixture
def qsub(ddprun, grid):
    def submit(options, body):
        return GridJob(ddprun, grid, options, f"PATH={DDPRUN.parent}:/usr/bin\n{body}")

    return submit


def finish(qsub, options, line):
    """Returns the job, and the line's exit code."""
    job = qsub(options, f"{line}\necho exit code $?")
    return job, int(job.wait_for(r"^exit code (\d+)")[0])


def verdicts(job):
    return re.findall(r"^ddprun: job (\w+)", job.output, re.M)


def places(job):
    """The workers' own lines, and not those that a verdict quotes."""
    return sorted(re.findall(r"^(?:\[\d+\] )?place (\S+) on (\S+)", job.output, re.M))


def test_grid_engine_starts_every_node_and_a_crash_gets_one_verdict(qsub):
    meet = "touch here$RANK; until [ $(ls here* | wc -l) = 4 ]; do sleep 0.02; done"
    crash = "[ $RANK = 3 ] && kill -SEGV $$$$; sleep 600"
    worker = f"echo place $RANK/$WORLD_SIZE on $(hostname); {meet}; {crash}"
    job, code = finish(qsub, "-pe nodes 2", f"ddprun --nproc-per-node 2 sh -c '{worker}'")
    ranks, hosts = zip(*places(job), strict=True)
    assert ranks == ("0/4", "1/4", "2/4", "3/4") and len(set(hosts)) == 2, job
    assert code == 139 and verdicts(job) == ["failed"], job
    assert re.search(f"root cause: rank 3 on {hosts[3]} .* SIGSEGV", job.output), job


@pytest.mark.full
def test_one_job_follows_another_in_the_same_slots(qsub):
    job, code = finish(qsub, "-pe nodes 2", " && ".join([f"ddprun {PLACE}"] * 3))
    assert code == 0 and verdicts(job) == ["succeeded"] * 3, job


@pytest.mark.full
def test_a_hang_is_named(ddprun, qsub):
    hang = "if RANK == 2:\n    time.sleep(600)\ndist.all_reduce(values)\n"
    script = ddprun.script("hang.py", PLAIN + TORCH + JOINED + hang)
    job, code = finish(qsub, "-pe nodes 3", f"ddprun --stall-timeout 3 {script}")
    assert code == 124 and verdicts(job) == ["failed"], job
    assert re.search("root cause: rank 2 on node. has not entered", job.output), job


@pytest.mark.full
def test_qdel_leaves_no_orphan(qsub, grid):
    """Grid Engine kills only process groups, and these workers leave theirs and ignore SIGTERM."""
    worker = f'trap "" TERM; setsid sleep 600 & {READY}; wait'
    job = qsub("-pe nodes 3", f"ddprun --teardown-timeout 1 sh -c '{worker}'")
    job.wait_for("ready", 3)
    grid.ask("qdel", job.id)
    wait_until(lambda: not OURS & set(grid.programs()), "the job's processes to end")


@pytest.mark.full
def test_the_warning_before_a_kill_gives_workers_their_grace(qsub, grid):
    worker = f'trap "echo saved $RANK; exit" TERM; {READY}; sleep 600 & wait'
    job = qsub("-notify -pe nodes 2", f"exec ddprun sh -c '{worker}'")
    job.wait_for("ready", 2)
    grid.ask("qdel", job.id)
    job.wait_for("^ddprun: job stopped")
    assert sorted(job.wait_for(r"saved (\d)", 2)) == ["0", "1"]


@pytest.mark.full
@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_agent_is_started_again(ddprun, qsub, grid, lost):
    job = qsub(
        "-pe nodes 2", f"ddprun --max-restarts 1 sh -c '{READY}; {UNTIL_GO}'; echo exit code $?"
    )
    pid = dict(job.wait_for(r"ready (\d) (\d+)", 2))[str(lost)]
    for _ in ("keeper", "agent"):
        pid = grid.output("awk", "/^PPid/ { print $2 }", f"/proc/{pid}/status").strip()
    grid.run("sh", "-c", f"kill -KILL {int(pid)}")
    job.wait_for("ready", 4)
    ddprun.go()
    assert job.wait_for(r"^exit code (\d+)") == ["0"], job


@pytest.mark.full
def test_ddprun_started_on_each_node_by_qrsh(qsub):
    each = f"qrsh -inherit -noshell -V $host {DDPRUN} --nnodes 2 {PLACE} &"
    job, _ = finish(
        qsub, "-pe tasks 2", f"for host in $(cut -d' ' -f1 $PE_HOSTFILE); do {each} done; wait"
    )
    assert [rank for rank, _ in places(job)] == ["0/2", "1/2"], job


@pytest.mark.full
def test_the_tasks_of_an_array_stay_apart(qsub):
    job = qsub("-t 1-2 -pe nodes 2", f"ddprun {PLACE}; echo exit code $?")
    assert job.wait_for(r"^exit code (\d+)", 2) == ["0", "0"], job
    assert [rank for rank, _ in places(job)] == ["0/2", "0/2", "1/2", "1/2"], job


@pytest.mark.full
def test_flags_win_over_the_allocation(qsub):
    line = f"ddprun --standalone {PLACE}; ddprun --nnodes 2 {PLACE}; ddprun --nnodes 4 true"
    job, code = finish(qsub, "-pe nodes 3", line)
    assert [rank for rank, _ in places(job)] == ["0/1", "0/2", "1/2"], job
    assert code == 2 and "--nnodes is 4, but PE_HOSTFILE names only 3 hosts" in job.output, job


@pytest.mark.full
def test_a_parallel_environment_that_starts_no_tasks_is_explained(qsub):
    job, code = finish(qsub, "-pe loose 2", f"ddprun {PLACE}")
    assert code == 125 and places(job) == [], job
    assert "cannot start node 1" in job.output and "control_slaves TRUE" in job.output, job


@pytest.mark.full
@pytest.mark.parametrize("gpus", ["", "2,3"])
def test_the_users_list_of_gpus_reaches_nodes_that_have_none(ddprun, qsub, gpus):
    del ddprun.environment["CUDA_VISIBLE_DEVICES"]  # qsub -V would give it to every node
    worker = 'echo "gpus <${CUDA_VISIBLE_DEVICES-unset}>"; ! env | grep UNLESS_SET'
    line = f"CUDA_VISIBLE_DEVICES={gpus} ddprun --device cpu sh -c '{worker}'"
    job, code = finish(qsub, "-pe nodes 2", line)
    assert code == 0 and re.findall("gpus <(.*)>", job.output) == [gpus] * 2, job


@pytest.mark.full
def test_a_second_job_on_all_nodes_is_refused_while_the_first_runs(qsub):
    first = "ddprun sh -c 'touch began; exec sleep 600' & until [ -e began ]; do sleep 0.02; done"
    line = f"{first}; ddprun {PLACE}; code=$?; ddprun --standalone {PLACE}; kill $!; wait"
    job, code = finish(qsub, "-pe nodes 2", f"{line}; (exit $code)")
    assert code == 2 and "give each --standalone" in job.output, job
    assert [rank for rank, _ in places(job)] == ["0/1"], job


def test_a_hangup_in_a_flux_instance_reaches_workers_as_sigterm(ddprun):
    script = ddprun.script(
        "save.py",
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGHUP])\n"
        "print('ready', flush=True)\n"
        "print(signal.sigwait([signal.SIGTERM, signal.SIGHUP]).name)\n",
    )
    options = ["--standalone", "--no-python-hook", "--shutdown-timeout", 600]
    node = ddprun.start(*options, script, env={"FLUX_URI": "local:///nowhere"})
    node.wait_for("ready")
    node.signal(signal.SIGHUP)
    assert node.wait() == 143 and node.stdout == "ready\nSIGTERM\n", node


@pytest.fixture
def in_pbs(ddprun):
    def variables(*hosts):
        file = ddprun.script("nodefile", "".join(f"{host}\n" for host in hosts))
        return {"PBS_JOBID": "7.head", "PBS_ENVIRONMENT": "PBS_BATCH", "PBS_NODEFILE": file}

    return variables


def test_dry_run_shows_what_pbs_would_start(ddprun, in_pbs):
    plan = ddprun.run("--dry-run", "true", env=in_pbs("a", "a", "b", "b")).stdout
    assert re.search(r"^site +PBS_JOBID +PBS, in the script of job 7.head$", plan, re.M), plan
    assert re.search(r"^node 1 +PBS_NODEFILE +b, by pbsdsh -n 2 --$", plan, re.M), plan


def test_a_missing_tool_is_an_error_and_not_a_job_of_one_node(ddprun, in_pbs):
    env = in_pbs("a", "b") | {"PATH": ddprun.directory, "PBS_EXEC": ddprun.directory}
    assert "pbsdsh is not on PATH" in ddprun.run("/bin/true", env=env, exit_code=2).stderr


def test_a_container_without_the_node_file_runs_alone(ddprun, in_pbs):
    env = in_pbs() | {"PBS_NODEFILE": ddprun.directory / "gone", "PBS_NUM_NODES": 1}
    node = ddprun.run("printenv", "WORLD_SIZE", env=env)
    assert node.stdout == "1\n" and "PBS_NODEFILE" not in node.stderr


@pytest.mark.parametrize(
    ("threads", "options", "each"), [(8, [], 4), (3, [], 3), (8, ["--env", "OMP_NUM_THREADS"], 8)]
)
def test_workers_share_the_threads_that_pbs_gives_a_node(ddprun, in_pbs, threads, options, each):
    env = in_pbs("a") | {"NCPUS": 8, "OMP_NUM_THREADS": threads}
    cpuset = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:8]))]
    command = ["--nproc-per-node", 2, "printenv", "OMP_NUM_THREADS"]
    node = ddprun.run(*options, *command, env=env, prefix=cpuset)
    assert node.stdout.split() == [str(each)] * 2
