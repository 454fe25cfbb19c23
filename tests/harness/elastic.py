"""Nodes that are started one by one, for jobs whose nodes change."""

import signal

from harness.attempts import WORKER, one_each
from harness.processes import Job, free_port


def starter(ddprun, nodes, *flags, endpoint=None, last_call=30, job_id="j"):
    """Makes a function that starts a node, and returns once it has joined."""
    common = ["--nnodes", nodes, "--rdzv-endpoint", endpoint or f"127.0.0.1:{free_port()}"]
    common += ["--rdzv-backend", "c10d", "--rdzv-conf", f"last_call_timeout={last_call}"]
    common += ["--rdzv-id", job_id]

    def start(*own, on=None, program=WORKER, **options):
        options = {"prefix": on.enter if on else ()} | options
        node = ddprun.start(*common, *flags, *own, *program, **options)
        node.wait_for("nodes joined|starts rank|spare|next resize|job failed|attempt 0 failed")
        return node

    return start


def finish(ddprun, *nodes):
    ddprun.go()
    return Job(list(nodes)).agreed(0)


def kill(node):
    node.signal(signal.SIGKILL)
    node.wait()


def places(attempt, *nodes):
    return [(each.rank, each.world_size, each.restarts) for each in one_each(attempt, *nodes)]
