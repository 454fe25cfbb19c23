"""usage: frameworks.py ddp|lightning|accelerate

One small regression, trained as each framework's users would. None of it knows of ddprun.
"""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 3
torch.manual_seed(0)
inputs = torch.randn(256, 2)
data = TensorDataset(inputs, inputs @ torch.tensor([[2.0], [-3.0]]))
model = torch.nn.Linear(2, 1, bias=False)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)


def loss_of(network, batch):
    return torch.nn.functional.mse_loss(network(batch[0]), batch[1])


def fit(network, stepper, loader, backward):
    for _ in range(EPOCHS):
        for batch in loader:
            stepper.zero_grad()
            backward(loss_of(network, batch))
            stepper.step()


def ddp():
    dist.init_process_group("gloo")
    loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data), num_workers=2)
    fit(torch.nn.parallel.DistributedDataParallel(model), optimizer, loader, torch.Tensor.backward)


def lightning():
    import lightning as pl

    class Regression(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return loss_of(self.model, batch)

        def configure_optimizers(self):
            return optimizer

    layout = {"devices": 2, "num_nodes": 2, "accelerator": "cpu", "strategy": "ddp"}
    trainer = pl.Trainer(max_epochs=EPOCHS, barebones=True, **layout)
    trainer.fit(Regression(), DataLoader(data, batch_size=8))


def accelerate():
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    fit(
        *accelerator.prepare(model, optimizer, DataLoader(data, batch_size=8)), accelerator.backward
    )


{"ddp": ddp, "lightning": lightning, "accelerate": accelerate}[sys.argv[1]]()
weights = model.weight.detach().flatten().tolist()
print(json.dumps({"RANK": os.environ["RANK"], "size": dist.get_world_size(), "weights": weights}))
dist.barrier()
dist.destroy_process_group()
