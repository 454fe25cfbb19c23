"""1,000 clients do PyTorch's start-up exchange with ddprun's store, and with PyTorch's own."""

import contextlib
import os
import socket
import statistics
import struct
import subprocess
import tempfile
import time
from pathlib import Path

from harness.hosts import Network
from harness.paths import DDPRUN, PYTHON
from harness.processes import cpu_seconds, free_port, threads_of
from harness.wire import ADD, GET, GREETING, PING, SET, WAIT, sized

CLIENTS, PEERS = 1000, 20
RUNS = 41  # the two differ by less than one run does from the next
THEIRS = """import sys, time, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", int(sys.argv[1]), is_master=True, wait_for_workers=False)
print(flush=True)
time.sleep(600)"""


def exchange(port):
    """Each client greets, posts an address, and waits for and reads those of some peers."""
    clients = [socket.create_connection(("127.0.0.1", port)) for _ in range(CLIENTS)]
    keys = [sized(b"/default_pg/0//cpu//0/%d" % rank) for rank in range(CLIENTS)]
    address = sized(bytes(200))

    def ask_all(request_of, reply_bytes):
        for rank, client in enumerate(clients):
            client.sendall(request_of(rank))
        for client in clients:
            assert len(client.recv(reply_bytes, socket.MSG_WAITALL)) == reply_bytes

    ask_all(lambda rank: GREETING + struct.pack("=BI", PING, rank), 4)
    ask_all(lambda _: bytes([ADD]) + sized(b"init/") + struct.pack("q", 1), 8)
    for rank, client in enumerate(clients):
        client.sendall(bytes([SET]) + keys[rank] + address)
    for step in range(1, PEERS + 1):
        peers = keys[step:] + keys[:step]
        ask_all(lambda rank, peers=peers: struct.pack("=BQ", WAIT, 1) + peers[rank], 1)
        ask_all(lambda rank, peers=peers: bytes([GET]) + peers[rank], len(address))
    return clients


def measure(command_for):
    port = free_port()
    quiet = {"stderr": subprocess.DEVNULL, "env": os.environ | {"TORCH_CPP_LOG_LEVEL": "ERROR"}}
    with subprocess.Popen(command_for(str(port)), stdout=subprocess.PIPE, **quiet) as server:
        server.stdout.readline()
        began, cpu = time.perf_counter(), cpu_seconds(threads_of(server.pid))
        clients = exchange(port)
        result = time.perf_counter() - began, cpu_seconds(threads_of(server.pid)) - cpu
        for client in clients:
            client.close()
        server.terminate()
    return result


def compare():
    servers = {
        "ddprun": lambda port: [DDPRUN, "--master-port", port, "sh", "-c", "echo; sleep 600"],
        "PyTorch": lambda port: [PYTHON, "-c", THEIRS, port],
    }
    runs = [{name: measure(command) for name, command in servers.items()} for _ in range(RUNS)]
    for name in servers:
        wall, cpu = (statistics.median(run[name][field] for run in runs) for field in (0, 1))
        print(f"{name}: {1000 * wall:.0f} ms, in which the server computes for {1000 * cpu:.0f} ms")
    wins = sum(run["ddprun"][0] < run["PyTorch"][0] for run in runs)
    print(f"ddprun was faster in {wins} of {RUNS} runs")


def main():
    """PyTorch looks up each client's name, so this runs on a test host, where that is instant."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.closing(Network(Path(folder))) as hosts,
    ):
        (host,) = hosts.add("gpu01")
        host.run(PYTHON, "-c", "from benchmarks.store import compare; compare()")


if __name__ == "__main__":
    main()
