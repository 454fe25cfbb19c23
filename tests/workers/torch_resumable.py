"""usage: torch_resumable.py

DDP that resumes from its checkpoint on any number of ranks. It trains until the file `enough`
exists, and then says how far its weights are from those of one unbroken process.
"""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist

CHECKPOINT = Path("checkpoint.pt")
BATCH = 24  # which any number of ranks up to four divides


def fresh():
    torch.manual_seed(1)
    model = torch.nn.Linear(8, 1, dtype=torch.float64)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def take_step(model, optimizer, step, rank=0, ranks=1):
    batch = torch.randn(
        BATCH, 9, generator=torch.Generator().manual_seed(step), dtype=torch.float64
    )
    own = batch.chunk(ranks)[rank]
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(own[:, :8]), own[:, 8:]).backward()
    optimizer.step()


def main():
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    dist.all_reduce(torch.ones(1))
    print(f"ready {rank} {os.getpid()} at {time.monotonic()}")

    model, optimizer = fresh()
    state = [torch.load(CHECKPOINT) if rank == 0 and CHECKPOINT.exists() else None]
    dist.broadcast_object_list(state)
    step = 0
    if state[0]:
        step = state[0]["step"]
        model.load_state_dict(state[0]["model"])
        optimizer.load_state_dict(state[0]["optimizer"])
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    enough = torch.zeros(1)
    while not enough:
        take_step(parallel, optimizer, step, rank, ranks)
        step += 1
        if rank == 0 and step % 5 == 0:
            draft = Path(f"draft{os.getpid()}")
            state = {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, draft)
            draft.rename(CHECKPOINT)
        time.sleep(0.02)
        enough[0] = Path("enough").exists()
        dist.broadcast(enough, 0)

    if rank == 0:
        unbroken, its_optimizer = fresh()
        for each in range(step):
            take_step(unbroken, its_optimizer, each)
        print(f"after {step} steps, off by {(unbroken.weight - model.weight).abs().max():.12f}")
    # If DDP outlives the group, it joins Gloo's threads with the GIL held, and can deadlock.
    del parallel
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
