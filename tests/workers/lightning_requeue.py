"""An ordinary Lightning job, which runs until Slurm has requeued it. It knows nothing of ddprun."""

import os
import signal

import lightning as pl
import torch


class Regression(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = torch.nn.Linear(2, 1)

    def on_train_start(self):
        print(f"rank {self.global_rank} of {self.trainer.world_size} is at step {self.global_step}")

    def training_step(self, batch):
        self.trainer.should_stop = "SLURM_RESTART_COUNT" in os.environ
        return self.model(batch).square().mean()

    def on_train_batch_end(self, *_):
        # Lightning saves inside its signal handler, which is safe only between steps.
        if self.global_step == 6 and "SLURM_RESTART_COUNT" not in os.environ:
            print("waiting for the warning")
            signal.pause()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
trainer = pl.Trainer(
    max_epochs=-1, accelerator="cpu", strategy="ddp", devices=1, num_nodes=2, **quiet
)
trainer.fit(Regression(), torch.utils.data.DataLoader(torch.randn(64, 2), batch_size=2))
