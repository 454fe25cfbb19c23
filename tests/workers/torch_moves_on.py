"""Rank 1 keeps rank 0 waiting until the moment at which ddprun asks where they are.

What ddprun then sees is an ordinary wait of rank 1 for rank 0, which has only just begun.
"""

import os
import threading
import time

import torch
import torch.distributed as dist
from _ddprun_hook import progress
from torch_stalls import wait_for_all_imports

rank = int(os.environ["RANK"])
has_waited, is_asked, is_seen = threading.Event(), threading.Event(), threading.Event()
real_position = progress.position


def position(*arguments):
    if not has_waited.is_set():
        return real_position(*arguments)
    is_asked.set()
    while True:
        seen = real_position(*arguments)
        (group,) = seen["groups"]
        if (group["entered"], group["unfinished"]) == ((2, 0), (3, 3))[rank]:
            is_seen.set()
            return seen


progress.position = position
wait_for_all_imports()
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
has_waited.set()
if rank == 1:
    is_asked.wait()
dist.all_reduce(torch.ones(1))
if rank == 0:
    is_seen.wait()
    time.sleep(1)
dist.all_reduce(torch.ones(1))
print("moved on")
