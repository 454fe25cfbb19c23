"""usage: ddp_reference.py FOLDER CLIP_NORM STEP...

Takes each of `train`'s recorded steps again with PyTorch's DDP, from the same state and batch, and
writes FOLDER/STEP.torch.
"""

import sys

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from harness.reference import fashion_mnist, perceptron

folder, clip_norm, *steps = sys.argv[1:]
dist.init_process_group("gloo")
images, labels = map(torch.from_numpy, fashion_mnist("train"))
for step in steps:
    record = load_file(f"{folder}/{step}.0")
    model = perceptron()
    model.load_state_dict({name: record[name] for name in model.state_dict()})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.01)
    for name, parameter in model.named_parameters():
        moments = {key: record[f"adamw.{key}.{name}"] for key in ("exp_avg", "exp_avg_sq")}
        optimizer.state[parameter] = {"step": torch.tensor(float(step)), **moments}

    own = record["examples"].long().chunk(dist.get_world_size())[dist.get_rank()]
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    loss = torch.nn.functional.cross_entropy(parallel(images[own] / 255), labels[own])
    loss.backward()
    gradients = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    torch.nn.utils.clip_grad_norm_(model.parameters(), float(clip_norm))
    optimizer.step()

    loss = loss.detach() / dist.get_world_size()
    dist.all_reduce(loss)
    after = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    if dist.get_rank() == 0:
        save_file({"loss": loss, "gradients": gradients, "after": after}, f"{folder}/{step}.torch")
# If DDP outlives the group, it joins Gloo's threads with the GIL held, and can deadlock.
del parallel
dist.destroy_process_group()
