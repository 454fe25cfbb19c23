"""usage: trainer_snapshots.py lightning.pytorch|pytorch_lightning|transformers [OPTION...]

Trains as a trainer's users would, and prints each batch's samples and at last a digest of the
weights. Shuffling, augmentation in loader processes, dropout and batch normalisation all make a
wrong resume show. --with names what else to use, and --set gives the trainer an argument.

Only the faults know of ddprun, and they take a step for each attempt. With --kill-after, that step
alone gets a snapshot, and then a rank is killed. With --wait-at, ranks wait there to be ended.
"""

import argparse
import ast
import gc
import hashlib
import importlib
import json
import os
import random
import signal
import sys
import time

import numpy as np
import torch
from torch import nn
from torch.utils import data

parser = argparse.ArgumentParser()
parser.add_argument("library")
parser.add_argument("--with", dest="features", nargs="*", default=[])
parser.add_argument("--set", nargs="*", default=[])
parser.add_argument("--width", type=int, default=33)
parser.add_argument("--kill-after", type=int, nargs="*", default=[])
parser.add_argument("--wait-at", type=int, nargs="*", default=[])
parser.add_argument("--resume")
parser.add_argument("--show-state", action="store_true")
options = parser.parse_args()
uses = set(options.features).__contains__
settings = {key: ast.literal_eval(value) for key, value in (s.split("=") for s in options.set)}
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
attempt = int(os.environ.get("DDPRUN_ATTEMPT", 0))
SAMPLES = 84
STEP, BASE, INTERVAL, STOP = range(4)


def report(**fields):
    os.write(1, (json.dumps({"RANK": rank, **fields}) + "\n").encode())


def digest_of(tensors):
    whole = (getattr(each, "full_tensor", each.detach)().detach() for each in tensors)
    return hashlib.sha256(b"".join(each.numpy().tobytes() for each in whole)).hexdigest()[:16]


def digest(model):
    return digest_of(model.state_dict().values())


def show_state(when, step, optimizer):
    """The parameters and their moments, which unlike buffers are the same on any rank."""
    if options.show_state:
        parameters = [each for group in optimizer.param_groups for each in group["params"]]
        moments = [value for each in parameters for value in optimizer.state.get(each, {}).values()]
        report(at=f"{when} {step}", state=digest_of(parameters + moments))


def plan_faults():
    """Left to itself, the agent would choose the steps of snapshots by their cost."""
    from ddprun._snapshots import Snapshots

    commit = Snapshots.commit

    def wait_until(condition):
        while not condition():
            time.sleep(0.01)

    def commit_and_fail(snapshots, step, lay_out):
        page, is_last = snapshots._page, step == dict(enumerate(options.kill_after)).get(attempt)
        if step == dict(enumerate(options.wait_at)).get(attempt):
            page[STEP] = step
            wait_until(lambda: page[BASE] > 0)
            report(waiting=step, pid=os.getpid())
            wait_until(lambda: page[STOP] > 0)
        if options.kill_after:
            page[INTERVAL] = 1 if is_last else 1 << 40
        if uses("fsdp") and rank == 0:
            lay_out()  # as when the other ranks leave out a snapshot
        commit(snapshots, step, lay_out)
        if is_last:
            wait_until(lambda: page[BASE] == step)
        if is_last and not (uses("folds") and attempt == 0):
            if rank == attempt % ranks:
                os.kill(os.getpid(), signal.SIGKILL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.pause()

    Snapshots.commit = commit_and_fail


def folds():
    """Those that are not finished. The first attempt fails between two, and not at its snapshot."""
    for fold in range(3):
        if not os.path.exists(f"fold-{fold}"):
            if options.kill_after and (attempt, fold) == (0, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            yield fold
            open(f"fold-{fold}", "w").close()


def sample(index, has_noise=True):
    noise = torch.randn(8) + random.random() + float(np.random.rand()) if has_noise else 0
    inputs = torch.arange(8).add(index).sin() + 0.1 * noise
    return {"indices": index, "inputs": inputs, "labels": torch.tensor([index % 3 - 1.0])}


class Indexed(data.Dataset):
    def __init__(self, length=SAMPLES, has_noise=True):
        self.length, self.has_noise = length, has_noise

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return sample(index, self.has_noise)


class Stream(data.IterableDataset):
    def __iter__(self):
        shuffler = random.SystemRandom() if uses("unseeded") else random
        return map(sample, shuffler.sample(range(SAMPLES), 24))


def training_set():
    return Stream() if uses("stream") else Indexed()


WORKERS = 0 if uses("no-processes") else 1 if uses("stream") else 2


class Network(nn.Sequential):
    def __init__(self):
        width = options.width
        super().__init__(
            nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 1)
        )
        self.temperature = 1.0
        self.register_buffer("seen", torch.zeros(()), persistent=False)

    def loss(self, indices, inputs, labels):
        loss = nn.functional.mse_loss(self(inputs).float() * self.temperature, labels)
        if self.training:
            self.temperature *= 0.99
            self.seen += len(indices)
            report(samples=indices.tolist(), loss=loss.item(), seen=self.seen.item())
        return loss


def make_optimizer(model):
    if uses("zero"):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    return (torch.optim.SGD if uses("sgd") else torch.optim.AdamW)(model.parameters(), lr=0.01)


def lightning():
    import torchmetrics

    pl = importlib.import_module(options.library)

    class Counter(pl.Callback):
        epochs = steps = 0

        def on_train_epoch_start(self, *_):
            self.epochs += 1

        def on_before_optimizer_step(self, *_):
            self.steps += 1

        def state_dict(self):
            return {"epochs": self.epochs, "steps": self.steps}

        def load_state_dict(self, state):
            vars(self).update(state)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.network, self.mean = Network(), torchmetrics.MeanMetric()
            self.automatic_optimization = not uses("manual")
            self.lr = 0.01
            self.losses = []  # that nothing saves
            self.seen, self.stages = [], set()  # that the hooks below do

        def configure_model(self):
            if uses("tensor-parallel"):
                from torch.distributed.tensor import Replicate, parallel

                plan = {
                    "0": parallel.ColwiseParallel(output_layouts=Replicate()),
                    "3": parallel.RowwiseParallel(input_layouts=Replicate()),
                }
                parallel.parallelize_module(self.network, self.device_mesh["tensor_parallel"], plan)
            if uses("fsdp"):
                from torch.distributed.fsdp import fully_shard

                for each in (self.network[0], self.network):
                    fully_shard(each, mesh=self.device_mesh["data_parallel"])

        def on_train_start(self):
            torch.rand(rank + 1)
            report(began=self.global_step)

        def on_train_epoch_start(self):
            self.weight = 1 + self.current_epoch
            self.stages.add(len(self.stages))

        def on_train_batch_start(self, *_):
            show_state("before", self.global_step + 1, self.trainer.optimizers[0])

        def on_train_batch_end(self, *_):
            show_state("after", self.global_step, self.trainer.optimizers[0])

        def training_step(self, batch, index):
            batches = batch if uses("two-loaders") else [batch]
            joined = {key: torch.cat([each[key] for each in batches]) for key in batches[0]}
            loss = self.weight * self.network.loss(**joined)
            self.mean(loss.detach())
            self.losses.append(loss.detach())
            self.seen.append(index)
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            self.log("loss", loss, on_epoch=True, sync_dist=True, batch_size=4)
            if uses("manual"):
                self.manual_backward(loss)
                for period, optimizer in enumerate(self.optimizers(), 1):
                    if index % period == period - 1:
                        optimizer.step()
                        optimizer.zero_grad()
            return loss

        def validation_step(self, batch):
            self.log("age", float(self.global_step), sync_dist=True, batch_size=4)
            self.log("checked", self.network.loss(**batch), sync_dist=True, batch_size=4)

        def on_train_epoch_end(self):
            metrics = {key: each.item() for key, each in self.trainer.callback_metrics.items()}
            total = torch.stack(self.losses).sum().item()
            assert len(self.seen) == len(self.losses)
            self.losses.clear()
            self.seen.clear()
            report(epoch=self.current_epoch, metrics=metrics, total=total, stages=len(self.stages))

        def on_load_checkpoint(self, checkpoint):
            self.stages, self.seen = checkpoint.pop("stages"), checkpoint["seen"]

        def on_save_checkpoint(self, checkpoint):
            checkpoint.update(stages=self.stages, seen=self.seen)
            if uses("partial-checkpoint"):
                del checkpoint["state_dict"]["network.0.weight"]
            checkpoint["token"] = torch.rand(1)
            if uses("collective"):
                checkpoint["tokens"] = self.all_gather(checkpoint["token"])

        def configure_optimizers(self):
            if uses("manual"):
                return [make_optimizer(self.network[0]), make_optimizer(self.network[3])]
            optimizer, schedules = make_optimizer(self), torch.optim.lr_scheduler
            plateau = schedules.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
            return [optimizer], [
                {"scheduler": schedules.ExponentialLR(optimizer, 0.97), "interval": "step"},
                {"scheduler": schedules.ExponentialLR(optimizer, 0.8), "interval": "epoch"},
                {"scheduler": plateau, "monitor": "checked"},
            ]

        def train_dataloader(self):
            samples = training_set()
            if uses("split"):
                samples = data.random_split(samples, [SAMPLES - 12, 12])[0]
            lasts, shuffles = uses("lasting"), not uses("stream")
            loader = data.DataLoader(
                samples, 4, shuffle=shuffles, num_workers=WORKERS, persistent_workers=lasts
            )
            if uses("two-loaders"):
                return [loader, data.DataLoader(Indexed(18), 2, shuffle=True)]
            return loader

        def val_dataloader(self):
            lasts = uses("lasting")
            samples = Indexed(12, has_noise=False)
            return data.DataLoader(samples, 4, num_workers=int(lasts), persistent_workers=lasts)

    def make_trainer(*callbacks):
        arguments = {
            "accelerator": "cpu",
            "devices": int(os.environ["LOCAL_WORLD_SIZE"]),
            "num_nodes": int(os.environ["GROUP_WORLD_SIZE"]),
            "strategy": "ddp",
            "max_epochs": 3,
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": uses("progress-bar"),
            "enable_model_summary": False,
        }
        if uses("own-strategy"):
            arguments["strategy"] = type("Sharding", (pl.strategies.DDPStrategy,), {})()
        if uses("fsdp") or uses("tensor-parallel"):
            across = 2 if uses("tensor-parallel") else 1
            arguments["strategy"] = pl.strategies.ModelParallelStrategy(ranks // across, across)
        if uses("scaler"):
            scaler = torch.amp.GradScaler("cpu", growth_interval=3)
            arguments["plugins"] = [pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)]
        return pl.Trainer(callbacks=list(callbacks), **arguments | settings)

    if uses("other-release"):
        loop = importlib.import_module(f"{options.library}.loops.fit_loop")._FitLoop
        loop._should_reload_train_dl = property(
            lambda self: self.renamed if "ddprun" in sys._getframe(1).f_globals["__name__"] else 0
        )
    pl.seed_everything(0, workers=uses("seeded-workers"))
    model, counter = Module(), Counter()
    callbacks = [counter]
    if uses("early-stopping"):
        callbacks.append(pl.callbacks.EarlyStopping("checked", min_delta=100, patience=2))
    if uses("averaging"):
        callbacks.append(pl.callbacks.WeightAveraging())
    if uses("best-model"):
        callbacks.append(pl.callbacks.ModelCheckpoint(monitor="age"))
    trainer = make_trainer(*callbacks)
    if uses("tuner"):
        pl.tuner.Tuner(trainer).lr_find(model, num_training=3, update_attr=False)
    if uses("folds"):
        for fold in folds():
            pl.seed_everything(0)
            model, trainer = Module(), make_trainer()
            trainer.fit(model)
            report(fold=fold, digest=digest(model))
    elif not uses("second-only"):
        trainer.fit(model, ckpt_path=options.resume)
    if uses("best-model"):
        report(best=torch.load(callbacks[-1].best_model_path, weights_only=False)["global_step"])
    if uses("second") or uses("second-only"):
        make_trainer().fit(model)
        make_trainer().fit(model)
    if uses("own-checkpoint"):
        trainer.save_checkpoint("own.ckpt")
    scale = trainer.precision_plugin.state_dict()
    report(ended=trainer.global_step, digest=digest(model), more=[counter.state_dict(), scale])


def transformers():
    import transformers as hf

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = Network()

        def forward(self, indices, inputs, labels):
            return {"loss": self.network.loss(indices, inputs, labels)}

    class Llama(hf.LlamaForCausalLM):
        def forward(self, indices, inputs, labels):
            tokens = inputs.mul(1000).long() % 32
            loss = super().forward(tokens, labels=tokens).loss
            if self.training:
                report(samples=indices.tolist(), loss=loss.item())
            return {"loss": loss}

    def make_model():
        hf.set_seed(0)
        if not uses("fsdp"):
            return Model()
        sizes = {"hidden_size": 8, "intermediate_size": 10, "num_attention_heads": 2}
        config = hf.LlamaConfig(vocab_size=32, num_hidden_layers=1, attention_dropout=0.2, **sizes)
        Llama(config).save_pretrained(f"pretrained-{rank}")
        plan = hf.distributed.DistributedConfig(fsdp_size=ranks)
        return Llama.from_pretrained(f"pretrained-{rank}", distributed_config=plan)

    class Announcer(hf.TrainerCallback):
        steps = 0

        def on_step_begin(self, args, state, control, optimizer, **_):
            show_state("before", state.global_step + 1, optimizer)

        def on_step_end(self, args, state, control, model, optimizer, **_):
            show_state("after", state.global_step, optimizer)
            self.steps += 1
            if uses("freezing") and self.steps == 2:
                model.network[0].requires_grad_(False)

        def on_train_begin(self, args, state, control, **_):
            torch.rand(rank + 1)
            report(began=state.global_step)

    arguments = {
        "output_dir": "out",
        "use_cpu": True,
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "optim": "sgd" if uses("sgd") else "adamw_torch",
        "dataloader_num_workers": WORKERS,
        "dataloader_persistent_workers": uses("lasting"),
        "ddp_find_unused_parameters": False,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "logging_steps": 3,
        "report_to": [],
        "disable_tqdm": True,
    }
    callbacks = [Announcer()]
    if uses("early-stopping"):
        callbacks.append(hf.EarlyStoppingCallback(2, 100))
        arguments["metric_for_best_model"] = "loss"
    if uses("other-release"):
        run_epoch = hf.Trainer._run_epoch
        hf.Trainer._run_epoch = lambda self, **renamed: run_epoch(self, **renamed)

    def make_trainer(**more):
        trainer = hf.Trainer(
            make_model(),
            hf.TrainingArguments(**arguments | settings | more),
            train_dataset=training_set(),
            eval_dataset=Indexed(12, has_noise=False),
            callbacks=callbacks,
        )
        trainer.remove_callback(hf.PrinterCallback)
        return trainer

    trainer = make_trainer()
    model = trainer.model
    if uses("scaler"):
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    if uses("folds"):
        for fold in folds():
            trainer = make_trainer(output_dir=f"out-{fold}", data_seed=fold)
            trainer.train()
            report(fold=fold, digest=digest(trainer.model))
    elif not uses("second-only"):
        trainer.train(options.resume)
    if uses("second") or uses("second-only"):
        trainer.train()
        trainer.train()
    logged = [
        {key: value for key, value in each.items() if "loss" in key or key in ("step", "epoch")}
        for each in trainer.state.log_history
    ]
    scale = trainer.accelerator.scaler and trainer.accelerator.scaler.state_dict()
    rate = trainer.optimizer.param_groups[0]["lr"]
    report(ended=trainer.state.global_step, digest=digest(model), more=[logged, scale, rate])


if options.kill_after or options.wait_at:
    plan_faults()
gc.disable()  # Collecting takes a good part of the time to import these libraries, and to exit.
if options.library == "transformers":
    transformers()
else:
    lightning()
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
gc.freeze()
