"""Ways in which people write a training loop. It prints what each step and epoch came to.

usage: script_shapes.py SHAPE [STEP...]
In attempt N, it kills itself before the Nth of those steps. Every step's snapshot is waited for.
"""

import os
import signal
import sys
import time

import ddprun
import numpy as np
import torch
from torch.utils.data import DataLoader

shape, faults = sys.argv[1], list(map(int, sys.argv[2:]))
attempt = int(os.environ["DDPRUN_ATTEMPT"])
torch.manual_seed(0)
own = np.random.default_rng(0)


class Noisy:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(2) + index + float(own.random())


def at_every_step(state):
    """Makes a snapshot due, once the one before has had its answer."""
    if state._tracking:
        snapshots = state._tracking._snapshots
        while snapshots._finishing and snapshots._page[1] < snapshots._mark[0]:
            time.sleep(0.002)
        if snapshots._finishing:
            snapshots._finishing.join()
        snapshots._is_owed = True
    if faults[attempt:] and state.step == faults[attempt]:
        os.kill(os.getpid(), signal.SIGKILL)


lasting = {"num_workers": 2, "persistent_workers": True}
loader = DataLoader(Noisy(), shuffle=True, **(lasting if "lasting" in shape else {}))
validation = DataLoader(range(2), **lasting)
first, second = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
fast, slow = (torch.optim.SGD(each.parameters(), 0.01) for each in (first, second))
state = ddprun.State(first=first, second=second, fast=fast, slow=slow, own=own)
for epoch in range(state.epoch, 3):
    for index, batch in enumerate(state.batches(loader)):
        at_every_step(state)
        loss = (first(batch) + second(batch) + torch.rand(())).square().sum()
        loss.backward()
        if "accumulation" not in shape or index % 2:
            fast.step()
            fast.zero_grad()
            if state.batch % 2:
                slow.step()
                slow.zero_grad()
        print("step", epoch, state.batch, loss.item())
        if "epochs" not in shape:
            state.commit()
        if "break" in shape and state.batch == 1:
            break
        torch.rand(())
    if "validation" in shape:
        list(validation)
    print("epoch", epoch, loss.item())
    if "epochs" in shape:
        state.commit()
