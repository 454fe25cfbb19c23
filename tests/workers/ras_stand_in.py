"""usage: ras_stand_in.py SCENARIO RANK

A job whose collectives only NCCL could see. Rank 0 stands in for NCCL's RAS service, as NVIDIA's
documentation describes it. The ranks compute meanwhile, as hosts do that wait for a GPU.
"""

import itertools
import json
import os
import socket
import sys
import time
from pathlib import Path

SCENARIO, ODD = sys.argv[1], int(sys.argv[2])
RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
# The odd rank catches up just after the reply that shows it to be this many seconds behind.
LATE_BY = 20.2


def status(progress):
    ranks = []
    for rank in range(SIZE):
        counts = dict.fromkeys(["Broadcast", "Reduce", "AllGather", "ReduceScatter"], 0)
        counts["AllReduce"] = 18 + progress - (rank == ODD)
        counts["Broadcast"] = int(SCENARIO == "mismatch" and rank == ODD)
        pid = int(Path(f"pid.{rank}").read_text())
        # A communicator has its own numbers for ranks.
        identity = {"rank": SIZE - 1 - rank, "host": "127.0.0.1", "pid": pid, "cuda_dev": rank}
        ranks.append({**identity, "status": {"abort_flag": False}, "collective_counts": counts})
    missing = []
    if SCENARIO == "unresponsive":
        missing = [ranks.pop(ODD) | {"status": {"unresponsive": True, "considered_dead": False}}]
    communicator = {"hash": "0xae94", "size": SIZE, "ranks": ranks, "missing_ranks": missing}
    return json.dumps({"nccl_version": "2.28.9", "communicators": [communicator]}, indent=2)


def serve():
    host, port = os.environ["NCCL_RAS_ADDR"].rsplit(":", 1)
    with socket.create_server((host, int(port)), reuse_port=True) as server:
        progress, times = 0, []
        for query in itertools.count():
            with server.accept()[0] as client, client.makefile() as commands:
                is_late = SCENARIO == "late" and query > 0 and times[-1] - times[0] >= LATE_BY
                progress += SCENARIO == "moving" or is_late
                times.append(time.monotonic())
                if SCENARIO == "late":
                    print("not idle")
                is_json = False
                for command in map(str.strip, commands):
                    if command.endswith("STATUS"):
                        client.sendall((status(progress) if is_json else "Job summary\n").encode())
                        break
                    is_known = SCENARIO != "old" or command.startswith("TIMEOUT")
                    is_json = is_known and command == "SET FORMAT json"
                    client.sendall(b"OK\n" if is_known else b"ERROR: Unknown command\n")
            if (query == 20 and SCENARIO in ("moving", "old")) or (is_late and progress == 2):
                return


def wait_for(*names):
    while not all(map(os.path.exists, names)):
        sum(range(50_000))
        time.sleep(0.005)


Path(f"new.{RANK}").write_text(str(os.getpid()))
os.rename(f"new.{RANK}", f"pid.{RANK}")
wait_for(*(f"pid.{rank}" for rank in range(SIZE)))
if RANK == 0:
    serve()
    Path("done").touch()
wait_for("done")
