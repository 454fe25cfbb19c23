"""Who gets into a job and its store when no key is given."""

import json
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import pytest

from harness.attempts import WORKER, workers_in
from harness.paths import BUILD, DDPRUN, NFT, PYTHON
from harness.processes import UNTIL_GO, Job, free_port, wait_until
from harness.wire import GREETING, PING

ELASTIC = ["--nnodes", "2:3", "--rdzv-backend", "c10d", "--rdzv-conf", "last_call_timeout=0"]
OTHER_USER = ["setpriv", "--reuid=4242", "--regid=4242", "--clear-groups"]
# In bash, since another user may have no Python that it can run.
ESCAPED_PING = "".join(f"\\x{byte:02x}" for byte in GREETING + bytes([PING]) + b"ping")
KNOCK = f"""exec 3<>/dev/tcp/$1/$2; printf '{ESCAPED_PING}' >&3
[ "$(head -c 4 <&3 2>/dev/null)" = ping ] && echo served || echo refused"""


@pytest.fixture
def hosts(network):
    return network.add("gpu01", "gpu02", "gpu03")


@pytest.fixture
def public_ddprun(need):
    """A copy that another user can run."""
    need(os.geteuid() == 0, "becoming another user needs root")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        shutil.copytree(BUILD / "libexec/ddprun/python", Path(folder, "libexec/ddprun/python"))
        Path(folder, "bin").mkdir()
        yield shutil.copy(DDPRUN, Path(folder, "bin"))


@pytest.mark.parametrize(
    ("flags", "merges"),
    [
        (([], []), False),
        ((["--rdzv-id=j"],) * 2, True),
        ((["--node-rank=0"], ["--node-rank=1"]), True),
    ],
    ids=["neither", "job id", "node ranks"],
)
def test_different_commands_need_a_job_id_or_node_ranks(ddprun, tmp_path, flags, merges):
    common = ["--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{free_port()}"]
    nodes = [ddprun.start(*common, *own, "touch", name) for own, name in zip(flags, "ab")]
    assert [node.wait() for node in nodes] == [0 if merges else 125] * 2
    assert [(tmp_path / name).exists() for name in "ab"] == [merges] * 2
    assert merges or all("another command" in node.verdict for node in nodes)


@pytest.mark.parametrize("words", [["train.py"], ["./train.sh"], ["bash", "-e", "train.sh"]])
def test_a_stale_script_is_named_at_the_start_and_in_the_verdict(ddprun, tmp_path, words):
    common = ["--nnodes", 2, "--master-port", free_port()]
    nodes = []
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        ddprun.script(f"{rank}/{words[-1]}", f"#!/bin/sh\nLR=0.{rank}\n")
        nodes.append(ddprun.start(*common, "--node-rank", rank, *words, cwd=tmp_path / str(rank)))
    (warning,) = Job(nodes).agreed(0)["warnings"]
    assert warning.startswith(f"{words[-1]} differs between the nodes")
    assert [node.stderr.count(warning) for node in nodes] == [2, 2]
    assert warning in nodes[1].verdict


@pytest.mark.slow
def test_pytorchs_version_and_a_script_behind_a_wrapper_are_compared(ddprun, tmp_path):
    # As if each node had its own build.
    program = """import importlib.util, os, sys, types
own = sys.modules["torch.version"] = types.ModuleType("torch.version")
folder = os.path.dirname(importlib.util.find_spec("torch").origin)
exec(open(folder + "/version.py").read(), vars(own))
own.__version__ += ".post" + os.environ["RANK"]
import torch
"""
    common = ["--nnodes", 2, "--master-port", free_port()]
    nodes = []
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        ddprun.script(f"{rank}/train.py", f"{program}# {rank}")
        words = ["--node-rank", rank, "sh", "-c", f"{PYTHON} train.py; exit 3"]
        nodes.append(ddprun.start(*common, *words, cwd=tmp_path / str(rank)))
    warnings = Job(nodes).agreed(3)["warnings"]
    assert sorted(each.split()[0] for each in warnings) == ["PyTorch", "train.py"]
    assert ".post0" in min(warnings) and ".post1" in min(warnings)


@pytest.mark.parametrize("server", ["embedded", "standalone"])
def test_another_user_on_the_machine_can_neither_join_nor_end_the_wait(
    ddprun, lab, public_ddprun, server
):
    standalone = lab.serve("rendezvous") if server == "standalone" else None
    endpoint = standalone.address if standalone else f"127.0.0.1:{free_port()}"
    words = ["--nnodes", 2, "--rdzv-endpoint", endpoint, "--rdzv-id", "j", "true"]
    first = ddprun.start(*words)
    first.wait_for("1 of 2 nodes joined")
    stranger = ddprun.spawn([*OTHER_USER, public_ddprun, *words], cwd="/", env={"TMPDIR": None})
    assert stranger.wait() == 125
    assert "runs as another user" in stranger.verdict
    log = standalone.node if standalone else first
    log.wait_for(r"refused a node: .* runs as another user .*from 127\.0\.0\.1")
    Job([first, ddprun.start(*words)]).agreed(0)
    log.wait_for(r"joined: .* from 127\.0\.0\.1")


def start_on(ddprun, hosts, number, *words, home="shared"):
    meeting = [*ELASTIC, "--rdzv-endpoint", hosts[0].address, "--rdzv-id", "j"]
    env = {"XDG_STATE_HOME": ddprun.directory / home}
    return ddprun.start(*meeting, *(words or WORKER), prefix=hosts[number].enter, env=env)


def test_nodes_that_share_a_home_admit_only_those_that_do(ddprun, hosts, tmp_path):
    nodes = [start_on(ddprun, hosts, number) for number in range(2)]
    workers_in(0, nodes[0])
    stranger = start_on(ddprun, hosts, 2, home="other")
    assert stranger.wait() == 125
    assert "lacks the secret" in stranger.verdict
    nodes[0].wait_for(f"refused a node: gpu03 lacks .*{hosts[2].address}")

    nodes.append(start_on(ddprun, hosts, 2, "env", *WORKER))
    workers_in(1, nodes[2])
    ddprun.go()
    Job(nodes).agreed(0)
    assert f"joined: gpu03 from {hosts[2].address}" in nodes[0].stderr
    assert "--key-file" not in nodes[0].stderr
    secret = tmp_path / "shared/ddprun/secret"
    assert secret.stat().st_mode & 0o777 == 0o600
    assert {each.name for each in secret.parent.iterdir()} == {"secret", "history"}


def test_nodes_that_share_nothing_meet_and_ask_latecomers_for_their_command(ddprun, hosts):
    nodes = [start_on(ddprun, hosts, number, home=f"home{number}") for number in range(2)]
    workers_in(0, nodes[0])
    stranger = start_on(ddprun, hosts, 2, "true", home="home2")
    assert stranger.wait() == 125
    assert "another command" in stranger.verdict

    nodes.append(start_on(ddprun, hosts, 2, home="/proc/unwritable"))
    workers_in(1, nodes[2])
    ddprun.go()
    Job(nodes).agreed(0)
    assert nodes[0].stderr.count("--key-file would protect the job") == 1


@pytest.mark.parametrize("flags", [[], ["--nnodes", 4]], ids=["command", "size"])
def test_an_outsider_with_another_command_does_not_end_the_wait(ddprun, hosts, flags):
    meeting = ["--nnodes", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", hosts[0].address]
    first = ddprun.start(*meeting, "true", prefix=hosts[0].enter)
    first.wait_for("1 of 2 nodes joined")
    other_home = {"XDG_STATE_HOME": ddprun.directory / "other"}
    outsider = ddprun.start(*meeting, *flags, "false", prefix=hosts[2].enter, env=other_home)
    assert outsider.wait() == 125
    first.wait_for(f"refused a node: .*it came from {hosts[2].address}")
    Job([first, ddprun.start(*meeting, "./true", prefix=hosts[1].enter, cwd="/bin")]).agreed(0)


def test_where_a_home_is_shared_an_outsider_cannot_join_before_the_start(ddprun, hosts):
    nodes = [start_on(ddprun, hosts, number, "--nnodes", 3, "true") for number in range(2)]
    nodes[0].wait_for("2 of 3 nodes joined")
    outsider = start_on(ddprun, hosts, 2, "--nnodes", 3, "false", home="other")
    assert outsider.wait() == 125 and "lacks the secret" in outsider.verdict
    Job([*nodes, start_on(ddprun, hosts, 2, "--nnodes", 3, "true", home="other")]).agreed(0)


def test_a_replaced_key_stays_hidden_from_a_running_job(ddprun, lab, tmp_path, network):
    (tmp_path / "etc").mkdir()
    key = Path(shutil.copy(lab.key, tmp_path / "etc/key"))
    key.chmod(0o640)
    daemon = lab.serve("daemon", "--key-file", key, "--state-dir", tmp_path / "daemon")
    worker = f"echo ready; {UNTIL_GO}; cat {key} || echo hidden"
    job = ddprun.command("submit", "--hosts", daemon.address, "--key-file", key, "sh", "-c", worker)
    Path(shutil.copy(key, tmp_path / "etc/key.new")).rename(key)
    ddprun.go()
    log = ddprun.command(
        "logs", "-f", "--hosts", daemon.address, "--key-file", key, job.stdout.strip()
    )
    assert log.stdout == "ready\nhidden\n"


@pytest.mark.parametrize("change", ["rename", "recreate", "own folder", "overwrite", "chmod"])
@pytest.mark.parametrize("is_running", [True, False])
def test_a_daemon_takes_no_key_that_a_job_could_read(
    ddprun, lab, tmp_path, network, change, is_running
):
    # Beside another file, so that only the key itself can be hidden.
    (tmp_path / "etc/hosts").mkdir(parents=True)
    key = Path(shutil.copy(lab.key, tmp_path / "etc/key"))
    key.chmod(0o640)
    words = ["daemon", "--state-dir", tmp_path / "daemon", "--key-file"]
    daemon = lab.serve(*words, key)
    at = ["--hosts", daemon.address, "--key-file", key]
    job = ddprun.command("submit", *at, "sh", "-c", f"{UNTIL_GO}; cat {key}").stdout.strip()
    follower = ddprun.spawn([DDPRUN, "logs", "-f", *at, job])
    follower.wait_for("starts rank")

    def end_job():
        ddprun.go()
        assert follower.wait() == 0, follower

    if not is_running:
        end_job()
    # A file system's clock is coarse.
    written = (tmp_path / "daemon/jobs" / job / "job.json").stat().st_mtime_ns
    wait_until(lambda: ddprun.script("now", "x").stat().st_mtime_ns > written, "the next tick")
    ddprun.command("keygen", tmp_path / "new/key.next")
    new = tmp_path / "new/key.next"
    new.chmod(0o640)
    if change == "rename":
        new.rename(key)
    elif change == "recreate":
        key.unlink()
        shutil.copy(new, key)
    elif change == "chmod":
        key.chmod(0o640)
    elif change == "overwrite":
        key.write_text(new.read_text())
    else:
        key = new.rename(tmp_path / "new/key")
    end_job()
    daemon.stop()
    if is_running and change not in ("overwrite", "chmod"):
        refusal = ddprun.command(*words, key, "--listen", daemon.address, exit_code=2)
        assert f"job {job} was running when the key" in refusal.stderr
    else:
        lab.serve(*words, key)
        assert key.read_text() not in follower.stdout


def test_no_socket_is_named_after_the_reconnect_token(ddprun):
    with socket.create_server(("127.0.0.1", free_port())) as server:
        words = ["--nnodes", 2, "--node-rank", 1, "--master-port", server.getsockname()[1]]
        node = ddprun.start(*words, "true")
        with server.accept()[0] as link:
            join = json.loads(link.recv(65536)[8:])["body"]
            names = Path("/proc/net/unix").read_text()
    node.signal(signal.SIGTERM)
    node.wait()
    assert join["id"] in names and join["token"] not in names


def knock(ddprun, address, port, prefix):
    knocker = ddprun.spawn([*prefix, "bash", "-c", KNOCK, "-", address, port], cwd="/")
    assert knocker.wait() == 0, knocker
    return knocker.stdout.strip()


WAITING = ["sh", "-c", f"echo port $MASTER_PORT; {UNTIL_GO}"]


@pytest.mark.parametrize(("store", "outsider"), [("agent", "refused"), ("open", "served")])
def test_the_store_serves_only_the_jobs_nodes(ddprun, hosts, store, outsider):
    job = ddprun.job("--store", store, *WAITING, workers=1, hosts=hosts[:2])
    (port,) = job[1].wait_for(r"^port (\d+)")
    answers = [knock(ddprun, hosts[0].address, port, host.enter) for host in hosts]
    assert answers == ["served", "served", outsider]
    ddprun.go()
    job.agreed(0)
    assert (f"from {hosts[2].address}: the store serves only" in job[0].stderr) == (
        store == "agent"
    )


def test_on_those_nodes_the_store_serves_only_its_user(ddprun, cluster):
    hosts = cluster.nodes[:2]
    job = ddprun.job("--device", "cpu", *WAITING, workers=1, hosts=hosts)
    (port,) = job[1].wait_for(r"^port (\d+)")
    for host in hosts:
        assert knock(ddprun, "node1", port, [*host.enter, *OTHER_USER]) == "refused"
        assert knock(ddprun, "node1", port, host.enter) == "served"
    ddprun.go()
    job.agreed(0)


def test_a_node_may_reach_the_store_from_another_of_its_addresses(ddprun, hosts):
    for number, host in enumerate(hosts):
        host.ip(f"address add 10.212.0.{number + 1}/24 dev eth0")
    job = ddprun.job(*WAITING, workers=1, hosts=hosts[:2])
    (port,) = job[1].wait_for(r"^port (\d+)")
    answers = [knock(ddprun, "10.212.0.1", port, host.enter) for host in hosts[1:]]
    assert answers == ["served", "refused"]
    ddprun.go()
    job.agreed(0)


@pytest.mark.parametrize("ports", ["", "fully-random"])
def test_a_node_behind_nat_is_served_and_its_neighbour_is_not(ddprun, hosts, ports):
    """The first host sees the other two at one address, which neither has."""
    rule = f"ip saddr 10.211.0.0/24 tcp dport 29500 snat to 10.211.0.99 {ports}"
    chain = f"chain input {{ type nat hook input priority 100; {rule}; }}"
    hosts[0].run(NFT, "-f", "-", text=f"table ip test {{\n{chain}\n}}\n")
    job = ddprun.job("--no-network-check", *WAITING, workers=1, hosts=hosts[:2])
    (port,) = job[1].wait_for(r"^port (\d+)")
    answers = [knock(ddprun, hosts[0].address, port, hosts[at].enter) for at in (1, 2, 1, 0)]
    assert answers == ["served", "refused", "served", "served"]
    ddprun.go()
    job.agreed(0)
    assert "joined: gpu02 from 10.211.0.99" in job[0].stderr
