"""Hangs are explained, and healthy jobs are left alone."""

import json
import os
import re
import shutil
import signal

import pytest

from harness import idx
from harness.gpus import machine
from harness.paths import BUILT_WORKERS, PYTHON, SHOW, WORKERS
from harness.processes import free_port

STALLS = WORKERS / "torch_stalls.py"
RUNTIME = BUILT_WORKERS / "runtime_faults"
END_SOON = ["--stall-timeout", 2, "--teardown-timeout", 1]


@pytest.fixture(autouse=True)
def fifo(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


def stop(job):
    job[0].signal(signal.SIGTERM)
    job.agreed(143)


def entry(report, rank):
    """What the verdict says that a rank is doing, and its stack."""
    evidence = "\n".join(report["cause"]["evidence"])
    return re.search(rf"^rank {rank} \(.*(\n  .*)*", evidence, re.MULTILINE)[0]


@pytest.mark.parametrize(
    ("scenario", "doing", "where"),
    [
        ("chatter", "is sleeping", "in hold_up"),
        ("spin", "is computing", "in spin"),
        ("fifo", "is blocked on I/O (opening a FIFO", "in hold_up"),
        ("gil", "is computing", "in hold_up"),
        ("late", "is sleeping", "in main"),
        ("receive", "is sleeping", "in main"),
    ],
)
@pytest.mark.slow
def test_a_pytorch_rank_that_does_not_arrive(ddprun, scenario, doing, where):
    job = ddprun.job(*END_SOON, STALLS, scenario, 1, workers=1)
    report = job.agreed(124, kind="stall", rank=1, node_rank=1)
    assert doing in entry(report, 1) and where in entry(report, 1)
    summary = {
        "late": "has not reached initialisation, while rank 0 waits in init_process_group",
        "receive": "has not entered recv, in which rank 0 waits",
    }
    assert summary.get(scenario, "has not entered all_reduce #") in report["cause"]["summary"]


def test_sends_and_receives_do_not_pass_for_collectives(ddprun):
    job = ddprun.job(*END_SOON, STALLS, "only_transfers", 1, workers=1)
    summary = job.agreed(124, kind="mismatch")["cause"]["summary"]
    assert re.search("rank 1 .* is waiting in recv, but rank 0 waits in all_reduce #1", summary)


@pytest.mark.slow
def test_a_stopped_pytorch_rank(ddprun):
    path = f"{PYTHON.parent}:{os.environ['PATH']}"
    job = ddprun.job(*END_SOON, STALLS, "forever", 0, workers=1, env={"PATH": path})
    pid = job.ready(1)[0]
    os.kill(pid, signal.SIGSTOP)
    report = job.agreed(124, kind="stall", rank=0)
    assert "is stopped" in entry(report, 0) and "in steps" in entry(report, 0)
    assert f"kill -CONT {pid}" in report["cause"]["advice"]


@pytest.mark.slow
def test_a_rank_that_is_short_of_data_is_the_one_that_left_its_loop(ddprun):
    report = ddprun.job(*END_SOON, STALLS, "short", 0, workers=1).agreed(
        124, kind="mismatch", rank=0
    )
    assert "entered barrier, but rank 1 entered all_reduce (10 x" in report["cause"]["summary"]


def test_mismatched_collectives_show_both_sides(ddprun):
    job = ddprun.job(*END_SOON, STALLS, "broadcast", 2, nodes=1, workers=3)
    summary = job.agreed(124, kind="mismatch", rank=2)["cause"]["summary"]
    assert "broadcast (7 x float32), but ranks 0-1 entered all_reduce (10 x float32)" in summary


@pytest.mark.slow
def test_groups_are_compared_separately_and_a_waiting_rank_is_not_blamed(ddprun):
    report = ddprun.job(*END_SOON, STALLS, "groups", 2).agreed(124, kind="stall", ranks="2")
    assert "all_reduce #1 (5 x float32) of group 2, in which rank 1" in report["cause"]["summary"]


@pytest.mark.slow
def test_without_a_flight_recorder_the_counts_are_enough(ddprun):
    job = ddprun.job(*END_SOON, STALLS, "sleep", 0, workers=1, env={"TORCH_FR_BUFFER_SIZE": 0})
    assert "in hold_up" in entry(job.agreed(124, kind="stall", rank=0), 0)


@pytest.mark.parametrize(("scenario", "kind"), [("sleep", "stall"), ("short", "mismatch")])
@pytest.mark.slow
def test_when_pytorchs_own_timeout_fires_first(ddprun, scenario, kind):
    job = ddprun.job("--teardown-timeout", 3, STALLS, scenario, 1, "--timeout", 3, workers=1)
    report = job.agreed(124, kind=kind, rank=1)
    assert kind == "mismatch" or "in hold_up" in entry(report, 1)


@pytest.mark.parametrize("patient", [0, 1])
@pytest.mark.slow
def test_a_rank_that_is_cut_off_by_anothers_timeout_still_shows_the_mismatch(ddprun, patient):
    # These steps fill the flight recorder, which then takes a while to read.
    options = ["--earlier-steps", 2000, "--timeout", 3, "--patient-rank", patient]
    ddprun.job(STALLS, "short", 1, *options, workers=1).agreed(124, kind="mismatch", rank=1)


@pytest.mark.slow
def test_long_silent_work_on_all_ranks_and_a_slow_job_are_no_stall(ddprun):
    job = ddprun.job("--stall-warn", 2, *END_SOON, STALLS, "healthy", 1, workers=1)
    job.agreed(0)
    assert "stall" not in job[0].stderr


@pytest.mark.slow
def test_a_stall_is_reported_with_back_off_until_the_job_moves_again(ddprun, fifo):
    job = ddprun.job("--rdzv-id", ddprun.marker, "--stall-warn", 1, STALLS, "fifo", 1, workers=1)
    for node in job.nodes:
        node.wait_for("still stalled")
    picture = ddprun.command("status", ddprun.marker, "--stacks").stdout
    assert re.search(r"^stalled for .*: rank 1 on \S+ has not entered", picture, re.MULTILINE)
    assert picture.index("in hold_up") < picture.index("is waiting in all_reduce")
    fifo.write_text("")
    job.agreed(0)

    for node in job.nodes:
        assert node.stderr.count("in hold_up") == 1, node
        times = [float(each) for each in re.findall(r"stalled for ([\d.]+)s", node.stderr)]
        assert times[0] >= 1 and times[1] >= times[0] + 1.5


@pytest.mark.parametrize("scenario", ["next-wait", "late-answer"])
@pytest.mark.slow
def test_a_wait_that_ends_just_as_it_is_looked_into_ends_no_job(ddprun, scenario):
    job = ddprun.job("--stall-timeout", 5, WORKERS / "torch_moves_on.py", scenario, nodes=1)
    job.agreed(0)
    assert job[0].stdout.count("moved on") == 2


@pytest.mark.slow
def test_a_call_that_follows_long_local_work_has_only_just_begun(ddprun):
    ddprun.job("--stall-timeout", 5, STALLS, "gather", 1, nodes=1).agreed(0)


@pytest.mark.parametrize(
    ("fault", "kind", "doing", "where"),
    [
        ("hang", "stall", "is sleeping", "in go_wrong"),
        ("spin", "stall", "is computing", "in spin_for"),
        ("fifo", "stall", "is blocked on I/O", "in go_wrong"),
        ("late-start", "stall", "is sleeping", "in main"),
        ("mismatch", "mismatch", "is waiting in barrier #7", "in go_wrong"),
    ],
)
def test_a_rank_on_the_runtime(ddprun, backend, fault, kind, doing, where):
    report = ddprun.job(*END_SOON, RUNTIME, fault, 2, env=backend).agreed(124, kind=kind, ranks="2")
    assert doing in entry(report, 2)
    # The stack of a rank that polls is different at every look.
    assert where in entry(report, 2) or (backend and fault == "mismatch")
    assert "ranks 0-1,3 are waiting in" in "\n".join(report["cause"]["evidence"])


def test_a_native_stack_needs_no_tool_and_is_found_behind_a_wrapper(ddprun):
    wrapped = ["/bin/sh", "-c", f"{RUNTIME} hang 1; exit"]
    job = ddprun.job(*END_SOON, *wrapped, nodes=1, env={"PATH": "/none"})
    assert re.search("in main\n.*in go_wrong", entry(job.agreed(124, rank=1), 1), re.DOTALL)


def test_a_stopped_rank_of_train_is_named_and_the_job_goes_on(ddprun):
    job = ddprun.job(
        "--rdzv-id", ddprun.marker, "--stall-warn", 1, "train", "--generated", "--epochs", 10000
    )
    job[0].wait_for("step 1/")
    status = json.loads(ddprun.command("status", ddprun.marker, "--json", "--stacks").stdout)
    assert status["stacks"][0] == "no stall can be seen"
    pid = status["workers"][3]["pid"]
    os.kill(pid, signal.SIGSTOP)
    job[0].wait_for(r"stalled for .*: rank 3 on \S+ is stopped, while rank")
    os.kill(pid, signal.SIGCONT)
    for node in job.nodes:
        node.wait_for("the job moves again after")
    stop(job)


MOVES_ON = """
import os, signal, sys, time
def first_place():
    print("first")
    open("fifo").read()
    if sys.argv[1] == "late-dump":
        signal.raise_signal(signal.SIGRTMAX - 3)
first_place()
os.closerange(3, 1000)
print("second")
time.sleep(600)
"""


@pytest.mark.parametrize("left_behind", ["answer", "late-dump"])
def test_a_rank_that_can_no_longer_answer_is_not_shown_where_it_once_was(ddprun, fifo, left_behind):
    script = ddprun.script("moves_on.py", MOVES_ON)
    job = ddprun.job("--rdzv-id", ddprun.marker, script, left_behind, nodes=1, workers=1)
    job[0].wait_for("first$")
    if left_behind == "answer":
        assert "first_place" in ddprun.command("status", ddprun.marker, "--stacks").stdout
    fifo.write_text("")
    job[0].wait_for("second$")
    picture = ddprun.command("status", ddprun.marker, "--stacks").stdout
    assert "rank 0 (" in picture and "first_place" not in picture, picture
    stop(job)


def test_a_rank_that_often_wakes_is_not_said_to_wait_for_a_socket(ddprun):
    doze = "import time\nprint('dozing')\nwhile True: time.sleep(0.003); sum(range(40000))"
    job = ddprun.job("--rdzv-id", ddprun.marker, ddprun.script("doze.py", doze), nodes=1, workers=1)
    job[0].wait_for("dozing")
    looks = "".join(ddprun.command("status", ddprun.marker, "--stacks").stdout for _ in range(20))
    # On busy cores it may mostly be waiting for one, which counts as computing.
    assert re.search("is (sleeping|computing)", looks) and "for a socket" not in looks, looks
    stop(job)


def test_a_rank_of_train_that_is_blocked_on_its_data(ddprun, tmp_path):
    idx.write_dataset(tmp_path / "0")
    shutil.copytree(tmp_path / "0", tmp_path / "1")
    (tmp_path / "1/t10k-labels-idx1-ubyte").unlink()
    os.mkfifo(tmp_path / "1/t10k-labels-idx1-ubyte")
    job = ddprun.job(*END_SOON, "train", "--data", "${local_rank}", nodes=1)
    assert "is blocked on I/O" in entry(job.agreed(124, kind="stall", rank=1), 1)


def test_when_all_have_entered_the_transport_is_suspected(ddprun, gpus):
    job = ddprun.job(*END_SOON, RUNTIME, "none", 0, env=gpus | {"STAND_IN_FAULT": "hang-at-1"})
    cause = job.agreed(124, kind="stall", rank=None)["cause"]
    assert "ranks 0-3 have all entered all_reduce #1" in cause["summary"]
    assert "never been able to communicate; run ddprun check" in cause["advice"]


def test_a_network_that_drops_only_the_workers_traffic(ddprun, network):
    hosts = network.add("gpu01", "gpu02")
    job = ddprun.job(*END_SOON, RUNTIME, "none", 0, workers=1, hosts=hosts)
    job.ready(1)
    hosts[0].filter_input("tcp dport != 29500 drop")
    assert "run ddprun check" in job.agreed(124, kind="stall")["cause"]["advice"]


def test_long_work_on_the_runtime_is_no_stall(ddprun, backend):
    job = ddprun.job("--stall-timeout", 1, RUNTIME, "compute", "all", workers=1, env=backend)
    job.agreed(0)


@pytest.mark.parametrize(
    "worker", [[STALLS, "straggle"], [RUNTIME, "slow"]], ids=["torch", "runtime"]
)
def test_a_straggler_is_named_with_its_cost(ddprun, worker):
    job = ddprun.job("--stall-warn", 1.5, *worker, 1, workers=1)
    (share,) = job[0].wait_for(r"rank 1 on \S+ is persistently the last to arrive; .* \((\d+)%\)")
    assert int(share) > 30
    stop(job)


def test_without_any_source_a_stopped_rank_is_still_named(ddprun):
    job = ddprun.job(*END_SOON, "sh", "-c", "[ $RANK = 1 ] && kill -STOP $$$$; exec sleep 600")
    job.agreed(124, kind="stall", ranks="1")


@pytest.mark.slow
def test_without_the_hook_idleness_is_reported_but_ends_nothing(ddprun, fifo):
    job = ddprun.job("--no-python-hook", "--stall-warn", 1, *END_SOON, STALLS, "fifo", 1, workers=1)
    job[0].wait_for("still stalled .* rank 0 may be waiting for rank 1")
    assert "is blocked on I/O" in job[0].stderr
    fifo.write_text("")
    job.agreed(0)


def test_ranks_that_all_sleep_are_left_alone(ddprun):
    node = ddprun.run(
        "--nproc-per-node", 2, "--stall-warn", 0.2, "--stall-timeout", 0.3, "sleep", 1.5
    )
    assert "stall" not in node.stderr


@pytest.mark.parametrize(
    ("scenario", "kind", "text"),
    [
        ("behind", "stall", "launched 17 AllReduce, but other ranks 18 AllReduce"),
        (
            "mismatch",
            "mismatch",
            "17 AllReduce and 1 Broadcast, but other ranks 18 AllReduce and 0",
        ),
        ("unresponsive", "stall", "did not answer NCCL"),
    ],
)
def test_nccls_own_counts_name_the_rank(ddprun, scenario, kind, text):
    job = ddprun.job("--stall-timeout", 1, WORKERS / "ras_stand_in.py", scenario, 3, env=machine())
    assert text in job.agreed(124, kind=kind, ranks="3")["cause"]["summary"]


@pytest.mark.parametrize("scenario", ["moving", "old"])
def test_counts_that_move_and_an_old_nccl_raise_no_alarm(ddprun, scenario):
    job = ddprun.job("--stall-timeout", 1, WORKERS / "ras_stand_in.py", scenario, 3, env=machine())
    job.agreed(0)


@pytest.mark.slow
def test_counts_that_have_just_moved_on_end_no_job(ddprun):
    late = [WORKERS / "ras_stand_in.py", "late", 1]
    # A debugger would take so long that the next regular query came first.
    ddprun.job("--stall-timeout", 20, *late, nodes=1, env=machine(PATH="/none")).agreed(0)


def test_each_job_has_its_own_ras_address_unless_one_is_given(ddprun):
    job = ddprun.job(SHOW, env=machine())
    job.agreed(0)
    addresses = [row["NCCL_RAS_ADDR"] for node in job.nodes for row in node.json_lines()]
    assert addresses[0] == addresses[1] != addresses[2] == addresses[3]
    given = f"localhost:{free_port()}"
    node = ddprun.run(SHOW, env=machine(NCCL_RAS_ADDR=given))
    assert {row["NCCL_RAS_ADDR"] for row in node.json_lines()} == {given}


@pytest.mark.parametrize("flag", ["--stall-warn", "--stall-timeout"])
def test_the_limits_take_seconds_or_off(ddprun, flag):
    for value in ("off", 0, "1m"):
        ddprun.run(flag, value, "true")
    for value in ("-1", "nan", "1x"):
        assert "seconds, or off" in ddprun.run(f"{flag}={value}", "true", exit_code=2).stderr
