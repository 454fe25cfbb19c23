"""The servers' metrics endpoint."""

import os
import re
import signal
from pathlib import Path

from harness.paths import DDPRUN
from harness.processes import free_port


def test_metrics_are_off_by_default(ddprun, lab):
    server = ddprun.spawn([DDPRUN, "rendezvous", "--listen", f"127.0.0.1:{free_port()}"])
    server.wait_for("listening on")
    sockets = {os.readlink(fd)[8:-1] for fd in Path(f"/proc/{server.pid}/fd").iterdir()}
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
    assert len([row for row in rows if row[9] in sockets]) == 1
    server.signal(signal.SIGTERM)
    assert server.wait() == 0


def test_the_metrics_endpoint(lab):
    server = lab.serve("rendezvous")
    assert server.get("/healthz") == (200, "ok\n")
    assert [
        server.get("/")[0],
        server.get("/metrics", "DELETE")[0],
        server.get("/" + "x" * 9000)[0],
    ] == [404, 405, 400]
    for line in server.get("/metrics")[1].splitlines():
        assert re.fullmatch(
            r"# HELP \w+ .+|# TYPE \w+ (gauge|counter)|\w+(\{\w+=\"\w+\"\})? \d+", line
        )
