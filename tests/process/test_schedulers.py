"""Jobs under real schedulers. scripts/test does not install OpenPBS or Flux, so those run only
where they are on PATH; elsewhere only their plans are checked."""

import contextlib
import functools
import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

from harness.flux import FLUX, Flux
from harness.grid_engine import UNPACKED, GridEngine
from harness.paths import DDPRUN
from harness.pbs import PBSDSH, Pbs
from harness.processes import UNTIL_GO, wait_until
from harness.programs import JOINED, PLAIN, TORCH
from harness.schedulers import SubmittedJob

PLACE = "sh -c 'echo place $RANK/$WORLD_SIZE on $(hostname)'"
READY = "echo ready $RANK $$$$ $(hostname)"
SAVE_SLOWLY = f"""sh -c 'trap "sleep 1; echo saved $RANK; exit" TERM; {READY}; sleep 600 & wait'"""
INSTALLED = {GridEngine: True, Pbs: PBSDSH, Flux: FLUX}


def under(*kinds):
    return pytest.mark.parametrize("scheduler", kinds, indirect=True)


everywhere = under(*(kind for kind, is_installed in INSTALLED.items() if is_installed))


@pytest.fixture
def tmp_path():
    """pytest's own lies in a folder that only root can enter."""
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)


@pytest.fixture(scope="module")
def running_schedulers():
    """Starts each on first use, so that `need` can come first."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def start(kind):
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            return stack.enter_context(contextlib.closing(kind(directory)))

        yield start


@pytest.fixture
def scheduler(request, running_schedulers, ddprun, need):
    """No process of a job may outlive the test."""
    if not INSTALLED[request.param]:
        pytest.skip(f"{request.param.__name__} is not on PATH")
    need(os.geteuid() == 0, "the schedulers need root")
    need(UNPACKED.exists(), "scripts/test unpacks Grid Engine")
    cluster = running_schedulers(request.param)
    yield cluster
    try:
        wait_until(lambda: not cluster.leftovers(), "the job's processes to end")
    finally:
        cluster.cancel()


@pytest.fixture
def submit(ddprun, scheduler):
    def start(nodes, body, options=""):
        return SubmittedJob(
            ddprun, scheduler, nodes, f"PATH={DDPRUN.parent}:$PATH\n{body}", options
        )

    return start


def finish(submit, nodes, line, options=""):
    """Returns the job, and the line's exit code."""
    job = submit(nodes, f"{line}\necho exit code $?", options)
    return job, int(job.wait_for(r"^exit code (\d+)")[0])


def verdicts(job):
    return re.findall(r"^ddprun: job (\w+)", job.output, re.M)


def places(job):
    """The workers' own lines, and not those that a verdict quotes."""
    return sorted(re.findall(r"^(?:\[\d+\] )?place (\S+) on (\S+)", job.output, re.M))


@everywhere
def test_every_node_is_started_and_a_crash_gets_one_verdict(submit):
    meet = "touch here$RANK; until [ $(ls here* | wc -l) = 4 ]; do sleep 0.02; done"
    crash = "[ $RANK = 3 ] && kill -SEGV $$$$; sleep 600"
    worker = f"echo place $RANK/$WORLD_SIZE on $(hostname); {meet}; {crash}"
    job, code = finish(submit, 2, f"ddprun --nproc-per-node 2 sh -c '{worker}'")
    ranks, hosts = zip(*places(job), strict=True)
    assert ranks == ("0/4", "1/4", "2/4", "3/4") and len(set(hosts)) == 2, job
    assert code == 139 and verdicts(job) == ["failed"], job
    assert re.search(f"root cause: rank 3 on {hosts[3]} .* SIGSEGV", job.output), job


@pytest.mark.full
@everywhere
def test_one_job_follows_another_in_the_same_slots(submit):
    job, code = finish(submit, 2, " && ".join([f"ddprun {PLACE}"] * 3))
    assert code == 0 and verdicts(job) == ["succeeded"] * 3, job


@pytest.mark.full
@everywhere
def test_a_hang_is_named(ddprun, submit):
    hang = "if RANK == 2:\n    time.sleep(600)\ndist.all_reduce(values)\n"
    script = ddprun.script("hang.py", PLAIN + TORCH + JOINED + hang)
    job, code = finish(submit, 3, f"ddprun --stall-timeout 3 {script}")
    assert code == 124 and verdicts(job) == ["failed"], job
    assert re.search("root cause: rank 2 on node. has not entered", job.output), job


@pytest.mark.full
@everywhere
def test_a_cancellation_leaves_no_orphan(submit, scheduler):
    """Schedulers kill by process group or session. Workers leave both, and ignore SIGTERM."""
    worker = f'trap "" TERM; setsid sleep 600 & {READY}; wait'
    job = submit(3, f"ddprun --teardown-timeout 1 sh -c '{worker}'")
    job.wait_for("ready", 3)
    scheduler.cancel(job.id)
    wait_until(lambda: not scheduler.leftovers(), "the job's processes to end")


@pytest.mark.full
@everywhere
def test_the_warning_before_a_kill_gives_workers_their_grace(submit, scheduler):
    job = submit(2, f"exec ddprun {SAVE_SLOWLY}", "-notify" * isinstance(scheduler, GridEngine))
    job.wait_for("ready", 2)
    scheduler.cancel(job.id)
    job.wait_for("^ddprun: job stopped")
    assert sorted(job.wait_for(r"saved (\d)", 2)) == ["0", "1"]


@pytest.mark.full
@under(Flux)
@pytest.mark.parametrize("nodes", [1, 2])
def test_the_time_limit_gives_workers_their_grace(submit, nodes):
    job = submit(nodes, f"exec ddprun {SAVE_SLOWLY}", "--time-limit=12s")
    job.wait_for("ready", nodes)
    job.wait_for("^ddprun: job stopped")
    assert len(job.wait_for("saved", nodes)) == nodes


@pytest.mark.full
@under(Flux)
def test_a_warning_reaches_each_worker_once_and_the_job_goes_on(ddprun, submit, scheduler):
    worker = f'trap "echo warned $RANK" USR1; {READY}; {UNTIL_GO}'
    job = submit(2, f"exec ddprun sh -c '{worker}'")
    job.wait_for("ready", 2)
    scheduler.ask("flux", "job", "kill", "--signal=USR1", job.id)
    job.wait_for("warned", 2)
    job.wait_for("dead to Flux")
    ddprun.go()
    assert job.wait_for(r"^ddprun: job (\w+)") == ["succeeded"], job
    assert sorted(job.wait_for(r"warned (\d)")) == ["0", "1"], job


@pytest.mark.full
@everywhere
def test_a_job_may_not_detach_from_the_schedulers(submit):
    job, code = finish(submit, 2, "ddprun --detach sleep 600")
    assert code == 2 and "the workers would outlive the scheduler's job" in job.output, job


@pytest.mark.full
@everywhere
def test_the_key_of_a_nodes_call_stays_from_its_workers(submit):
    job, code = finish(submit, 2, "ddprun sh -c '! printenv DDPRUN_CALL_KEY'")
    assert code == 0, job


@pytest.mark.full
@pytest.mark.parametrize("lost", [0, 1])
@everywhere
def test_a_lost_agent_is_started_again(ddprun, submit, scheduler, lost):
    job = submit(2, f"ddprun --max-restarts 1 sh -c '{READY}; {UNTIL_GO}'; echo exit code $?")
    pid = dict(job.wait_for(r"ready (\d) (\d+)", 2))[str(lost)]
    for _ in ("keeper", "agent"):
        pid = scheduler.output("awk", "/^PPid/ { print $2 }", f"/proc/{pid}/status").strip()
    scheduler.run("sh", "-c", f"kill -KILL {int(pid)}")
    job.wait_for("ready", 4)
    ddprun.go()
    assert job.wait_for(r"^exit code (\d+)") == ["0"], job


@pytest.mark.full
@everywhere
def test_ddprun_started_on_each_node_by_the_user(submit, scheduler):
    task = f"{DDPRUN} --nnodes 2 {PLACE}"
    hosts = "$(cut -d' ' -f1 $PE_HOSTFILE)"
    line, options = {
        GridEngine: (
            f"for host in {hosts}; do qrsh -inherit -noshell -V $host {task} & done; wait",
            "-pe tasks 2",
        ),
        Pbs: (f"pbsdsh -- {task}", ""),
        Flux: (f"flux run -N2 ddprun {PLACE}", ""),
    }[type(scheduler)]
    job, _ = finish(submit, 2, line, options)
    assert [rank for rank, _ in places(job)] == ["0/2", "1/2"], job


@pytest.mark.full
@under(GridEngine, Pbs)
def test_the_tasks_of_an_array_stay_apart(submit, scheduler):
    array = {GridEngine: "-t 1-2", Pbs: "-J 1-2"}[type(scheduler)]
    job = submit(2, f"ddprun {PLACE}; echo exit code $?", array)
    assert job.wait_for(r"^exit code (\d+)", 2) == ["0", "0"], job
    assert [rank for rank, _ in places(job)] == ["0/2", "0/2", "1/2", "1/2"], job


@pytest.mark.full
@everywhere
def test_flags_win_over_the_allocation(submit):
    line = f"ddprun --standalone {PLACE}; ddprun --nnodes 2 {PLACE}; ddprun --nnodes 4 true"
    job, code = finish(submit, 3, line)
    assert [rank for rank, _ in places(job)] == ["0/1", "0/2", "1/2"], job
    assert code == 2 and re.search("--nnodes is 4, but .* names only 3 hosts", job.output), job


@pytest.mark.full
@under(GridEngine)
def test_a_parallel_environment_that_starts_no_tasks_is_explained(submit):
    job, code = finish(submit, 2, f"ddprun {PLACE}", "-pe loose 2")
    assert code == 125 and places(job) == [], job
    assert "cannot start node 1" in job.output and "control_slaves TRUE" in job.output, job


@pytest.mark.full
@pytest.mark.parametrize("gpus", ["", "2,3"])
@under(GridEngine, Pbs)
def test_the_users_list_of_gpus_reaches_nodes_that_have_none(ddprun, submit, gpus):
    del ddprun.environment["CUDA_VISIBLE_DEVICES"]  # qsub -V would give it to every node
    worker = 'echo "gpus <${CUDA_VISIBLE_DEVICES-unset}>"; ! env | grep UNLESS_SET'
    line = f"CUDA_VISIBLE_DEVICES={gpus} ddprun --device cpu sh -c '{worker}'"
    job, code = finish(submit, 2, line)
    assert code == 0 and re.findall("gpus <(.*)>", job.output) == [gpus] * 2, job


@pytest.mark.full
@under(Flux)
def test_each_node_has_all_the_gpus_that_flux_gave_it(submit):
    line = "ddprun sh -c 'echo \"gpus <$CUDA_VISIBLE_DEVICES>\"'"
    job, code = finish(submit, 2, line, "--gpus-per-slot=3")
    assert code == 0 and re.findall("gpus <(.*)>", job.output) == ["0,1,2"] * 6, job


@pytest.mark.full
@everywhere
def test_a_second_job_on_all_nodes_is_refused_while_the_first_runs(submit):
    first = "ddprun sh -c 'touch began; exec sleep 600' & until [ -e began ]; do sleep 0.02; done"
    line = f"{first}; ddprun {PLACE}; code=$?; ddprun --standalone {PLACE}; kill $!; wait"
    job, code = finish(submit, 2, f"{line}; (exit $code)")
    assert code == 2 and "give each --standalone" in job.output, job
    assert [rank for rank, _ in places(job)] == ["0/1"], job


@pytest.mark.parametrize("sent", [signal.SIGHUP, signal.SIGALRM])
@pytest.mark.parametrize("where", ["--standalone", "--hosts=localhost"])
def test_the_signals_that_end_a_flux_instance_reach_workers_as_sigterm(ddprun, sent, where):
    script = ddprun.script(
        "save.py",
        "import signal\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM, signal.SIGHUP])\n"
        "print('ready', flush=True)\n"
        "print(signal.sigwait([signal.SIGTERM, signal.SIGHUP]).name)\n",
    )
    options = [where, "--no-python-hook", "--shutdown-timeout", 600]
    node = ddprun.start(*options, script, env={"FLUX_URI": "local:///nowhere"})
    node.wait_for("ready")
    node.signal(sent)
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
