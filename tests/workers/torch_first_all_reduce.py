"""Says when it has done its first all-reduce, and then does one now and then."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
print(f"ready {dist.get_rank()} {os.getpid()} at {time.monotonic()}\n", end="")
while True:
    time.sleep(0.05)
    dist.all_reduce(torch.ones(1))
