"""Snapshots of Lightning's `fit`: its own checkpoint, and what that lacks for an exact resume.

A snapshot is taken after a step's validation. Lightning's way of restarting in mid-epoch would skip
hooks and begin the data anew, so the epoch is begun as usual and then moved on to that step.
"""

from __future__ import annotations

import copy
import functools
import inspect
import signal
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from . import _generators, _identity, _lightning_metrics, _sigterm
from ._objects import _local_view
from ._restoring import Misfit
from ._trainer_data import Data, StandIn, has_lasting_processes
from ._trainers import Run, Training, Unsupported

Method = Callable[..., Any]

_SHARDING = "ModelParallelStrategy"
_STRATEGIES = ("DDPStrategy", "SingleDeviceStrategy", _SHARDING)
_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision")
_LARGE = ("state_dict", "optimizer_states")
_TUNERS = {"LearningRateFinder", "BatchSizeFinder"}


def is_trial(trainer: Any) -> bool:
    """The tuner's runs and fast_dev_run's are thrown away."""
    is_tuning = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
    return bool(is_tuning or trainer.fast_dev_run)


def _check(trainer: Any) -> None:
    strategy = trainer.strategy
    if type(strategy).__name__ not in _STRATEGIES:
        raise Unsupported(f"ddprun cannot restore {type(strategy).__name__}")
    # FSDP2 may hide gradients that one optimiser gathers while another steps.
    if type(strategy).__name__ == _SHARDING and not trainer.lightning_module.automatic_optimization:
        raise Unsupported(f"ddprun cannot restore {_SHARDING} with manual optimisation")
    if getattr(strategy, "_ddp_comm_state", None) is not None:
        raise Unsupported("ddprun cannot restore ddp_comm_state")
    if strategy.root_device.type not in ("cpu", "cuda"):
        raise Unsupported(f"ddprun cannot restore the generators of {strategy.root_device.type}")
    if "dataloader_iter" in inspect.signature(trainer.lightning_module.training_step).parameters:
        raise Unsupported("its training_step takes dataloader_iter")
    for each in trainer.callbacks:
        if _TUNERS & {kind.__name__ for kind in type(each).__mro__}:
            raise Unsupported(f"{type(each).__name__} trains within the fit; use Tuner instead")


def _describe(trainer: Any, folders: list[Any]) -> Training:
    model, source = trainer.lightning_module, trainer.fit_loop._data_source.instance
    is_sharding = type(trainer.strategy).__name__ == _SHARDING
    return Training(
        kind="Lightning",
        model=model,
        world_size=trainer.world_size,
        ranks_per_batch=trainer.strategy._tensor_parallel_size if is_sharding else 1,
        may_be_sharded=is_sharding,
        callbacks=trainer.callbacks,
        about={
            _identity.DATA: getattr(source, "dataset", source),
            _identity.FOLDER: folders,
            "settings": [
                [getattr(trainer, name) for name in _SETTINGS],
                [getattr(each, "hparams", None) for each in (model, trainer.datamodule)],
                getattr(source, "batch_size", None),
            ],
        },
    )


def _lent(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Hooks keep and change what they are given, and it is needed a second time."""
    return {
        name: copy.copy(each) if name in _LARGE else copy.deepcopy(each)
        for name, each in checkpoint.items()
    }


def _keep_best_models(trainer: Any, checkpoint: dict[str, Any]) -> None:
    """A logger gives each attempt a new folder, for which ModelCheckpoint would forget its best."""
    for each in trainer.checkpoint_callbacks:
        if "dirpath" in (state := checkpoint["callbacks"].get(each.state_key, {})):
            state["dirpath"] = each.dirpath


class Adapter:
    def __init__(self, run: Run, trainer: Any, module: ModuleType) -> None:
        self._run, self._trainer, self._data = run, trainer, Data()
        self._loop, self._epoch = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._connector = trainer._checkpoint_connector
        self._stored: dict[str, Any] | None = None  # until the epoch has been moved on
        self._has_begun = False
        self._last_step = 0
        self._loader_origin: tuple[int, bytes] | None = None  # its epoch, and the generators then
        self._consumed: list[bool] | None = None
        self._weights: dict[str, Any] | None = None  # while a snapshot is collected
        # Before the logger's version is put into them.
        self._folders = [trainer.default_root_dir]
        self._folders += [getattr(each, "dirpath", None) for each in trainer.checkpoint_callbacks]
        package = module.__name__.removesuffix(".trainer.trainer")
        combined = sys.modules[f"{package}.utilities.combined_loader"].CombinedLoader

        patches = run.patches
        patches.callback(self._data.close)
        patches.wrap(self._connector, "resume_start", self._resume_start)
        patches.wrap(self._connector, "restore_training_state", self._restore_training_state)
        patches.wrap(self._connector, "restore_optimizers_and_schedulers", self._restore_optimizers)
        patches.wrap(trainer.strategy, "load_model_state_dict", self._load_weights)
        patches.wrap(trainer.strategy, "lightning_module_state_dict", self._give_weights)
        patches.wrap(trainer.strategy, "optimizer_state", self._give_optimizer)
        patches.wrap(trainer._signal_connector, "_register_signal", self._register_signal)
        patches.wrap(self._loop, "run", self._run_loop)
        patches.wrap(self._loop, "setup_data", self._setup_data)
        # A fit that is at its last step has yet to end its epoch and call its hooks.
        patches.wrap_property(self._loop, "done", lambda done: not self._stored and done())
        patches.wrap(self._epoch, "on_run_start", self._begin_epoch)
        patches.wrap(self._epoch, "on_advance_end", self._end_batch)
        patches.wrap_where(combined, self._is_training_loader, "__iter__", self._iterate)
        patches.wrap_where(combined, self._is_training_loader, "__next__", self._fetch)

    def _resume_start(self, original: Method, *arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        if self._has_begun:
            return
        self._has_begun, trainer = True, self._trainer
        with self._run.guard():
            if self._connector._loaded_checkpoint:
                self._run.leave_to("ckpt_path")
                return
            _check(trainer)
        if not self._run.has_given_up:
            self._stored = self._run.begin(lambda: _describe(trainer, self._folders))
            if self._stored:
                _keep_best_models(trainer, self._stored["checkpoint"])
                self._connector._loaded_checkpoint = _lent(self._stored["checkpoint"])

    # A strategy's own ways gather the shards of all ranks, or read them from a file.

    def _give_weights(self, original: Method) -> Any:
        return original() if self._weights is None else copy.copy(self._weights)

    def _give_optimizer(self, original: Method, optimizer: Any) -> Any:
        return original(optimizer) if self._weights is None else _local_view(optimizer).state_dict()

    def _load_weights(self, original: Method, *arguments: Any, **options: Any) -> None:
        if self._stored:
            self._run.load_weights(self._stored)
        else:
            original(*arguments, **options)

    def _restore_optimizers(self, original: Method) -> None:
        if not self._stored:
            original()
            return
        states = self._connector._loaded_checkpoint["optimizer_states"]
        for each, state in zip(self._trainer.optimizers, states):
            if (view := _local_view(each)) is not each and self._run.is_resized:
                raise Misfit(f"{type(each).__name__} needs as many ranks as before")
            view.load_state_dict(state)
        self._connector.restore_lr_schedulers()

    def _restore_training_state(self, original: Method) -> None:
        if not self._stored:
            original()
            return
        with self._run.restoring():
            self._run.check_optimizers(self._trainer.optimizers)
            original()

    def _register_signal(self, original: Method, signum: int, handlers: Any) -> None:
        """Lightning's handler would end the fit before the agreed step."""
        if not (signum == signal.SIGTERM and _sigterm.is_deferred):
            original(signum, handlers)

    def _run_loop(self, original: Method) -> None:
        if self._stored:
            with self._run.restoring():
                self._forget_restart()
                self._make_loader_again(*self._stored["ddprun"]["loader_origin"])
        original()

    def _forget_restart(self) -> None:
        for loop in (self._loop, self._epoch, self._epoch.val_loop):
            loop.on_iteration_done()

    def _make_loader_again(self, epoch: int, generators: bytes) -> None:
        """`train_dataloader` may depend on the epoch, or draw a random split."""
        progress = self._loop.epoch_progress.current
        now = progress.state_dict()
        progress.processed = progress.completed = epoch
        if not self._run.is_new_rank:
            _generators.restore(generators)
        self._loop._combined_loader = None
        self._loop.setup_data()
        progress.load_state_dict(now)

    def _setup_data(self, original: Method) -> None:
        with self._run.guard():
            loop = self._loop
            if loop._combined_loader is None or loop._should_reload_train_dl:
                self._loader_origin = (self._trainer.current_epoch, _generators.capture())
        original()

    def _is_training_loader(self, combined: Any) -> bool:
        return combined is getattr(self._loop, "_combined_loader", None)

    def _iterate(self, original: Method) -> Any:
        combined = self._loop._combined_loader
        # Once begun, it goes on: lasting loader processes belong to the positions.
        if not (self._run.is_saving or self._data.is_in_use):
            return original()
        loaders = combined.flattened
        combined._flattened = [
            StandIn(each, functools.partial(self._batches_of, each, at))
            for at, each in enumerate(loaders)
        ]
        try:
            return original()
        finally:
            combined._flattened = loaders

    def _batches_of(self, loader: Any, at: int) -> Iterator[Any]:
        is_too_early = self._stored and at not in self._data.taken_up
        return iter(()) if is_too_early else self._data.iterate(loader, at)

    def _fetch(self, original: Method) -> Any:
        """Lightning fetches one batch ahead from a loader that has no length."""
        with self._run.guard():
            if self._run.is_saving and self._loop._data_fetcher.length is None:
                self._data.mark()
                self._consumed = list(
                    getattr(self._loop._combined_loader._iterator, "_consumed", ())
                )
        return original()

    def _begin_epoch(self, original: Method, data_fetcher: Any) -> None:
        original(data_fetcher)
        if stored := self._stored:
            with self._run.restoring():
                self._restore_again(stored["checkpoint"], stored["ddprun"])
                self._move_on(data_fetcher, stored["ddprun"])
                self._run.finish_restoring(stored, self._trainer.strategy.model)
        self._run.watch(self._trainer.strategy.model)

    def _restore_again(self, checkpoint: dict[str, Any], own: dict[str, Any]) -> None:
        """The hooks for the epoch's start have now run twice, and must count once."""
        trainer, connector = self._trainer, self._connector
        connector._loaded_checkpoint = checkpoint
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_training_state()
        connector._loaded_checkpoint = {}
        self._forget_restart()
        self._last_step = trainer.global_step
        trainer.should_stop = own["should_stop"]
        _lightning_metrics.load(trainer, own["metrics"])
        for name, each in trainer.lightning_module.named_modules():
            each.training = name not in own["in_eval_mode"]
        for name, each in trainer.lightning_module.named_parameters():
            if name in own["gradients"]:
                each.grad = own["gradients"][name].to(each.device)
        if own["validation_lasts"]:
            trainer.validating = True
            self._epoch.val_loop.setup_data()
            trainer.training = True
            for each in self._validation_loaders():
                iter(each)
            self._epoch.val_loop._last_val_dl_reload_epoch = own["validation_loaded"]

    def _move_on(self, fetcher: Any, own: dict[str, Any]) -> None:
        combined, progress = self._loop._combined_loader, self._epoch.batch_progress
        saved, run = own["data"], self._run
        per_step = self._trainer.accumulate_grad_batches
        counts = self._data.take_up(combined.flattened, saved, run.is_resized, per_step)
        is_exact = not run.is_resized and all(counts)
        count, total = progress.current.ready, self._trainer.num_training_batches
        if saved["has_ended"]:
            count = total if run.is_resized and total != float("inf") else count
        elif not is_exact and len(counts) == 1:
            count = min(counts[0], total)
        elif not is_exact:
            self._data.taken_up.clear()
            count = 0
        self._stored = None
        iter(fetcher)
        if is_exact and own["consumed"]:
            flags = combined._iterator._consumed
            flags[:] = [now or then for now, then in zip(flags, own["consumed"])]
        progress.current.reset()
        progress.current.increment_by(count)
        fetcher.fetched += count

    def _validation_loaders(self) -> list[Any]:
        return list(getattr(self._epoch.val_loop._combined_loader, "flattened", ()))

    def _end_batch(self, original: Method, *arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        has_stepped = False
        with self._run.guard():
            step = self._trainer.global_step
            has_stepped, self._last_step = step != self._last_step, step
        if has_stepped:
            self._run.commit(self._trainer.optimizers, self._collect)

    def _collect(self, weights: dict[str, Any]) -> dict[str, Any]:
        trainer, model = self._trainer, self._trainer.lightning_module
        # With manual optimisation, one optimiser may step while another's gradients add up.
        unspent = {} if model.automatic_optimization else dict(model.named_parameters())
        own = {
            "data": self._data.save(self._epoch._num_ready_batches_reached()),
            "consumed": self._consumed,
            "loader_origin": self._loader_origin,
            "metrics": _lightning_metrics.save(trainer),
            "should_stop": trainer.should_stop,
            "in_eval_mode": {name for name, each in model.named_modules() if not each.training},
            "gradients": {
                name: each.grad for name, each in unspent.items() if each.grad is not None
            },
            "validation_loaded": self._epoch.val_loop._last_val_dl_reload_epoch,
            "validation_lasts": any(map(has_lasting_processes, self._validation_loaders())),
        }
        self._weights = weights
        try:
            return {"checkpoint": self._connector.dump_checkpoint(False), "ddprun": own}
        finally:
            self._weights = None
