"""The smallest Gloo job. It prints the sum of all ranks' numbers, and its interfaces."""

import json
import os

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
names = ("RANK", "MASTER_ADDR", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
print(json.dumps({"total": int(total), **{name: os.environ.get(name) for name in names}}))
dist.destroy_process_group()
