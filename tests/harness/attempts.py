"""A worker that says which attempt it is in, for jobs that restart."""

import os
import signal

# It runs until `go` exists. SIGUSR2 makes it exit with 7, and on SIGTERM it says so.
LOOP = """trap 'exit 7' USR2; trap 'echo "saving in $DDPRUN_ATTEMPT"; exit 143' TERM
echo "attempt $DDPRUN_ATTEMPT: $RANK $WORLD_SIZE $TORCHELASTIC_RESTART_COUNT ${$}"
until [ -e go ]; do sleep 0.02; done"""
WORKER = ["sh", "-c", LOOP]


class Seen:
    def __init__(self, fields):
        self.rank, self.world_size, self.restarts, self.pid = map(int, fields)

    def crash(self):
        os.kill(self.pid, signal.SIGKILL)

    def exit(self):
        os.kill(self.pid, signal.SIGUSR2)


def workers_in(attempt, node, count=1):
    """Waits for that many of the node's workers in the attempt, and returns them by rank."""
    found = node.wait_for(rf"attempt {attempt}: (\d+) (\d+) (\d+) (\d+)$", count)
    return sorted(map(Seen, found), key=lambda worker: worker.rank)


def one_each(attempt, *nodes):
    return [workers_in(attempt, node)[0] for node in nodes]
