"""Slurm's preemption and time limit, for a job that takes snapshots or asks to be requeued."""

import re

import pytest

from harness.paths import WORKERS
from harness.processes import UNTIL_GO, wait_until

TALLY = WORKERS / "tally.py"
PREEMPT = "sbatch -p urgent -N3 --exclusive -o /dev/null --wrap true"


def saved_step(job):
    return int(re.search(r"the snapshot of step (\d+) is in", job.output)[1])


@pytest.mark.parametrize("start", ["exec ddprun", "exec srun ddprun"])
def test_a_preempted_job_loses_no_step(sbatch, cluster, start):
    """Slurm signals the workers itself, and these have no handler."""
    job = sbatch("-N2 --exclusive", f"{start} --nproc-per-node 2 --checkpoint-dir saved {TALLY}")
    job.wait_for("safe", 4)
    cluster.slurm(*PREEMPT.split())
    job.wait_for_all_output()
    job.check_one_verdict("it was preempted")
    last = dict(re.findall(r"rank (\d) step (\d+)$", job.output, re.M))
    assert set(map(int, last.values())) == {saved_step(job)}, job


@pytest.mark.full
def test_loader_processes_outlast_slurms_signal_too(sbatch, cluster):
    program = f"{WORKERS / 'torch_snapshots.py'} --stop-at 3"
    job = sbatch("-N2 --exclusive", f"exec ddprun --checkpoint-dir saved {program}")
    job.wait_for('"waiting"', 2)
    cluster.slurm("scancel", job.id)
    job.wait_for_all_output()
    assert saved_step(job) == 4 and "Error" not in job.output, job


def test_train_saves_when_it_is_cancelled(sbatch, cluster, tmp_path):
    words = "--checkpoint-dir saved train --generated --hidden 16 --steps 1000000000"
    job = sbatch("-N2 --exclusive", f"exec ddprun {words}")
    wait_until(lambda: any(tmp_path.glob("saved/*/sealed")), job)
    cluster.slurm("scancel", job.id)
    job.wait_for_all_output()
    job.check_one_verdict("it was cancelled")
    assert saved_step(job) > 1 and "did not save" not in job.output, job


@pytest.mark.parametrize(
    "words",
    [
        f"--requeue sh -c 'echo ready; {UNTIL_GO}'",
        pytest.param(f"--requeue --checkpoint-dir saved {TALLY}", marks=pytest.mark.full),
    ],
    ids=["any program", "with snapshots"],
)
def test_a_job_stops_ahead_of_its_time_limit_and_is_queued_again(sbatch, cluster, ddprun, words):
    # Slurm's limits are whole minutes, but an end may be set to the second.
    shorten = '[ -n "$SLURM_RESTART_COUNT" ] || scontrol update jobid=$SLURM_JOB_ID EndTime=now+20'
    job = sbatch("-N2 -t 10 --requeue", f"{shorten}\nexec ddprun {words}")
    job.wait_for("ahead of Slurm's time limit")
    job.wait_for(f"Slurm job {job.id} is queued again")
    wait_until(lambda: job.field("JobState") == "PENDING", job)
    ddprun.go()
    cluster.slurm("scontrol", "update", f"jobid={job.id}", "StartTime=now", "TimeLimit=10")
    assert job.wait() == 0, job
    if "saved" in words:
        assert f"resuming at step {saved_step(job)}, from saved" in job.output, job


def test_requeue_needs_slurm(ddprun):
    assert "sbatch" in ddprun.command("--requeue", "true", exit_code=2).stderr
