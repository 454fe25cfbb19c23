"""Trains until the file `go` exists. Rank 1 is slow in `augment`."""

import os
import sys
import time

import torch
import torch.distributed as dist


def augment():
    time.sleep(0.3 if dist.get_rank() == 1 else 0)


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        while True:
            yield torch.ones(4)


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(Numbers(), num_workers=int("loader" in sys.argv))
for step, batch in enumerate(loader):
    augment()
    model(batch).sum().backward()
    optimizer.step()
    if step == 3:
        print("ready", dist.get_rank(), os.getpid(), flush=True)
    is_over = torch.tensor(float(os.path.exists("go")))
    dist.all_reduce(is_over)
    if is_over:
        break
dist.barrier()
dist.destroy_process_group()
