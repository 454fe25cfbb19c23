"""Steps of 100 ms that mostly wait, as a GPU's would, with 100 MB of state on each rank.

No two ranks' state is alike, so all of it has to be copied. With a number as its argument, the
program saves with torch.save after every so many steps, in place of using ddprun.State.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEP_SECONDS = 0.1
every = int(sys.argv[1]) if sys.argv[1:] else 0

dist.init_process_group("gloo")
rank = dist.get_rank()
model = torch.nn.Linear(64, 64)
model.shard = torch.nn.Parameter(torch.full((25_000_000,), float(rank)), requires_grad=False)
optimizer = torch.optim.AdamW([model.weight, model.bias])

if every:
    saves = [set(os.listdir(each)) for each in Path().glob("saved[01]")]
    first = max(map(int, set.intersection(*saves) - {"draft"}), default=0) if saves[1:] else 0
    (folder := Path(f"saved{rank}")).mkdir(exist_ok=True)
    if first:
        stored = torch.load(folder / str(first))
        model.load_state_dict(stored["model"])
        optimizer.load_state_dict(stored["optimizer"])
else:
    import ddprun

    state = ddprun.State(model=model, optimizer=optimizer)
    first = state.step

os.write(1, f"ready {rank} {os.getpid()} from {first} at {time.monotonic()}\n".encode())
for step in range(first + 1, sys.maxsize):
    model(torch.randn(8, 64)).square().mean().backward()
    time.sleep(STEP_SECONDS)
    dist.all_reduce(model.weight.grad)
    optimizer.step()
    optimizer.zero_grad()
    model.shard.data[step] += 1
    os.write(1, f"step {step} at {time.monotonic()}\n".encode())
    if not every:
        state.commit()
    elif step % every == 0:
        began = time.monotonic()
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "draft"
        )
        (folder / "draft").rename(folder / str(step))
        (folder / str(step - 2 * every)).unlink(missing_ok=True)
        os.write(1, f"saved in {time.monotonic() - began}\n".encode())
