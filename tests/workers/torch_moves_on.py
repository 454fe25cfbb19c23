"""usage: torch_moves_on.py SCENARIO

Rank 1 keeps rank 0 waiting in all_reduce #2 until the moment at which ddprun asks where they are.

next-wait    Both answer when rank 1 has just begun to wait for rank 0 in #3.
late-answer  Rank 0 answers while it still waits, and rank 1 when it has finished #2.
"""

import os
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from _ddprun_hook import position as positions
from torch_stalls import wait_for_all_imports

SCENARIO, RANK = sys.argv[1], int(os.environ["RANK"])
# The last collective entered, and the first unfinished.
TO_BE_SEEN = {"next-wait": [(2, 0), (3, 3)], "late-answer": [(2, 2), (2, 0)]}[SCENARIO][RANK]
has_begun = threading.Event()
real_position = positions.position


def wait_for(*names):
    while not all(map(os.path.exists, names)):
        time.sleep(0.01)


def position(*arguments):
    while has_begun.is_set() and not os.path.exists(f"seen.{RANK}"):
        Path(f"asked.{RANK}").touch()
        seen = real_position(*arguments)
        (group,) = seen["groups"]
        if (group["entered"], group["unfinished"]) == TO_BE_SEEN:
            return seen
    return real_position(*arguments)


def note_when_sent(send):
    def send_and_note(hook, kind, *body):
        send(hook, kind, *body)
        if kind == "position" and os.path.exists(f"asked.{RANK}"):
            Path(f"seen.{RANK}").touch()

    return send_and_note


def linger():
    """Long enough for a wrong verdict to arrive."""
    wait_for("seen.0", "seen.1")
    time.sleep(1)


positions.position = position
Hook = sys.modules["_ddprun_hook.link"].Link
Hook._send = note_when_sent(Hook._send)
wait_for_all_imports()
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
has_begun.set()
if RANK == 1:
    wait_for("seen.0" if SCENARIO == "late-answer" else "asked.1")
dist.all_reduce(torch.ones(1))
if RANK == 0 or SCENARIO == "late-answer":
    linger()
dist.all_reduce(torch.ones(1))
print("moved on")
dist.destroy_process_group()
