"""Rank 0 finishes, and only then do the others make a subgroup, for which they need the store."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
first_pid = torch.tensor([os.getpid()])
dist.broadcast(first_pid, 0)
dist.barrier()
others = list(range(1, size))
old_api = tuple(map(int, torch.__version__.split(".")[:2])) < (2, 1)
if rank == 0:
    # Before 2.1, new_group counts every rank in at the store, members or not.
    if old_api:
        dist.distributed_c10d._get_default_store().add("store_based_barrier_key:2", 1)
else:
    while os.path.exists(f"/proc/{int(first_pid)}"):
        time.sleep(0.01)
    total = torch.tensor([rank])
    dist.all_reduce(total, group=dist.new_group(others))
    print(f"subgroup sum {int(total)} on PyTorch {torch.__version__}")
dist.destroy_process_group()
