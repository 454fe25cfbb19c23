"""--max-restarts, in a job of a fixed size."""

import json
import os
import re
import signal

import pytest

from harness.attempts import WORKER, one_each, workers_in
from harness.paths import BUILT_WORKERS
from harness.processes import Job, children_of, free_port, has_exited

ALWAYS_FAILS = ["sh", "-c", "[ $RANK = 0 ] && exec sleep 600; echo oops >&2; exit 7"]


def test_the_budget_is_the_whole_jobs(ddprun):
    job = ddprun.job("--max-restarts", 2, *WORKER)
    for attempt, culprit in enumerate([3, 0, 2]):
        workers = [each for node in job.nodes for each in workers_in(attempt, node, 2)]
        assert [(each.rank, each.restarts) for each in workers] == [(n, attempt) for n in range(4)]
        workers[culprit].crash()
    report = job.agreed(137, rank=2)
    assert report["attempts"] == 3
    earlier = [(each["attempt"], each["cause"]["rank"]) for each in report["earlier_attempts"]]
    assert earlier == [(0, 3), (1, 0)]
    for node in job.nodes:
        assert re.search(
            r"attempt 0 failed .*\n.*root cause: rank 3 (.*\n)+.*restart 1 of 2", node.stderr
        )
        assert "not restarted: it has had its 2 restarts" in node.verdict
        assert re.search(r"earlier attempts:\n    0, .* rank 3 .*\n    1, .* rank 0 ", node.verdict)


def test_no_attempt_starts_before_every_process_of_the_last_is_gone(ddprun):
    script = """if [ $DDPRUN_ATTEMPT = 1 ]; then
      ! kill -0 $(cat stubborn) && ! kill -0 $(cat hidden); exit
    fi
    if [ $RANK = 1 ]; then
      trap "" TERM; setsid sleep 600 & echo $! > hidden; echo ${$} > stubborn; exec sleep 600
    fi
    until [ -s stubborn ]; do sleep 0.01; done; exit 7"""
    job = ddprun.job("--max-restarts", 1, "--teardown-timeout", 1, "sh", "-c", script, workers=1)
    assert job.agreed(0)["attempts"] == 2


@pytest.mark.parametrize("flags", [[], ["--rdzv-backend", "c10d", "--store", "worker"]], ids=str)
@pytest.mark.slow
def test_each_attempt_has_a_fresh_store(ddprun, flags):
    script = ddprun.script(
        "count.py",
        "import os, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "count = dist.distributed_c10d._get_default_store().add('count', 1)\n"
        "dist.barrier()\n"
        "print('count', count)\n"
        "dist.barrier()\n"
        "assert os.environ['DDPRUN_ATTEMPT'] == '1'\n",
    )
    job = ddprun.job("--max-restarts", 1, *flags, script, workers=1)
    job.agreed(0)
    assert sorted(re.findall(r"count (\d)", job[0].stdout + job[1].stdout)) == list("1122")


def test_the_runtime_gets_a_fresh_bootstrap(ddprun, backend):
    worker = [BUILT_WORKERS / "runtime_faults", "none", 0]
    job = ddprun.job("--max-restarts", 1, *worker, workers=1, env=backend)
    os.kill(job.ready(1)[1], signal.SIGKILL)
    for node in job.nodes:
        node.wait_for("^ready", 2)
    job[0].signal(signal.SIGTERM)
    assert job.agreed(143)["attempts"] == 2


@pytest.mark.parametrize("flags", [[], ["--store", "worker"]], ids=str)
def test_one_node_keeps_its_master_port(ddprun, flags):
    port = free_port()
    script = "echo $MASTER_PORT; [ $DDPRUN_ATTEMPT = 1 ]"
    node = ddprun.run("--max-restarts", 1, "--master-port", port, *flags, "sh", "-c", script)
    assert node.stdout.split() == [str(port)] * 2


def test_each_attempt_has_its_own_logs(ddprun, tmp_path):
    script = "echo in $DDPRUN_ATTEMPT; [ $DDPRUN_ATTEMPT = 1 ]"
    ddprun.run("--max-restarts", 1, "--log-dir", "logs", "-r", 1, "sh", "-c", script)
    (folder,) = (tmp_path / "logs").iterdir()
    logs = [(folder / f"attempt_{number}/0/stdout.log").read_text() for number in (0, 1)]
    assert logs == ["in 0\n", "in 1\n"]


def test_an_error_file_is_not_held_against_the_next_attempt(ddprun):
    record = json.dumps({"message": {"message": "OldError: of the first attempt"}})
    script = f"[ $DDPRUN_ATTEMPT = 1 ] || echo '{record}' > $TORCHELASTIC_ERROR_FILE; exit 7"
    report = ddprun.run("--max-restarts", 1, "sh", "-c", script, exit_code=7).report
    assert "OldError" in report["earlier_attempts"][0]["cause"]["summary"]
    assert "OldError" not in json.dumps(report["cause"])


@pytest.mark.parametrize("codes", ["7", "2,5-9"])
def test_a_listed_exit_code_ends_the_job_at_once(ddprun, codes):
    job = ddprun.job("--max-restarts", 5, "--no-restart-on", codes, *ALWAYS_FAILS, workers=1)
    assert job.agreed(7)["attempts"] == 1
    assert "not restarted: exit code 7 is in --no-restart-on" in job[1].verdict


def test_a_program_that_cannot_run_is_not_tried_again(ddprun):
    assert ddprun.job("--max-restarts", 5, "missing").agreed(127)["attempts"] == 1
    broken = ddprun.script("broken", "#!/no/such/interpreter\n")
    assert ddprun.run("--max-restarts", 5, broken, exit_code=126).report["attempts"] == 1


def test_a_stop_is_final(ddprun):
    job = ddprun.job("--max-restarts", 5, *WORKER, workers=1)
    one_each(0, *job.nodes)
    job[1].signal(signal.SIGTERM)
    assert job.agreed(143, kind="stopped")["attempts"] == 1


def test_immediate_failures_back_off_and_the_pause_can_be_interrupted(ddprun):
    job = ddprun.job("--max-restarts", 50, *ALWAYS_FAILS, workers=1)
    job[1].wait_for("restart 4 of 50")
    job[1].signal(signal.SIGINT)
    job.agreed(130, kind="stopped", node_rank=1)
    pauses = re.findall(r"restart \d of 50(?:, in (\S+),)?", job[1].stderr)
    assert pauses[:4] == ["", "0.5s", "1s", "2s"]


def test_a_lost_node_is_waited_for(ddprun):
    flags = ["--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--max-restarts", 1]
    first, second = (ddprun.start(*flags, "--node-rank", rank, *WORKER) for rank in (0, 1))
    one_each(0, first, second)
    second.signal(signal.SIGKILL)
    first.wait_for("the job needs 2 nodes, and has 1; waiting up to 10m")
    third = ddprun.start(*flags, "--node-rank", 1, *WORKER)
    assert [(each.rank, each.restarts) for each in one_each(1, first, third)] == [(0, 1), (1, 1)]
    ddprun.go()
    report = Job([first, third]).agreed(0)
    assert report["earlier_attempts"][0]["cause"]["kind"] == "node_lost"


def test_a_node_that_was_cut_off_from_the_embedded_server_rejoins(ddprun, network):
    hosts = network.add("gpu1", "gpu2")
    job = ddprun.job("--max-restarts", 1, "--node-timeout", 2, *WORKER, hosts=hosts, workers=1)
    old = one_each(0, *job.nodes)
    hosts[1].filter_input("drop")
    job[0].wait_for("needs 2 nodes")
    job[1].wait_for("to rejoin the job")
    hosts[1].filter_input()
    one_each(1, *job.nodes)
    assert all(has_exited(worker.pid, 0) for worker in old)
    ddprun.go()
    job.agreed(0)


def test_the_embedded_servers_loss_ends_the_job_if_nothing_replaces_its_node(ddprun):
    job = ddprun.job("--max-restarts", 5, "--join-timeout", 3, *WORKER, workers=1)
    one_each(0, *job.nodes)
    job[0].signal(signal.SIGKILL)
    Job([job[1]]).agreed(125, kind="node_lost")
    assert "node 0" in job[1].verdict
    job[0].wait()


def test_one_node_without_its_keeper_gives_up_at_once(ddprun):
    node = ddprun.start("--max-restarts", 5, *WORKER)
    workers_in(0, node)
    os.kill(children_of(node.pid)[0], signal.SIGKILL)
    assert node.wait() == 125
    assert "is set aside: its keeper process was killed" in node.verdict


def test_nodes_must_agree_on_the_budget(ddprun):
    flags = ["--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    job = Job([ddprun.start(*flags, "--max-restarts", count, "true") for count in (1, 2)])
    assert "disagree on --max-restarts" in job.agreed(125)["cause"]["summary"]


def test_a_stall_that_ends_an_attempt_is_restarted(ddprun):
    script = [
        "sh",
        "-c",
        '[ $DDPRUN_ATTEMPT = 1 ] || exec "$0" hang 1',
        BUILT_WORKERS / "runtime_faults",
    ]
    report = ddprun.run(
        "--nproc-per-node", 2, "--max-restarts", 1, "--stall-timeout", 1, *script
    ).report
    assert report["earlier_attempts"][0]["cause"]["kind"] == "stall"


@pytest.mark.parametrize("codes", ["0", "256", "9-7", "a", "1,,2", "-3"])
def test_bad_codes_are_refused(ddprun, codes):
    node = ddprun.command(f"--no-restart-on={codes}", "true", exit_code=2)
    assert "--no-restart-on" in node.stderr and "2,70-79" in node.stderr
