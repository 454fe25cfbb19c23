"""--hosts through a real ssh and sshd."""

import contextlib
import json
import os
import re
import signal
from pathlib import Path

import pytest

from harness.attempts import WORKER, workers_in
from harness.hosts import hidden
from harness.paths import COUNTER, SHOW, WORKERS
from harness.processes import children_of, wait_until


@pytest.fixture
def start(ddprun, cluster):
    return lambda *words, on=cluster.login, **options: ddprun.start(
        *words, prefix=on.enter, **options
    )


def launcher_of(node):
    (pid,) = children_of(node.pid)
    return pid


@pytest.mark.slow
def test_a_job_runs_from_a_machine_that_is_no_node(start):
    job = start("--hosts", "node3,root@alias", "--nproc-per-node", 2, WORKERS / "all_reduce.py")
    assert job.wait() == 0, job
    assert sorted(re.findall(r'^\[(\d)\] \{.*"total": 10', job.stdout, re.M)) == list("0123")
    assert "2 nodes start 4 ranks; node3 has ranks 0-1" in job.stderr
    assert "joined: node2 from" in job.stderr and len(job.stderr.splitlines()) == 3, job
    assert (job.report["nodes"], job.report["ranks"]) == (2, 4)


@pytest.mark.parametrize("hosts", ["localhost,node2,localhost", "node2,localhost,node[3]"])
def test_this_machine_may_be_among_the_nodes(start, cluster, hosts):
    job = start("--hosts", hosts, "train", "--generated", "--steps", 5, on=cluster.nodes[0])
    assert job.wait() == 0, job
    assert "3 ranks on CPU" in job.stdout


def test_a_host_file_gives_order_and_slots(start, ddprun):
    (ddprun.directory / "hosts").write_bytes(
        b"\xef\xbb\xbf# two\r\nnode3 slots=2\r\n\r\nnode[1-2]:1\r\n"
    )
    job = start("--hostfile", "hosts", "--nnodes", 2, "sh", "-c", "hostname")
    assert job.wait() == 0, job
    assert sorted(job.stdout.splitlines()) == ["[0] node3", "[1] node3", "[2] node1"]


def test_directory_arguments_and_environment_arrive_as_data(start, tmp_path):
    odd = "a 'b' \"c\" $(touch x) `touch x`; \\ * ! \n\udcff é"
    directory = tmp_path / odd
    directory.mkdir()
    flags = ["--label", "never", "--env", "GIVEN=1=2", "--env", "DISPLAY", "--env", "EMPTY="]
    env = {"ODD": odd, "HOME": "/elsewhere", "DISPLAY": ":7", "TMUX": "here", "PET_ROLE": "r"}
    job = start("--hosts", "node1,node2", *flags, SHOW, odd, "", "--", "-x", env=env, cwd=directory)
    assert job.wait() == 0, job
    assert len(job.json_lines()) == 2
    for row in job.json_lines():
        assert row["argv"][1:] == [odd, "", "--", "-x"]
        assert (row["PWD"], row["ODD"]) == (str(directory), odd)
        assert (row["GIVEN"], row["DISPLAY"], row["EMPTY"], row["ROLE_NAME"]) == (
            "1=2",
            ":7",
            "",
            "r",
        )
        assert row["HOME"] != "/elsewhere" and "TMUX" not in row
    assert list(tmp_path.rglob("x")) == []


def test_the_secret_is_in_no_command_line_or_environment_and_keeps_others_out(
    start, ddprun, cluster
):
    job = start("--hosts", "node1,node2", "--master-port", 29555, "--rdzv-id", "j", COUNTER)
    job.wait_for("ready", 2)
    everything = cluster.output(
        "sh", "-c", "cat /proc/[0-9]*/cmdline /proc/[0-9]*/environ 2>/dev/null; true"
    )
    assert set(re.findall(r"[0-9a-f]{64}", everything)) <= set(
        re.findall(r"[0-9a-f]{64}", str(ddprun.environment))
    )

    flags = ["--nnodes", 2, "--rdzv-endpoint", "node1:29555", "--rdzv-id", "j"]
    stranger = start(*flags, "true", on=cluster.nodes[2])
    assert stranger.wait() == 125
    assert "admits only nodes that hold its key" in stranger.verdict
    ddprun.go()
    assert job.wait() == 0


def test_the_endpoint_may_be_on_any_of_the_hosts(start):
    job = start("--hosts", "node1,node2", "--master-addr", "node2", "--tee", 1, "echo", "hello")
    assert job.wait() == 0, job
    assert sorted(job.stdout.splitlines()) == ["[default0]:hello", "[default1]:hello"]


def test_a_failure_has_one_verdict(start):
    worker = "test $RANK = 3 && { echo no shard >&2; exit 7; }; exec sleep 600"
    job = start("--hosts", "node[1-3]", "--nproc-per-node", 2, "sh", "-c", worker)
    assert job.wait() == 7, job
    assert job.stderr.count("root cause") == 1
    assert "rank 3 on node2" in job.verdict and "[3] no shard" in job.stderr
    assert job.report["cause"]["rank"] == 3


def test_ctrl_c_lets_remote_workers_save(start):
    job = start("--hosts", "node1,node2", COUNTER)
    job.wait_for("ready", 2)
    os.kill(launcher_of(job), signal.SIGUSR1)
    job.wait_for("got SIGUSR1", 2)
    os.kill(launcher_of(job), signal.SIGINT)
    assert job.wait() == 130, job
    assert [job.stdout.count(text) for text in ("SIGUSR1", "SIGINT", "saved")] == [2, 2, 2]
    assert "root cause: ddprun on login received SIGINT" in job.verdict


def test_a_killed_launcher_ends_the_remote_workers(start, ddprun):
    job = start("--hosts", "node1,node2", COUNTER)
    job.wait_for("ready", 2)
    os.kill(launcher_of(job), signal.SIGKILL)
    wait_until(lambda: not ddprun.survivors(), "the workers to end")


@pytest.mark.parametrize("node", [0, 1])
def test_a_killed_ssh_ends_the_job_and_is_named(start, ddprun, node):
    job = start("--hosts", "node1,node2", COUNTER)
    job.wait_for("ready", 2)
    os.kill(sorted(children_of(launcher_of(job)))[node], signal.SIGKILL)
    assert job.wait() == 125, job
    assert f"between the launcher and node {node} (node{node + 1}) was lost" in job.verdict
    wait_until(lambda: not ddprun.survivors(), "the workers to end")


@contextlib.contextmanager
def cut_off(host, *rules):
    host.filter_input(*rules)
    try:
        yield
    finally:
        host.filter_input()


def test_a_connection_that_falls_silent_ends_the_remote_workers(start, ddprun, cluster):
    job = start("--hosts", "node1,node2", "--node-timeout", 6, COUNTER)
    job.wait_for("ready", 2)
    with cut_off(cluster.login, "tcp sport 22 drop"), contextlib.ExitStack() as cuts:
        for node in cluster.nodes:
            cuts.enter_context(cut_off(node, "tcp dport 22 drop"))
        assert job.wait() == 125, job
        assert "was lost: it was silent for 6s" in job.verdict
        wait_until(lambda: not cluster.launchers(), "the agents to end")
    assert ddprun.survivors() == {}


@pytest.mark.full
def test_a_suspended_launcher_is_blamed_and_not_its_nodes(start, cluster):
    job = start("--hosts", "node1,node2", "--node-timeout", 6, COUNTER)
    job.wait_for("ready", 2)
    os.kill(launcher_of(job), signal.SIGSTOP)
    wait_until(lambda: "ddp-keeper" not in cluster.launchers(), "the workers to end")
    job.signal(signal.SIGCONT)  # nsenter has stopped with its child, and wakes it
    assert job.wait() == 125, job
    assert "root cause: the launcher on login was suspended for " in job.verdict


@pytest.mark.parametrize(
    ("host", "message"),
    [
        ("nowhere", r"cannot start node 1 \(nowhere\): .*Could not resolve hostname"),
        ("login", r"cannot start node 1 \(login\): .*Connection refused"),
        ("nobody@node2", r"cannot start node 1 \(node2\): the login was refused.*\n.*ssh-copy-id"),
    ],
)
def test_a_host_that_cannot_be_reached_is_named(start, tmp_path, host, message):
    job = start("--hosts", f"node1,{host},node3", "touch", "started")
    assert job.wait() == 125, job
    assert re.search(message, job.verdict), job
    assert not (tmp_path / "started").exists()


def test_a_host_that_does_not_answer_is_waited_for_aloud(start, cluster):
    with cut_off(cluster.nodes[1], "tcp dport 22 drop"):
        job = start("--hosts", "node1,node2", "true")
        job.wait_for("waiting to reach node2$")
        os.kill(launcher_of(job), signal.SIGTERM)
        assert job.wait() == 143, job


@pytest.mark.parametrize("missing_on", [1, 2])
@pytest.mark.parametrize(
    ("missing", "code", "message"),
    [
        ("directory", 125, "on {}, cannot enter the working directory .*/work: No such file"),
        ("program", 127, "'./job.sh' was not found on {}"),
    ],
)
def test_what_one_host_lacks_is_named(
    start, ddprun, cluster, tmp_path, missing_on, missing, code, message
):
    work = tmp_path / "work"
    work.mkdir()
    ddprun.script("work/job.sh", f"#!/bin/sh\ntouch {tmp_path}/started\n")
    host = cluster.nodes[missing_on - 1]
    with hidden(host, {"directory": tmp_path, "program": work}[missing]):
        job = start("--hosts", "node1,node2", "./job.sh", cwd=work)
        assert job.wait() == code, job
    assert re.search(message.format(host.name), job.verdict), job
    assert not (tmp_path / "started").exists()


def test_a_talkative_login_script_does_no_harm(start, cluster):
    bashrc = Path(cluster.directory / ".bashrc")
    bashrc.write_text("printf 'Welcome DDPR'; echo quota exceeded >&2\n")
    try:
        job = start("--hosts", "node1", "echo", "hello")
        assert (job.wait(), job.stdout) == (0, "hello\n"), job
    finally:
        bashrc.unlink()


def test_check(start):
    job = start("--hosts", "node[1-3]", "--json", subcommand="check")
    assert job.wait() == 0, job
    report = json.loads(job.stdout)
    assert [node["host"] for node in report["nodes"]] == ["node1", "node2", "node3"]
    assert report["all_reduces"][-1]["nodes"] == [0, 1, 2]


def test_a_lost_node_leaves_the_others_running_and_is_started_again(start, cluster, tmp_path):
    job = start("--hosts", "node1,node2,node3", "--nnodes", "2:3", *WORKER)
    worker = workers_in(0, job, 3)[1]
    cluster.signal(cluster.agent_of(worker.pid), signal.SIGKILL)
    job.wait_for("no connection to node2")
    job.wait_for(r"attempt [12]: \d 3 0", 3)
    (tmp_path / "go").touch()
    assert job.wait() == 0, job
    assert (
        job.report["nodes"] == 3 and job.report["earlier_attempts"][0]["cause"]["host"] == "node2"
    )


def test_an_elastic_job_starts_without_a_host_that_is_down(start):
    flags = ["--nnodes", "2:3", "--rdzv-conf", "last_call_timeout=1"]
    job = start("--hosts", "node1,nowhere,node3", *flags, "true")
    assert job.wait() == 0, job
    assert job.report["nodes"] == 2 and "no connection to nowhere" in job.stderr
