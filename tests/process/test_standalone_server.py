"""`ddprun rendezvous`."""

import os
import signal

import pytest

from harness.paths import DDPRUN, WORKERS
from harness.processes import Job, wait_until

WAITER = """echo ready $RANK ${$}
until [ -e go ] || [ -e go$RANK ]; do [ -e fail$RANK ] && exit 7; sleep 0.02; done"""


def job_on(ddprun, address, job_id, *flags, program=("sh", "-c", WAITER), prefixes=((), ())):
    common = ["--nnodes", len(prefixes), "--rdzv-endpoint", address, "--rdzv-id", job_id, *flags]
    return Job(
        [
            ddprun.start(*common, "--node-rank", rank, *program, prefix=prefix)
            for rank, prefix in enumerate(prefixes)
        ]
    )


def test_many_jobs_at_once_and_none_stays_in_memory(ddprun, lab):
    server = lab.serve("rendezvous", "--key-file", lab.key)
    jobs = [job_on(ddprun, server.address, f'job "{n}"', "--key-file", lab.key) for n in range(6)]
    pids = [job.ready(1) for job in jobs]
    assert server.metric("ddprun_rendezvous_jobs") == 6
    os.kill(pids[2][1], signal.SIGKILL)
    jobs.pop(2).agreed(137, rank=1)
    ddprun.go()
    for job in jobs:
        job.agreed(0)
    job_on(
        ddprun,
        server.address,
        'job "0"',
        "--key-file",
        lab.key,
        program=[WORKERS / "all_reduce.py"],
    ).agreed(0)
    wait_until(lambda: server.metric("ddprun_rendezvous_jobs") == 0, "the jobs to be freed")
    assert server.metric('ddprun_rendezvous_job_events_total{event="succeeded"}') == 6


def test_a_node_that_gives_up_waiting_leaves_nothing(ddprun, lab):
    server = lab.serve("rendezvous")
    node = ddprun.start("--nnodes", 2, "--rdzv-endpoint", server.address, "true")
    node.wait_for("1 of 2 nodes joined")
    node.signal(signal.SIGINT)
    assert node.wait() == 130
    wait_until(lambda: server.metric("ddprun_rendezvous_jobs") == 0, "the job to be freed")


def test_the_config_names_it_for_daemons_and_for_nodes_started_by_hand(ddprun, lab):
    server = lab.serve("rendezvous", "--key-file", lab.key)
    lab.configure(
        daemons=[each.address for each in lab.add_daemons("", "")], rendezvous=server.address
    )
    ddprun.run("--nnodes", 2, "true")
    Job([ddprun.start("--nnodes", 2, "--node-rank", rank, "true") for rank in (0, 1)]).agreed(0)
    assert server.metric('ddprun_rendezvous_job_events_total{event="succeeded"}') == 2


@pytest.mark.parametrize("ending", ["go", "fail1"])
def test_jobs_outlive_its_absence_and_are_picked_up_again(ddprun, lab, tmp_path, ending):
    server = lab.serve("rendezvous")
    job = job_on(ddprun, server.address, "long", "--node-timeout", 1)
    job.ready(1)
    server.kill()
    # That is after twice the node timeout.
    for node in job.nodes:
        node.wait_for("the rendezvous server is away; the job goes on")
    server.start()
    for node in job.nodes:
        node.wait_for("answers again")
    server.node.wait_for("job long resumed")
    (tmp_path / ending).touch()
    report = job.agreed(0) if ending == "go" else job.agreed(7, rank=1)
    assert report["seconds"] >= 2


def test_a_job_can_end_while_it_is_away(ddprun, lab, tmp_path):
    server = lab.serve("rendezvous")
    job = job_on(ddprun, server.address, "j", "--node-timeout", 1)
    job.ready(1)
    server.kill()
    (tmp_path / "fail1").touch()
    assert job[1].wait() == 7
    assert "this verdict covers only" in job[1].stderr and job[1].report["cause"]["rank"] == 1
    ddprun.go()
    assert job[0].wait() == 0


def test_a_node_that_finished_meanwhile_is_not_taken_for_lost(ddprun, lab, tmp_path):
    server = lab.serve("rendezvous")
    job = job_on(ddprun, server.address, "j", "--node-timeout", 1)
    job.ready(1)
    server.kill()
    (tmp_path / "go1").touch()
    assert job[1].wait() == 0
    server.start()
    job[0].wait_for("node 1 did not come back")
    ddprun.go()
    assert job[0].wait() == 0


def test_node_0_can_be_lost_and_the_others_agree(ddprun, lab):
    server = lab.serve("rendezvous")
    job = job_on(ddprun, server.address, "j", prefixes=[()] * 3)
    job.ready(1)
    job[0].signal(signal.SIGKILL)
    job[0].wait()
    Job(job.nodes[1:]).agreed(125, kind="node_lost", node_rank=0)


@pytest.fixture
def across_hosts(ddprun, lab, network):
    hosts = network.add("server", "gpu01", "gpu02")
    server = ddprun.spawn(
        [*hosts[0].enter, DDPRUN, "rendezvous", "--listen", ":29400", "--key-file", lab.key]
    )
    server.wait_for("listening on")
    flags = ["--key-file", lab.key, "--node-timeout", 2]
    job = job_on(
        ddprun,
        f"{hosts[0].address}:29400",
        "j",
        *flags,
        prefixes=[host.enter for host in hosts[1:]],
    )
    job.ready(1)
    yield hosts, server, job
    server.signal(signal.SIGTERM)
    assert server.wait() == 0


def test_a_server_that_is_cut_off_ends_no_job(across_hosts, tmp_path):
    hosts, server, job = across_hosts
    hosts[0].filter_input("drop")
    server.wait_for("forgotten until it returns")
    for node in job.nodes:
        node.wait_for("server is away")
    hosts[0].filter_input()
    server.wait_for("job j resumed")
    for node in job.nodes:
        node.wait_for("answers again")
    (tmp_path / "go").touch()
    job.agreed(0)


def test_a_node_that_was_cut_off_hears_of_the_end_when_it_returns(across_hosts):
    hosts, _, job = across_hosts
    hosts[2].filter_input("drop")
    assert job[0].wait() == 125
    hosts[2].filter_input()
    job.agreed(125, kind="node_lost", node_rank=1)
