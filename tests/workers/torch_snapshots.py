"""Trains with ddprun.State, and prints each step's samples and at last a digest of the weights.

Shuffling, augmentation in loader processes, dropout and batch normalisation all make a wrong
resume show. --fault ATTEMPT:RANK:STEP kills that rank there, once the job has a snapshot.
"""

import argparse
import hashlib
import json
import os
import random
import signal
import time

import ddprun
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils import data

parser = argparse.ArgumentParser()
parser.add_argument("--kind", default="ddp")
parser.add_argument("--loader", default="sampler")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--width", type=int, default=33)
parser.add_argument("--pause", type=float, default=0.02)
parser.add_argument("--load-time", type=float, default=0)
parser.add_argument("--fault", action="append", default=[])
parser.add_argument("--stop-at", type=int)
parser.add_argument("--save")
options = parser.parse_args()
rank, attempt = int(os.environ["RANK"]), os.environ.get("DDPRUN_ATTEMPT")
SAMPLES = 144


def sample(index):
    time.sleep(options.load_time)
    noise = torch.randn(8) * 0.1 + random.random() * 0.1 + float(np.random.rand()) * 0.1
    return index, torch.arange(8).add(index).sin() + noise, torch.tensor([index % 3 - 1.0])


class Indexed(data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return sample(index)


class Stream(data.IterableDataset):
    def __iter__(self):
        shuffler = random.SystemRandom() if options.loader == "unseeded" else random
        return map(sample, shuffler.sample(range(SAMPLES), 24))


def make_loader():
    if options.loader in ("stream", "unseeded"):
        return data.DataLoader(Stream(), 4, num_workers=2)
    part = data.Subset(Indexed(), range(rank, SAMPLES, dist.get_world_size()))
    if options.loader == "shuffle":
        return data.DataLoader(part, 4, shuffle=True)
    if options.loader == "lasting":
        return data.DataLoader(part, 4, shuffle=True, num_workers=2, persistent_workers=True)
    if options.loader == "generator":
        generator = torch.Generator().manual_seed(rank)
        return data.DataLoader(part, 4, shuffle=True, num_workers=1, generator=generator)
    return data.DataLoader(Indexed(), 4, sampler=data.DistributedSampler(Indexed()), num_workers=2)


def make_model():
    width = options.width
    layers = [nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 1)]
    model = nn.Sequential(*layers)
    if options.kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model)
    return nn.parallel.DistributedDataParallel(model)


def make_optimizer(model):
    if options.kind == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def report(**fields):
    os.write(1, (json.dumps({"RANK": rank, **fields}) + "\n").encode())


def digest(model, optimizer):
    tensors = [*model.parameters(), *(each["exp_avg"] for each in optimizer.state.values())]
    return hashlib.sha256(b"".join(whole(each).detach().numpy() for each in tensors)).hexdigest()


def meet_faults(state):
    if f"{attempt}:{rank}:{state.step}" in options.fault:
        # The step of the newest snapshot that all nodes have.
        while state._tracking._snapshots._page[1] == 0:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    if state.step == options.stop_at and attempt == "0":
        report(waiting=state.step)
        while state._tracking._snapshots._page[3] <= 0:
            time.sleep(0.01)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, loader = make_model(), make_loader()
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(100 + rank)
    optimizer = make_optimizer(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
    state = ddprun.State(model=model, optimizer=optimizer, schedule=schedule)
    report(began=state.step, digest=digest(model, optimizer))
    for epoch in range(state.epoch, options.epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        for indices, inputs, targets in state.batches(loader):
            meet_faults(state)
            nn.functional.mse_loss(model(inputs), targets).backward()
            if options.kind != "accumulating" or state.step % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()
            time.sleep(options.pause)
            now = digest(model, optimizer)
            report(step=state.step, epoch=epoch, samples=indices.tolist(), digest=now)
            if options.save and state.step == options.stop_at:
                named = getattr(model, "module", model).state_dict().items()
                weights = {name: whole(each) for name, each in named}
                torch.save(weights, f"{options.save}{rank}")
            state.commit()
        schedule.step()
    report(ended=state.step, digest=digest(model, optimizer))
    dist.destroy_process_group()


main()
