"""Jobs whose nodes change: --nnodes MIN:MAX, spares, and nodes that are set aside."""

import os
import re
import signal

import pytest

from harness import cgroups
from harness.attempts import LOOP, WORKER, one_each, workers_in
from harness.elastic import finish, kill, places, starter
from harness.gpus import UUIDS, machine
from harness.paths import DDPRUN
from harness.processes import Job, children_of, has_exited, parent_of, wait_until


def test_it_shrinks_and_grows_without_a_budget(ddprun):
    start = starter(ddprun, "2:4")
    a, b, c, d = (start() for _ in range(4))
    assert places(0, a, b, c, d) == [(rank, 4, 0) for rank in range(4)]
    kill(b)
    assert places(1, a, c, d) == [(0, 3, 0), (2, 3, 0), (1, 3, 0)]
    e = start()
    assert places(2, a, c, d, e) == [(0, 4, 0), (2, 4, 0), (1, 4, 0), (3, 4, 0)]
    c.wait_for("the job grows from 3 to 4 nodes")
    c.wait_for("saving in 1")
    earlier = finish(ddprun, a, c, d, e)["earlier_attempts"]
    assert [each["cause"] and each["cause"]["kind"] for each in earlier] == ["node_lost", None]


def test_a_workers_failure_still_needs_the_budget(ddprun):
    start = starter(ddprun, "1:2")
    job = Job([start(), start()])
    one_each(0, *job.nodes)[1].exit()
    job.agreed(7, rank=1)
    assert "without --max-restarts" in job[0].verdict


def test_train_saves_before_it_grows_and_loses_no_step(ddprun, tmp_path):
    start = starter(ddprun, "1:2", last_call=0)
    train = ["train", "--generated", "--hidden", 4, "--steps", 10**8, "--checkpoint-dir", "saved"]
    train += ["--checkpoint-every", 10**8]
    first = start(program=train)
    first.wait_for("step 1/")
    second = start(program=train)
    (saved,) = first.wait_for(r"^saved .*step-0*(\d+)")
    assert first.wait_for(r"resumed at step (\d+)") == [saved]
    first.wait_for("2 ranks on CPU")
    second.signal(signal.SIGHUP)
    Job([first, second]).agreed(129)


def test_below_the_minimum_it_waits_for_the_join_timeout(ddprun):
    start = starter(ddprun, "2:3", "--join-timeout", 4, last_call=0)
    a, b = start(), start()
    one_each(0, a, b)
    kill(b)
    Job([a]).agreed(125, kind="node_lost")
    assert "the job needs 2 nodes, and has 1; waiting up to 4s" in a.stderr
    assert "no other joined within 4s" in a.verdict


def test_a_spare_outwaits_the_join_timeout_and_takes_a_lost_nodes_rank(ddprun):
    start = starter(ddprun, 3, "--max-restarts", 1)
    a, b, c = start(), start(), start()
    spare, idle = start("--join-timeout", 2), start("--join-timeout", 2)
    spare.wait_for("waits as a spare")
    assert not has_exited(idle.pid, within=2.5)
    kill(b)
    assert places(1, a, spare, c) == [(0, 3, 1), (1, 3, 1), (2, 3, 1)]
    finish(ddprun, a, spare, c, idle)
    assert idle.stdout == ""


def test_a_spare_that_leaves_or_is_unfit_disturbs_nothing(ddprun):
    start = starter(ddprun, 2, "--max-restarts", 1)
    a, b, stopped, killed = (start() for _ in range(4))
    stopped.signal(signal.SIGTERM)
    assert stopped.wait() == 143
    kill(killed)
    assert start(program=["missing"]).wait() == 127
    assert start("--nnodes", 3).wait() == 125
    assert finish(ddprun, a, b)["attempts"] == 1


def test_a_newcomer_that_cannot_start_workers_is_set_aside(ddprun):
    start = starter(ddprun, "1:2", last_call=0)
    first = start()
    one_each(0, first)
    broken = start(program=[ddprun.script("broken", "#!/no/such/interpreter\n")])
    assert places(2, first) == [(0, 1, 0)]
    first.wait_for("is set aside: it cannot start workers")
    finish(ddprun, first, broken)


def test_a_newcomer_whose_worker_fails_ends_no_healthy_job(ddprun):
    start = starter(ddprun, "1:2", last_call=0)
    first = start()
    one_each(0, first)
    broken = start(program=["false"])
    assert places(2, first) == [(0, 1, 0)]
    first.wait_for("is set aside: its workers failed as soon as it joined")
    finish(ddprun, first, broken)


def test_a_spare_that_turns_out_to_be_dead_costs_no_restart(ddprun):
    start = starter(ddprun, 2, "--max-restarts", 1, "--node-timeout", 4)
    a, b, dead, alive = (start() for _ in range(4))
    dead.signal(signal.SIGSTOP)
    kill(b)
    alive.wait_for(r"attempt \d: 1 2 1 ")
    kill(dead)
    finish(ddprun, a, alive)


def test_without_a_job_id_another_program_is_no_spare(ddprun):
    start = starter(ddprun, 2, "--max-restarts", 1, job_id="none")
    a, b, other = start(), start(), start(program=["true"])
    assert other.wait() == 125 and "another command" in other.verdict
    finish(ddprun, a, b, start())


def test_a_job_that_was_killed_can_be_started_again_at_once(ddprun, lab):
    start = starter(ddprun, 2, "--max-restarts", 1, endpoint=lab.serve("rendezvous").address)
    old = [start(), start()]
    one_each(0, *old)[0].crash()
    one_each(1, *old)
    for node in old:
        kill(node)
    new = [start(), start()]
    assert places(0, *new) == [(0, 2, 0), (1, 2, 0)]
    finish(ddprun, *new)


def test_a_node_can_be_made_to_leave_on_sigterm(ddprun):
    start = starter(ddprun, "1:2", "--signals-to-handle", "SIGINT")
    a, b = start(), start()
    one_each(0, a, b)
    b.signal(signal.SIGTERM)
    assert places(1, a) == [(0, 1, 0)]
    b.wait()
    finish(ddprun, a)


@pytest.mark.parametrize("listed", [False, True])
def test_a_failure_while_saving_for_a_resize_is_not_lost(ddprun, listed):
    start = starter(ddprun, "1:2", "--no-restart-on", 42 if listed else 43, last_call=0)
    first = start(program=["sh", "-c", LOOP.replace("exit 143", "exit 42")])
    one_each(0, first)
    second = start()
    if listed:
        Job([first, second]).agreed(42, rank=0)
    else:
        first.wait_for("warning: rank 0 on .* ended with code 42 as the job was resized")
        finish(ddprun, first, second)


def test_a_host_whose_agent_keeps_dying_is_set_aside(ddprun):
    flags = ["--hosts", "localhost,localhost", "--nnodes", "1:2", "--node-timeout", 4]
    job = ddprun.start(*flags, "--rdzv-conf", "last_call_timeout=30", *WORKER)
    for deaths in range(1, 4):
        pid = job.wait_for(r"attempt \d+: 1 2 \d+ (\d+)", deaths)[-1]
        os.kill(parent_of(parent_of(int(pid))), signal.SIGKILL)
    job.wait_for("is set aside: it was the culprit in 3 of the last 3 failures")
    ddprun.go()
    assert job.wait() == 0, job
    assert re.findall(r"attempt \d+: 0 (\d)", job.stdout)[-1] == "1"


def test_with_a_standalone_server_node_zero_can_be_lost(ddprun, lab):
    start = starter(ddprun, "1:3", endpoint=lab.serve("rendezvous").address)
    a, b, c = start(), start(), start()
    assert places(0, a)[0][0] == 0
    kill(a)
    assert places(1, b, c) == [(1, 2, 0), (0, 2, 0)]
    finish(ddprun, b, c)


def test_a_restarted_server_keeps_the_budget_the_history_and_the_spares(ddprun, lab):
    server = lab.serve("rendezvous")
    start = starter(ddprun, 2, "--max-restarts", 2, endpoint=server.address)
    a, b, spare = start(), start(), start()
    one_each(0, a, b)[0].crash()
    worker = one_each(1, a, b)[1]
    server.kill()
    worker.exit()
    b.wait_for("to rejoin the job")
    server.start()
    assert places(2, a, b) == [(0, 2, 2), (1, 2, 2)]
    one_each(2, a)[0].crash()
    report = Job([a, b, spare]).agreed(137)
    assert [each["cause"]["kind"] for each in report["earlier_attempts"]] == ["signal", "exit"]


def test_a_node_that_returns_from_an_old_attempt_gets_no_grace(ddprun, lab):
    start = starter(ddprun, "1:2", "--node-timeout", 2, endpoint=lab.serve("rendezvous").address)
    a, b = start(), start()
    old = one_each(0, a, b)[1]
    b.signal(signal.SIGSTOP)
    assert places(1, a) == [(0, 1, 0)]
    b.signal(signal.SIGCONT)
    assert places(2, a, b) == [(0, 2, 0), (1, 2, 0)]
    assert has_exited(old.pid, 0) and "saving in 0" not in b.stdout
    finish(ddprun, a, b)


def test_the_node_that_an_error_names_is_set_aside_and_not_those_that_raise_it(ddprun):
    text = """
import os, time
if os.environ["WORLD_SIZE"] == "2":
    time.sleep(0.1 * int(os.environ["RANK"]))
    raise RuntimeError("error on rank 1")
"""
    start = starter(ddprun, "1:2", "--max-restarts", 9)
    a, b = (start(program=[ddprun.script("train.py", text)]) for _ in range(2))
    assert Job([a, b]).agreed(0)["attempts"] == 4
    assert "waits as a spare" in b.stderr and "waits as a spare" not in a.stderr, Job([a, b])


def test_a_node_that_is_the_culprit_again_and_again_is_set_aside(ddprun):
    start = starter(ddprun, "1:2", "--max-restarts", 9)
    a, b = start(), start()
    for attempt in range(3):
        one_each(attempt, a, b)[1].crash()
    assert places(3, a) == [(0, 1, 3)]
    a.wait_for("is set aside: it was the culprit in 3 of the last 3 failures")
    finish(ddprun, a, b)


def test_a_host_that_is_preempted_again_and_again_is_taken_back(ddprun):
    start = starter(ddprun, "1:2", last_call=0)
    first = start()
    one_each(0, first)
    for attempt in (1, 3, 5):
        spot = start()
        one_each(attempt, spot)
        kill(spot)
        one_each(attempt + 1, first)
    last = start()
    assert places(7, first, last) == [(0, 2, 0), (1, 2, 0)]
    finish(ddprun, first, last)


def test_a_keeper_that_wakes_after_its_node_was_set_aside_is_not_heard(ddprun):
    start = starter(ddprun, "1:2", "--max-restarts", 1, "--teardown-timeout", 0.2)
    a, b = start(), start()
    first, second = one_each(0, a, b)
    keeper = parent_of(second.pid)
    os.kill(keeper, signal.SIGSTOP)
    first.crash()
    b.wait_for("is set aside: its keeper process does not answer")
    os.kill(keeper, signal.SIGCONT)
    wait_until(lambda: not children_of(keeper), "the keeper to catch up")
    assert places(1, a) == [(0, 1, 1)]
    finish(ddprun, a, b)


def test_it_is_kept_if_the_job_cannot_do_without_it(ddprun):
    start = starter(ddprun, 2, "--max-restarts", 9)
    a, b = start(), start()
    for attempt in range(3):
        one_each(attempt, a, b)[1].crash()
    assert places(3, a, b) == [(0, 2, 3), (1, 2, 3)]
    finish(ddprun, a, b)


def test_a_hardware_fault_gives_the_place_to_a_spare_even_on_the_servers_node(ddprun):
    start = starter(ddprun, 2, "--max-restarts", 1)
    error = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    faulty = f"until [ -e now ]; do sleep 0.02; done; echo '{error}' >&2; exit 1"
    a = start(program=["sh", "-c", faulty])
    b, spare = start(), start()
    (a.report_file.parent / "now").touch()
    assert places(1, b, spare) == [(1, 2, 1), (0, 2, 1)]
    b.wait_for("is set aside: it has a hardware fault")
    finish(ddprun, a, b, spare)


def test_a_gpu_fault_sets_its_node_aside(ddprun, tmp_path):
    (tmp_path / "gpus").mkdir()
    start = starter(ddprun, "1:2", "--max-restarts", 1, "--stall-warn", 1)
    a = start()
    b = start(env=machine(gpus=UUIDS[:1], STAND_IN_GPU_STATE=tmp_path / "gpus"))
    worker = one_each(0, a, b)[1]
    (tmp_path / f"gpus/{UUIDS[0]}.xid").write_text("79")
    b.wait_for("Xid 79")
    worker.exit()
    assert places(1, a) == [(0, 1, 1)]
    finish(ddprun, a, b)


def test_a_node_with_an_unkillable_process_is_set_aside(ddprun, need):
    freezer = cgroups.own_cgroup("freezer")
    need(freezer, "needs root and the v1 freezer, which makes a process unkillable")
    start = starter(ddprun, "1:2", "--max-restarts", 1, "--teardown-timeout", 0.2)
    a, b = start(), start()
    first, second = one_each(0, a, b)
    with cgroups.frozen(freezer, second.pid) as pids:
        first.crash()
        assert places(1, a) == [(0, 1, 1)]
    a.wait_for(f"is set aside: pid ({'|'.join(pids)}) .* cannot be killed")
    finish(ddprun, a, b)


def test_one_launcher_keeps_spares_and_brings_a_lost_agent_back(ddprun):
    flags = ["--hosts", "localhost,localhost,localhost", "--nnodes", 2, "--max-restarts", 2]
    job = ddprun.start(*flags, *WORKER)
    job.wait_for("waits as a spare")
    for attempt in range(2):
        worker = workers_in(attempt, job, 2)[1]
        # One that comes back between two attempts takes a place at once, and is never a spare.
        wait_until(lambda: len(children_of(job.process.pid)) == 3, "an agent for each host")
        os.kill(parent_of(parent_of(worker.pid)), signal.SIGKILL)
    workers_in(2, job, 2)
    ddprun.go()
    assert job.wait() == 0, job
    assert job.report["attempts"] == 3 and job.stderr.count("attempt 1 failed") == 1


def test_a_killed_launcher_ends_a_job_that_may_restart(ddprun):
    job = ddprun.start("--hosts", "localhost,localhost", "--nnodes", "1:2", *WORKER)
    workers_in(0, job, 2)
    job.signal(signal.SIGKILL)
    wait_until(lambda: not ddprun.survivors(), "the agents to exit")


def test_under_daemons_a_job_restarts_and_shrinks(ddprun, lab):
    lab.add_daemons("", "")
    job = lab.submit("--nnodes", "1:2", "--max-restarts", 1, *WORKER)
    logs = ddprun.spawn([DDPRUN, "logs", "-f", job])
    workers_in(0, logs, 2)[1].crash()
    keeper = parent_of(workers_in(1, logs, 2)[1].pid)
    os.kill(parent_of(keeper), signal.SIGKILL)
    workers_in(2, logs)
    assert (lab.status(job)["state"], lab.status(job)["ranks"]) == ("running", 1)
    ddprun.go()
    assert (lab.wait_for_end(job)["outcome"], lab.status(job)["attempts"]) == ("succeeded", 3)
    assert logs.wait() == 0
