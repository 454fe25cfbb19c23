"""usage: torch_nccl.py raise|sleep

A DDP job on NCCL, with every rank on GPU 0, in which rank 1 goes wrong. It needs a real GPU.
"""

import sys
import time

import torch
import torch.distributed as dist

torch.cuda.set_device(0)
dist.init_process_group("nccl")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 2).cuda())
for step in range(100):
    if step == 5 and dist.get_rank() == 1:
        if sys.argv[1] == "raise":
            raise ValueError("bad batch 17")
        time.sleep(600)
    loss = model(torch.ones(3, 4, device="cuda")).sum()
    loss.backward()
    loss.item()
