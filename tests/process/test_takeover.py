"""A job that may restart outlives its server's node, and an elastic job lets any node leave."""

import json
import os
import re
import shlex
import signal
import socket

import pytest

from harness.attempts import WORKER, one_each, workers_in
from harness.elastic import finish, kill, places, starter
from harness.paths import DDPRUN
from harness.processes import Job, free_port, parent_of, wait_for_exit, wait_until

TAKEN_OVER = r"(\S+) has taken over the rendezvous server from \S+, on port (\d+)"


@pytest.fixture
def keyed(ddprun):
    ddprun.command("keygen", "key")
    return ["--key-file", "key"]


def at(host):
    return f"{host.address}:29400"


def causes(report):
    return [each["cause"] and each["cause"]["kind"] for each in report["earlier_attempts"]]


def agent_of(worker):
    return parent_of(parent_of(worker.pid))


def with_vote(first, *others):
    """Returns once all have a vote, which a restart shows: no attempt begins before the voters have
    recorded it."""
    one_each(0, first)[0].crash()
    one_each(1, first)
    for node in others:
        node.wait_for("attempt 1: |waits as a spare")


def first_worker_of_two(job, attempt):
    wait_until(lambda: len(re.findall(rf"attempt {attempt}: \d 2", job.output)) == 2, job)
    return re.search(rf"attempt {attempt}: 0 2 {attempt} (\d+)", job.output)[1]


def split(one, other):
    for side, rest in ((one, other), (other, one)):
        for host in side:
            host.filter_input(*(f"ip saddr {each.ip_address} drop" for each in rest))


def test_a_spare_and_a_node_replace_the_server_and_keep_the_budget(ddprun, network, keyed):
    hosts = network.add("gpu1", "gpu2", "gpu3")
    start = starter(ddprun, 2, "--max-restarts", 3, *keyed, endpoint=at(hosts[0]))
    a, b = start(on=hosts[0]), start(on=hosts[1])
    spare = start(on=hosts[2])
    with_vote(a, b, spare)
    kill(a)
    assert places(2, spare, b) == [(0, 2, 2), (1, 2, 2)]
    assert "root cause: node 0 (gpu1) was lost" in b.stderr and re.search(TAKEN_OVER, b.stderr)

    # The first node's replacement joins, and so does a node that asks it the way.
    again, late = start(on=hosts[0]), start(on=hosts[2])
    for node in (again, late):
        node.wait_for("waits as a spare")
    one_each(2, b)[0].crash()
    one_each(3, spare, b)[0].exit()
    report = Job([b, spare, again, late]).agreed(7)
    assert causes(report) == ["signal", "node_lost", "signal"]
    assert "it has had its 3 restarts" in b.verdict


def test_two_nodes_go_on_once_the_servers_replacement_shows_that_it_has_ended(ddprun, network):
    hosts = network.add("gpu1", "gpu2")
    flags = ["--nnodes", 2, "--rdzv-endpoint", f"{hosts[0].address}:29500", "--max-restarts", 9]

    def start(rank):
        return ddprun.start(*flags, "--node-rank", rank, *WORKER, prefix=hosts[rank].enter)

    nodes = [start(0), start(1)]
    with_vote(*nodes)
    for attempt, lost in ((2, 0), (3, 1)):
        kill(nodes[lost])
        nodes[lost] = start(lost)
        assert places(attempt, *nodes) == [(0, 2, attempt), (1, 2, attempt)]
        assert "attempt 0:" not in nodes[lost].stdout
    assert causes(finish(ddprun, *nodes)) == ["signal", "node_lost", "node_lost"]


def test_on_one_machine_the_last_node_needs_no_majority(ddprun):
    start = starter(ddprun, "1:3", "--max-restarts", 1)
    a, b, c = start(), start(), start()
    with_vote(a, b, c)
    kill(a)
    one_each(2, b, c)
    kill(b)
    assert places(3, c) == [(0, 1, 1)]
    finish(ddprun, c)


def test_without_a_budget_the_new_server_gives_the_verdict(ddprun):
    start = starter(ddprun, 2, "--max-restarts", 1)
    a, b, spare = start(), start(), start()
    with_vote(a, b, spare)
    kill(a)
    Job([b, spare]).agreed(125, kind="node_lost", node_rank=0)
    assert "it has had its 1 restart" in b.verdict


@pytest.mark.full
def test_half_of_the_nodes_take_nothing_over(ddprun, network):
    hosts = network.add("gpu1", "gpu2")
    start = starter(ddprun, "1:2", "--max-restarts", 1, "--join-timeout", 2, endpoint=at(hosts[0]))
    a, b = start("--join-timeout", 60, on=hosts[0]), start(on=hosts[1])
    with_vote(a, b)
    kill(a)
    Job([b]).agreed(125, kind="node_lost", node_rank=0)
    assert "too few of the nodes that vote" in b.verdict and "attempt 2" not in b.stdout


@pytest.mark.parametrize("rule", ["drop", pytest.param("reject", marks=pytest.mark.full)])
def test_only_the_majority_goes_on_and_the_old_server_rejoins(ddprun, network, rule):
    hosts = network.add("gpu1", "gpu2", "gpu3")
    flags = ["--max-restarts", 1, "--node-timeout", 2]
    start = starter(ddprun, "1:3", *flags, endpoint=at(hosts[0]))
    a, b, c = (start(on=host) for host in hosts)
    with_vote(a, b, c)
    old = one_each(1, a)[0]
    hosts[0].filter_input(rule if rule == "drop" else "meta l4proto tcp reject with tcp reset")
    for host in hosts[1:]:
        host.filter_input(f"ip saddr {hosts[0].ip_address} {rule}")
    assert [each.world_size for each in one_each(2, b, c)] == [2, 2]
    a.wait_for(r"lost most of the nodes that vote \(gpu2, gpu3\)")
    wait_for_exit(old.pid)
    for host in hosts:
        host.filter_input()
    assert [each.world_size for each in one_each(3, a, b, c)] == [3, 3, 3]
    assert "attempt 2:" not in a.stdout
    finish(ddprun, a, b, c)


@pytest.mark.full
def test_of_two_equal_halves_the_servers_goes_on(ddprun, network):
    hosts = network.add("gpu1", "gpu2", "gpu3", "gpu4")
    start = starter(ddprun, "2:4", "--max-restarts", 1, "--node-timeout", 2, endpoint=at(hosts[0]))
    nodes = [start(on=host) for host in hosts]
    with_vote(*nodes)
    split(hosts[:2], hosts[2:])
    assert places(2, *nodes[:2]) == [(0, 2, 1), (1, 2, 1)]
    for node in nodes[2:]:
        node.wait_for("to rejoin the job")
    for host in hosts:
        host.filter_input()
    assert [each.world_size for each in one_each(3, *nodes)] == [4] * 4
    assert not any("taken over" in node.stderr for node in nodes)
    finish(ddprun, *nodes)


@pytest.mark.full
def test_a_silent_voter_of_two_is_replaced_once_it_has_given_up(ddprun, network):
    hosts = network.add("gpu1", "gpu2", "gpu3", "gpu4")
    start = starter(ddprun, "1:3", "--max-restarts", 1, last_call=2, endpoint=at(hosts[0]))
    a, b = start(on=hosts[0]), start("--node-timeout", 1, "--join-timeout", 3, on=hosts[1])
    with_vote(a, b)
    split(hosts[1:2], hosts[:1] + hosts[2:])
    assert b.wait() == 125
    c, d = (start(on=host, env={"DDPRUN_LOG": "debug"}) for host in hosts[2:])
    for node in (c, d):
        node.wait_for("Voting", 2)
    kill(a)
    c.wait_for(TAKEN_OVER)
    for node in (c, d):
        node.wait_for(r"attempt \d+: \d 2 1 ")
    finish(ddprun, c, d)


def test_a_new_server_admits_only_nodes_with_the_key(ddprun, keyed):
    start = starter(ddprun, "1:2", "--max-restarts", 1)
    a, b = start(*keyed), start(*keyed)
    with_vote(a, b)
    kill(a)
    ((_, port),) = b.wait_for(TAKEN_OVER)
    one_each(2, b)
    there = ["--rdzv-endpoint", f"127.0.0.1:{port}"]
    stranger = start(*there)
    assert stranger.wait() == 125 and "hold its key" in stranger.verdict
    newcomer = start(*there, *keyed)
    assert places(3, b, newcomer) == [(0, 2, 1), (1, 2, 1)]
    finish(ddprun, b, newcomer)


def test_a_canvass_without_the_jobs_signature_changes_nothing(ddprun):
    port = free_port()
    flags = ["--nnodes", 2, "--max-restarts", 1, "--rdzv-endpoint", f"127.0.0.1:{port}"]
    nodes = [ddprun.start(*flags, "--node-rank", rank, *WORKER) for rank in range(2)]
    with_vote(*nodes)
    body = b'{"purpose": "victory", "from": "x", "term": 9, "signature": "00"}'
    text = b'{"version": 2, "job": "none", "attempt": 0, "type": "canvass", "body": %s}' % body
    with socket.create_connection(("127.0.0.1", port)) as link:
        link.sendall(b"DDPR" + len(text).to_bytes(4, "big") + text)
        answer = link.makefile("rb").read()
    assert b'"ballot"' in answer and b'"newer":null' in answer and b'"term":0' in answer
    assert finish(ddprun, *nodes)["attempts"] == 2


def test_another_job_at_the_old_endpoint_is_left_alone(ddprun):
    start = starter(ddprun, "1:2", "--max-restarts", 1, job_id="none")
    a, b = start(), start()
    with_vote(a, b)
    kill(a)
    one_each(2, b)
    other = start("--rdzv-conf", "last_call_timeout=0", program=["echo", "its own"])
    assert other.wait() == 0 and other.stdout == "its own\n"
    assert finish(ddprun, b)["attempts"] == 3


def test_a_second_job_that_a_replacement_began_gives_way_to_the_first(ddprun, network):
    hosts = network.add("gpu1", "gpu2", "gpu3")
    start = starter(ddprun, "1:3", "--max-restarts", 1, endpoint=at(hosts[0]), job_id="none")
    a, b, c = (start(on=host) for host in hosts)
    with_vote(a, b, c)
    kill(a)
    one_each(2, b, c)
    hosts[0].filter_input("meta l4proto tcp reject with tcp reset")
    second = start("--rdzv-conf", "last_call_timeout=0", on=hosts[0])
    one_each(0, second)
    hosts[0].filter_input()
    assert second.wait() == 125 and "an earlier job with this command" in second.verdict
    again = start(on=hosts[0])
    assert [each.world_size for each in one_each(3, again, b, c)] == [3, 3, 3]
    assert causes(finish(ddprun, again, b, c)) == ["signal", "node_lost", None]


def test_an_address_that_moves_to_a_voter_does_not_show_that_the_server_has_ended(ddprun, network):
    hosts = network.add("gpu1", "gpu2")
    hosts[0].ip("address add 10.211.0.100/24 dev eth0")
    start = starter(ddprun, "1:2", "--max-restarts", 1, endpoint="10.211.0.100:29400")
    a, b = (start(on=host) for host in hosts)
    with_vote(a, b)
    hosts[1].ip("address add 10.211.0.100/32 dev lo")
    assert b.wait_for("to rejoin the job|has taken over") == ["to rejoin the job"]
    for node in (a, b):
        node.signal(signal.SIGINT)
    assert [a.wait(), b.wait()] == [130, 130] and "taken over" not in b.stderr


def test_sigterm_ends_a_node_that_waits_for_a_server(ddprun, network):
    hosts = network.add("gpu1", "gpu2")
    start = starter(
        ddprun, "1:2", "--max-restarts", 1, "--shutdown-timeout", 3600, endpoint=at(hosts[0])
    )
    a, b = (start(on=host) for host in hosts)
    with_vote(a, b)
    kill(a)
    b.wait_for("to rejoin the job")
    b.signal(signal.SIGTERM)
    assert b.wait() == 143


def test_a_launcher_replaces_the_servers_node_again_and_again(ddprun):
    job = ddprun.start("--hosts", "localhost,localhost", "--max-restarts", 3, *WORKER)
    workers_in(0, job, 2)[0].crash()
    for attempt, rank in ((1, 0), (2, 1)):
        os.kill(agent_of(workers_in(attempt, job, 2)[rank]), signal.SIGKILL)
    workers_in(3, job, 2)
    ddprun.go()
    assert job.wait() == 0, job
    assert causes(job.report) == ["signal", "node_lost", "node_lost"]
    assert len(re.findall(TAKEN_OVER, job.stderr)) == 2


def test_over_ssh_the_launchers_word_stands_for_a_majority(ddprun, cluster):
    flags = ["--hosts", "node1,node2", "--max-restarts", 2]
    job = ddprun.start(*flags, *WORKER, prefix=cluster.login.enter)
    cluster.signal(workers_in(0, job, 2)[0].pid, signal.SIGKILL)
    cluster.signal(cluster.agent_of(workers_in(1, job, 2)[0].pid), signal.SIGKILL)
    assert [each.restarts for each in workers_in(2, job, 2)] == [2, 2]
    ddprun.go()
    assert job.wait() == 0, job
    assert "node2 has taken over" in job.stderr and causes(job.report) == ["signal", "node_lost"]


@pytest.mark.parametrize("start", [pytest.param("srun ddprun", marks=pytest.mark.full), "ddprun"])
def test_under_slurm_a_spare_takes_the_first_nodes_place(ddprun, cluster, sbatch, start):
    words = f"--nnodes 2 --max-restarts 2 --report report.json {shlex.join(WORKER)}"
    job = sbatch("-N3", f"{start} {words}")
    job.wait_for("node3 waits as a spare")
    cluster.signal(first_worker_of_two(job, 0), signal.SIGKILL)
    cluster.signal(cluster.agent_of(first_worker_of_two(job, 1)), signal.SIGKILL)
    first_worker_of_two(job, 2)
    ddprun.go()
    job.wait_for("job succeeded")
    job.wait()
    job.check_one_verdict("has taken over")
    assert json.loads((ddprun.directory / "report.json").read_text())["attempts"] == 3
    ddprun.run_next_job()


@pytest.mark.parametrize(
    ("layout", "start"),
    [
        ("", "ddprun"),
        pytest.param("--gpus-per-node=4 -c4 --mem=1000", "srun ddprun", marks=pytest.mark.full),
        pytest.param("--ntasks-per-node=2", "srun ddprun", marks=pytest.mark.full),
        pytest.param(
            "", "srun ddprun --rdzv-backend c10d --rdzv-endpoint node1", marks=pytest.mark.full
        ),
    ],
)
def test_slurms_word_lets_the_second_of_two_nodes_take_over(ddprun, cluster, sbatch, layout, start):
    words = "--nnodes 1:2 --max-restarts 1 --nproc-per-node 1 --device cpu --report report.json"
    job = sbatch(f"-N2 {layout}", f"{start} {words} {shlex.join(WORKER)}")
    cluster.signal(first_worker_of_two(job, 0), signal.SIGKILL)
    cluster.signal(cluster.agent_of(first_worker_of_two(job, 1)), signal.SIGKILL)
    job.wait_for("attempt 2: 0 1 1")
    ddprun.go()
    # The user's own srun returns its worst task's code.
    assert job.wait() == (0 if start == "ddprun" else 128 + signal.SIGKILL), job
    job.check_one_verdict("node2 has taken over")
    assert causes(json.loads((ddprun.directory / "report.json").read_text())) == [
        "signal",
        "node_lost",
    ]
    ddprun.run_next_job()


@pytest.mark.full
def test_under_slurm_a_first_node_that_is_only_cut_off_is_not_replaced(ddprun, cluster, sbatch):
    flags = "--nnodes 1:2 --max-restarts 1 --node-timeout 3 --join-timeout 10"
    job = sbatch("-N2", f"ddprun {flags} {shlex.join(WORKER)}")
    cluster.signal(first_worker_of_two(job, 0), signal.SIGKILL)
    first_worker_of_two(job, 1)
    first, second = cluster.nodes[:2]
    # Slurm's own ports stay open, so that it can answer.
    first.filter_input(f"ip saddr {second.ip_address} tcp dport 20000-28999 reject with tcp reset")
    try:
        job.wait_for("attempt 2: 0 1 1")
        job.wait_for("too few of the nodes that vote")
    finally:
        first.filter_input()
    ddprun.go()
    job.wait()
    assert "taken over" not in job.output and job.output.count("attempt 2: 0") == 1, job


def test_under_daemons_the_first_node_may_be_lost(ddprun, lab):
    lab.add_daemons("", "")
    job = lab.submit("--nnodes", "1:2", "--max-restarts", 1, *WORKER)
    logs = ddprun.spawn([DDPRUN, "logs", "-f", job])
    workers_in(0, logs, 2)[1].crash()
    os.kill(agent_of(workers_in(1, logs, 2)[0]), signal.SIGKILL)
    workers_in(2, logs)
    assert (lab.status(job)["state"], len(lab.status(job)["workers"])) == ("running", 1)
    ddprun.go()
    assert (lab.wait_for_end(job)["outcome"], lab.status(job)["attempts"]) == ("succeeded", 3)
    assert logs.wait() == 0


def test_daemons_that_are_named_beyond_the_maximum_are_spares(ddprun, lab):
    hosts = ",".join(daemon.address for daemon in lab.add_daemons("", "", ""))
    job = lab.submit("--hosts", hosts, "--nnodes", 2, "--max-restarts", 2, *WORKER)
    logs = ddprun.spawn([DDPRUN, "logs", "-f", job])
    workers_in(0, logs, 2)[1].crash()
    os.kill(agent_of(workers_in(1, logs, 2)[0]), signal.SIGKILL)
    assert [(each.world_size, each.restarts) for each in workers_in(2, logs, 2)] == [(2, 2)] * 2
    ddprun.go()
    assert (lab.wait_for_end(job)["outcome"], lab.status(job)["attempts"]) == ("succeeded", 3)
    assert logs.wait() == 0


@pytest.mark.parametrize("leaver", [0, 1])
def test_sigterm_drains_one_node_and_every_worker_saves(ddprun, network, leaver):
    hosts = network.add("gpu1", "gpu2")
    start = starter(ddprun, "1:2", endpoint=at(hosts[0]))
    nodes = [start(on=host) for host in hosts]
    one_each(0, *nodes)
    drained, rest = nodes[leaver], nodes[1 - leaver]
    drained.signal(signal.SIGTERM)
    assert drained.wait() == 143 and "the job goes on without this node" in drained.verdict
    assert places(1, rest) == [(0, 1, 0)]
    assert all("saving in 0" in node.stdout for node in nodes)
    assert "failed" not in rest.stderr and "lost" not in rest.stderr
    assert causes(finish(ddprun, rest)) == [None]


def test_sigterm_to_every_node_stops_the_job(ddprun):
    start = starter(ddprun, "1:3")
    nodes = [start() for _ in range(3)]
    one_each(0, *nodes)
    for node in nodes:
        node.signal(signal.SIGTERM)
    assert [node.wait() for node in nodes] == [143] * 3


@pytest.mark.parametrize("way", ["SIGINT", "stop", "systemd"])
def test_other_stops_still_end_an_elastic_job(ddprun, alone, way):
    start = starter(
        ddprun,
        "1:2",
    )
    a = start()
    b = start(env={"NOTIFY_SOCKET": "@nobody"} if way == "systemd" else {})
    one_each(0, a, b)
    if way == "stop":
        ddprun.command("stop", "j")
    else:
        b.signal(signal.SIGINT if way == "SIGINT" else signal.SIGTERM)
    assert Job([a, b]).agreed(130 if way == "SIGINT" else 143)["attempts"] == 1


def test_a_launcher_lets_a_node_be_drained_and_stops_all_on_its_own_sigterm(ddprun):
    job = ddprun.start("--hosts", "localhost,localhost,localhost", "--nnodes", "1:3", *WORKER)
    os.kill(agent_of(workers_in(0, job, 3)[0]), signal.SIGTERM)
    assert [each.world_size for each in workers_in(1, job, 2)] == [2, 2]
    job.signal(signal.SIGTERM)
    assert job.wait() == 143, job
    assert job.report["attempts"] == 2 and job.stdout.count("saving in") == 5
