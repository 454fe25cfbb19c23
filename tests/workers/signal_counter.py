"""Counts its signals, and after a stop takes a second to save itself. It runs until `go` exists."""

import collections
import os
import signal
import time

RANK = os.environ["RANK"]
counts = collections.Counter()


def count(number, _):
    counts[signal.Signals(number).name] += 1
    os.write(1, f"rank {RANK} got {signal.Signals(number).name}\n".encode())


signal.signal(signal.SIGTERM, count)
signal.signal(signal.SIGINT, count)
if RANK != os.environ.get("RANK_WITHOUT_HANDLER"):
    signal.signal(signal.SIGUSR1, count)
print("ready", RANK, os.getpid(), flush=True)
while not (counts["SIGTERM"] or counts["SIGINT"] or os.path.exists("go")):
    time.sleep(0.01)
time.sleep(1)
print("saved", RANK, flush=True)
