"""ddprun top and ddprun profile, on jobs that run."""

import json
import re
import signal

import pytest

from harness.gpus import Driver
from harness.paths import DDPRUN, PYTHON, WORKERS
from harness.processes import UNTIL_GO, free_port, wait_until
from harness.terminal import Terminal

UNEVEN = WORKERS / "uneven.py"
IDLE = ["sh", "-c", f"echo ready; {UNTIL_GO}"]


def workers_of(ddprun, *words):
    return json.loads(ddprun.command("top", "--json", *words).stdout)["workers"]


def test_top_and_profile_find_the_slow_rank_on_another_host(ddprun, cluster, on_login, tmp_path):
    job = ddprun.start("--hosts", "node1,node2", UNEVEN, "loader", prefix=cluster.login.enter)
    job.wait_for("ready", 2)

    top = on_login("ddprun top --json")
    assert top.wait() == 0, top
    slow, fast = json.loads(top.stdout)["workers"]
    assert (slow["rank"], slow["host"], fast["host"]) == (1, "node2", "node1")
    assert slow["waiting_share"] < fast["waiting_share"]
    assert 0 < slow["steps_per_second"] < 1 / 0.29 and not slow["step_is_collective"]
    assert slow["memory_bytes"] > 50 << 20 and slow["gpu_share"] is None

    table = [*cluster.login.enter, DDPRUN, "top"]
    with Terminal(ddprun, table, is_alone=False) as terminal:
        terminal.wait_for("2 ranks, the slowest first")
        terminal.wait_until(
            lambda shown: re.search(r"NOW IN\n1 +node2 .*\n0 +node1", shown), "rows"
        )
        terminal.type("q")
        terminal.wait_for("exit code 0")

    profile = on_login("ddprun profile last --seconds 3 --output trace.json")
    assert profile.wait() == 0, profile
    assert "rank 1 on node2 is the slowest" in profile.stdout, profile
    assert "augment (uneven.py)" in profile.stdout.splitlines()[2], profile
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    for rank in (0, 1):
        own = [event for event in events if event["pid"] == rank]
        threads = [event["args"]["name"] for event in own if event["name"] == "thread_name"]
        assert any(name.startswith("process ") for name in threads), threads
        assert any(event.get("cat") == "collective" for event in own)
    assert {event["pid"] for event in events} == {0, 1}
    ddprun.go()
    assert job.wait() == 0, job


def test_the_bundled_trainer_is_measured_and_sampled(ddprun, alone, tmp_path):
    train = ["train", "--generated", "--hidden", 32, "--steps", 100_000_000]
    node = ddprun.start("--nproc-per-node", 2, *train)
    node.wait_for(r"step \d")
    assert all(worker["steps_per_second"] > 0 for worker in workers_of(ddprun))
    profile = ddprun.command("profile", "last", "--rank", 1, "--seconds", 1, "-o", "trace.json")
    assert "rank 1 on" in profile.stdout
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["pid"] for event in events} == {1}
    assert "main" in {event["name"] for event in events}
    node.signal(signal.SIGTERM)
    assert node.wait() == 143


def test_a_pipe_gets_one_table_and_prometheus_the_same_figures(ddprun, alone):
    job = ddprun.job(*IDLE)
    for node in job.nodes:
        node.wait_for("ready", 2)
    heading, *rows = ddprun.command("top").stdout.splitlines()
    assert heading.split()[:4] == ["RANK", "NODE", "STEPS/S", "WAITING"]
    assert [row.split()[0] for row in rows] == list("0123")
    address = f"127.0.0.1:{free_port()}"
    exporter = ddprun.spawn([DDPRUN, "top", "last", "--metrics", address])
    exporter.wait_for("serving /metrics")

    def has_figures():
        fetch = "import sys, http.client as h; c = h.HTTPConnection(sys.argv[1])\n"
        fetch += "c.request('GET', '/metrics'); print(c.getresponse().read().decode())"
        page = alone.output(PYTHON, "-c", fetch, address)
        return re.search(r'^ddprun_rank_memory_bytes\{rank="3"\} [1-9]', page, re.M)

    wait_until(has_figures, "the first measurement")
    ddprun.go()
    job.agreed(0)
    assert exporter.wait() == 0


def test_top_shows_each_ranks_gpu(ddprun, alone, gpus, tmp_path):
    driver = Driver(tmp_path / "gpus")
    driver.set_gpu(1, "busy", 87)
    driver.set_gpu(1, "used", 3 << 30)
    node = ddprun.start("--nproc-per-node", 2, *IDLE, env=driver.machine())
    node.wait_for("ready", 2)

    def gpu_figures():
        workers = sorted(workers_of(ddprun), key=lambda worker: worker["rank"])
        return [(worker["gpu_share"], worker["gpu_memory_bytes"]) for worker in workers]

    wait_until(lambda: gpu_figures() == [(0, 0), (0.87, 3 << 30)], "the GPUs' figures")
    ddprun.go()
    assert node.wait() == 0


def test_top_reaches_a_job_of_the_daemons(ddprun, lab):
    lab.add_daemons("", "")
    job = lab.submit("--nnodes", 2, *IDLE)
    wait_until(lambda: lab.status(job)["state"] == "running", "the job to run")
    assert [worker["rank"] for worker in workers_of(ddprun, job)] == [0, 1]
    ddprun.go()
    assert lab.wait_for_end(job)["outcome"] == "succeeded"


def test_top_and_status_reach_a_slurm_job_from_the_login_host(ddprun, sbatch, on_login, tmp_path):
    job = sbatch("-N 2", f"srun ddprun --nproc-per-node 1 sh -c 'echo ready; {UNTIL_GO}'")
    job.wait_for("ready", 2)
    wait_until(lambda: list(tmp_path.glob("state/ddprun/history/*.json")), "the job's record")
    top = on_login("ddprun top last --json")
    assert top.wait() == 0, top
    assert len({worker["host"] for worker in json.loads(top.stdout)["workers"]}) == 2
    ddprun.go()
    assert job.wait() == 0, job
    status = on_login("ddprun status last")
    assert status.wait() == 0 and "attempt 0 began on node" in status.stdout, status


@pytest.mark.parametrize("command", ["top", "profile", "debug"])
def test_a_job_that_has_ended_is_said_to_have(ddprun, alone, command):
    assert "there is no last job" in ddprun.command(command, "last", exit_code=2).stderr
    ddprun.run("true")
    assert "has ended: it succeeded" in ddprun.command(command, "last", exit_code=2).stderr
