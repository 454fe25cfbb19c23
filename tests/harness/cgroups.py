"""Control groups of a test's own, below those that the tests run in."""

import contextlib
import os
import uuid
from pathlib import Path

from harness.processes import wait_until


def own_cgroup(controller):
    """The directory in that v1 hierarchy, or for "" in v2; None if it cannot be written."""
    paths = dict(
        line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()
    )
    for mount in Path("/proc/mounts").read_text().splitlines():
        _, point, kind, options, *_ = mount.split()
        matches = (
            kind == "cgroup" and controller in options.split(",")
            if controller
            else kind == "cgroup2"
        )
        if matches and controller in paths and os.access(point + paths[controller], os.W_OK):
            return Path(point + paths[controller])
    return None


@contextlib.contextmanager
def child_of(parent):
    directory = parent / f"ddprun-test-{uuid.uuid4().hex[:8]}"
    directory.mkdir()
    try:
        yield directory
    finally:
        wait_until(lambda: not (directory / "cgroup.procs").read_text(), "the cgroup to empty")
        directory.rmdir()


@contextlib.contextmanager
def frozen(freezer, pid):
    """The v1 freezer holds off even SIGKILL. Yields the pid, and any child it forked meanwhile."""
    with child_of(freezer) as group:
        (group / "cgroup.procs").write_text(str(pid))
        state = group / "freezer.state"

        def freeze():
            # A process that is caught on its way into vfork freezes only when asked again.
            state.write_text("FROZEN")
            return state.read_text() == "FROZEN\n"

        try:
            wait_until(freeze, "the freeze")
            yield (group / "cgroup.procs").read_text().split()
        finally:
            state.write_text("THAWED")


def entering(directory):
    """A command prefix."""
    return ["sh", "-c", 'echo 0 > "$0/cgroup.procs" && exec "$@"', directory]
