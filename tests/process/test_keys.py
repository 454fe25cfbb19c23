"""What the servers do with those who lack the key. Every peer is a server that the test started."""

import contextlib
import os
import resource
import select
import socket
import subprocess
import threading

import pytest

from harness.processes import PATIENCE, UNTIL_GO, free_port
from harness.wire import frame


def answer_to(server, data):
    with socket.create_connection(("127.0.0.1", server.port), PATIENCE) as client:
        received = b""
        with contextlib.suppress(ConnectionError):
            client.sendall(data)
            while chunk := client.recv(65536):
                received += chunk
        return received


def test_keygen_and_who_may_read_a_key(ddprun, lab):
    lab.add_daemons("")
    assert lab.key.stat().st_mode & 0o777 == 0o600
    lab.key.chmod(0o640)
    ddprun.command("ps")
    lab.key.chmod(0o644)
    assert "everyone can read or write the key" in ddprun.command("ps", exit_code=2).stderr
    lab.key.chmod(0o600)
    lab.key.write_text("hunter2\n")
    refusal = ddprun.command("ps", exit_code=2).stderr
    assert "does not hold a key" in refusal and "hunter2" not in refusal


def test_a_missing_key_is_explained_and_keygen_makes_its_folder(ddprun):
    with_key = ["--hosts", "localhost,localhost", "--key-file", "new/folder/key", "true"]
    refusal = ddprun.command(*with_key, exit_code=2).stderr
    assert "No such file or directory; copy the cluster's key there, or make one" in refusal
    ddprun.command("keygen", "new/folder/key")
    ddprun.command(*with_key)
    refusal = ddprun.command("keygen", "new/folder/key/below", exit_code=2).stderr
    assert "cannot make the folder 'new/folder/key'" in refusal


@pytest.mark.parametrize("server", ["daemon", "rendezvous"])
@pytest.mark.parametrize(("flag", "other"), [("--listen", "--metrics"), ("--metrics", "--listen")])
def test_a_server_whose_port_is_taken_names_the_flag(ddprun, lab, server, flag, other):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        ports = [flag, f"127.0.0.1:{holder.getsockname()[1]}", other, "127.0.0.1:0"]
        refusal = ddprun.command(server, "--key-file", lab.key, *ports, exit_code=125).stderr
    assert f"(pid {os.getpid()}); choose another with {flag}" in refusal


def test_a_wrong_key_starts_nothing(ddprun, lab):
    (daemon,) = lab.add_daemons("")
    ddprun.command("keygen", "other")
    refused = ddprun.command("submit", "--key-file", "other", "true", exit_code=125)
    assert "it does not have the same key" in refused.verdict
    daemon.node.wait_for("dropped a connection from 127.0.0.1: it does not have the same key")
    assert daemon.metric("ddprun_daemon_jobs_started_total") == 0


START = {"follow": {"job_id": "x"}, "order": {"directory": b"/".hex(), "program": [b"true".hex()]}}


@pytest.mark.parametrize(
    "data",
    [
        frame({"version": 1, "type": "start", "body": START}),
        b"GET / HTTP/1.1\r\n\r\n",
        b"\x16\x03\x01\xff\xff" + bytes(70000),
        b"\x00" * 100,
    ],
    ids=["no key", "http", "oversized record", "zeros"],
)
def test_no_key_and_junk_start_nothing(lab, data):
    (daemon,) = lab.add_daemons("")
    answer_to(daemon, data)
    assert daemon.metric("ddprun_dropped_connections_total") == 1
    assert daemon.metric("ddprun_daemon_jobs_started_total") == 0
    lab.wait_for_end(lab.submit("true"))


def relay(listener, server, recordings):
    with contextlib.suppress(OSError):
        while True:
            with (
                listener.accept()[0] as client,
                socket.create_connection(("127.0.0.1", server.port)) as far,
            ):
                recordings.append(bytearray())
                while data := (source := select.select([client, far], [], [])[0][0]).recv(65536):
                    recordings[-1] += data if source is client else b""
                    (far if source is client else client).sendall(data)


def test_a_replayed_connection_starts_nothing_and_shows_nothing(lab):
    (daemon,) = lab.add_daemons("")
    recordings = []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=(listener, daemon, recordings), daemon=True).start()
        lab.wait_for_end(
            lab.submit("--hosts", f"127.0.0.1:{listener.getsockname()[1]}", "echo", "plain")
        )
    assert len(recordings) == 2 and not any(
        b"DDPR" in each or b"plain" in each for each in recordings
    )
    for recording in recordings:
        answer_to(daemon, recording)
    assert daemon.metric("ddprun_dropped_connections_total") == 2
    assert (
        daemon.metric("ddprun_daemon_jobs_started_total"),
        daemon.metric("ddprun_daemon_refusals_total"),
    ) == (1, 0)


def test_1000_idle_connections_do_not_keep_a_client_waiting_and_are_closed(lab):
    (daemon,) = lab.add_daemons("")
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4096), hard))
    with contextlib.ExitStack() as stack:
        idle = [
            stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port), PATIENCE))
            for _ in range(1000)
        ]
        for connection in idle[::2]:
            connection.sendall(b"\x16\x03")
        lab.submit("true")
        # It was served while they were still there.
        assert daemon.metric("ddprun_unauthenticated_connections") == 1000
        assert idle[-1].recv(1) == idle[-2].recv(1) == b""
    assert daemon.metric("ddprun_daemon_jobs_started_total") == 1


def test_idle_connections_cannot_take_every_descriptor(ddprun, lab):
    (daemon,) = lab.add_daemons("")
    resource.prlimit(daemon.node.pid, resource.RLIMIT_NOFILE, (100, 100))
    with contextlib.ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
        assert lab.wait_for_end(lab.submit("true"))["outcome"] == "succeeded"


@pytest.mark.parametrize(
    ("data", "refusal"),
    [
        (frame(b"[" * 100), "nested over 16 deep"),
        (b"DDPR\xff\xff\xff\xff", "over the limit"),
        (
            frame({"version": 1, "type": "start", "body": START | {"follow": {"job_id": "../x"}}}),
            "cannot use that job id",
        ),
        (
            frame({"version": 1, "type": "follow", "body": {"job_id": ".."}}),
            "has no log of that job",
        ),
    ],
)
def test_openssls_own_client_gets_in_with_the_key_and_meets_the_limits(ddprun, lab, data, refusal):
    (daemon,) = lab.add_daemons("")
    key = lab.key.read_text().strip().encode().hex()
    command = [
        "openssl",
        "s_client",
        "-connect",
        daemon.address,
        "-psk",
        key,
        "-psk_identity",
        "ddprun",
    ]
    client = ddprun.spawn(command, stdin=subprocess.PIPE)
    with client.process.stdin as requests:
        requests.write(data)
        requests.flush()
        client.wait_for(refusal)
    client.wait()
    assert "TLSv1.3" in client.stdout
    assert list(daemon.jobs.parent.rglob("x")) == []


def test_a_server_with_only_a_certificate_is_told_nothing(ddprun, lab):
    new = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=localhost"]
    assert (
        ddprun.spawn(["openssl", *new, "-keyout", "server.pem", "-out", "server.pem"]).wait() == 0
    )
    address = f"127.0.0.1:{free_port()}"
    server = ddprun.spawn(
        ["openssl", "s_server", "-accept", address, "-naccept", 1], stdin=subprocess.PIPE
    )
    server.wait_for("ACCEPT")
    refused = ddprun.command("ps", "--hosts", address, "--key-file", lab.key, exit_code=125)
    assert "it does not have the same key" in refused.stderr
    server.wait()
    server.process.stdin.close()
    assert "DDPR" not in server.stdout


def test_hand_started_nodes_may_have_a_key(ddprun, lab):
    ddprun.job("--key-file", lab.key, "train", "--generated", "--steps", 2).agreed(0)
    ddprun.command("keygen", "other")
    flags = ["--nnodes", 2, "--master-port", free_port(), "--node-rank"]
    for own, theirs in (
        (["--key-file", lab.key], ["--key-file", "other"]),
        ([], ["--key-file", lab.key]),
    ):
        first = ddprun.start(*flags, 0, *own, "true")
        first.wait_for("waiting for node rank 1")
        assert (
            "does not have this node's key"
            in ddprun.run(*flags, 1, *theirs, "true", exit_code=125).verdict
        )
        ddprun.run(*flags, 1, *own, "true")
        assert first.wait() == 0


def test_another_user_cannot_control_an_agent(ddprun, need):
    need(os.geteuid() == 0, "acting as another user needs root")
    job = ddprun.start("sh", "-c", f"echo at $DDPRUN_AGENT_SOCKET; {UNTIL_GO}")
    name = f"\0ddprun-job-0-{job.wait_for('at @ddprun-(.+)')[0]}"
    with socket.socket(socket.AF_UNIX) as caller:
        os.seteuid(65534)
        try:
            caller.connect(name)
        finally:
            os.seteuid(0)
        with contextlib.suppress(ConnectionError):
            caller.sendall(frame({"version": 1, "type": "signal", "body": {"signal": 15}}))
            assert caller.recv(1) == b""
    ddprun.go()
    assert job.wait() == 0
