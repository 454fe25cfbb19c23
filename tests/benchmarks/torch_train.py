"""usage: torch_train.py STEPS

What `train --steps STEPS` does, as PyTorch's DDP does it best: the data in memory, no DataLoader,
a fused optimiser, and gradients that are views of their buckets.
"""

import sys
import time

import torch
import torch.distributed as dist

from harness.reference import fashion_mnist, perceptron

BATCH = 256


def main():
    steps = int(sys.argv[1])
    dist.init_process_group("gloo")
    torch.manual_seed(1)
    images, labels = map(torch.from_numpy, fashion_mnist("train"))
    model = torch.nn.parallel.DistributedDataParallel(perceptron(), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.002, weight_decay=0.01, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    epochs = steps * BATCH // len(labels) + 1
    batches = [each for _ in range(epochs) for each in torch.randperm(len(labels)).split(BATCH)]

    dist.barrier()
    began = time.perf_counter()
    for batch in batches[:steps]:
        own = batch.chunk(dist.get_world_size())[dist.get_rank()]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[own] / 255), labels[own]).backward()
        optimizer.step()
        schedule.step()
    speed = sum(map(len, batches[:steps])) / (time.perf_counter() - began)

    images, labels = map(torch.from_numpy, fashion_mnist("t10k"))
    right = model.module(images / 255).argmax(1) == labels
    if dist.get_rank() == 0:
        print(f"speed: {speed:.0f} samples/s\ntest accuracy {right.float().mean():.4f}")
    # If DDP outlives the group, it joins Gloo's threads with the GIL held, and can deadlock.
    del model
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
