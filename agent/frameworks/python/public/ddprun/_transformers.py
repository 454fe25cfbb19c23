"""Snapshots of Hugging Face's `Trainer.train`.

A snapshot holds what the Trainer's own checkpoint would, and is taken after a step's logging,
evaluation and saving. The Trainer's own way of resuming in mid-epoch then sets its counters.
"""

from __future__ import annotations

import inspect
import itertools
import os
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from . import _identity, _loaders
from ._snapshots import say
from ._trainer_data import Data, StandIn, has_lasting_processes
from ._trainers import Run, Training, Unsupported

Method = Callable[..., Any]

_PARALLELISM = ("NO", "MULTI_CPU", "MULTI_GPU")
_COUNTERS = (
    "_tr_loss",
    "_total_loss_scalar",
    "_globalstep_last_logged",
    "_initial_global_step",
    "current_flos",
)
# The rest of TrainerState follows from the arguments, which may have changed.
_PROGRESS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
    "best_model_checkpoint",
)
# Arguments that differ between the attempts of one training.
_OF_ATTEMPT = ("distributed_state", "local_rank", "logging_dir", "parallelism_config", "run_name")
# The private methods that are wrapped, with the parameters that are used.
_PARAMETERS = {
    "_init_training_state": {"num_update_steps_per_epoch", "resume_from_checkpoint", "trial"},
    "_run_epoch": {
        "epoch",
        "train_dataloader",
        "steps_in_epoch",
        "num_update_steps_per_epoch",
        "resume_from_checkpoint",
        "steps_trained_in_current_epoch",
    },
    "_finalize_training": {"start_time"},
}


def is_trial(_: Any) -> bool:
    return False


def _check(trainer: Any, trial: Any) -> None:
    kind = trainer.accelerator.distributed_type.value
    if kind not in _PARALLELISM:
        raise Unsupported(f"ddprun cannot restore {kind}")
    if trainer.args.device.type not in ("cpu", "cuda"):
        raise Unsupported(f"ddprun cannot restore the generators of {trainer.args.device.type}")
    if trial is not None:
        raise Unsupported("it is a trial of a hyperparameter search")
    if trainer.args.auto_find_batch_size:
        raise Unsupported("auto_find_batch_size may begin it several times")
    if getattr(trainer.model, "is_quantized", False):
        raise Unsupported("ddprun cannot restore a quantised model")
    if "layerwise" in str(trainer.args.optim).lower():
        raise Unsupported("a layerwise optimiser does not give its state")
    plan = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    sizes = [getattr(plan, name, None) or 1 for name in ("pp_size", "ep_size")]
    if max(*sizes, trainer.get_tp_size(), trainer.get_cp_size(), trainer.get_sp_size()) > 1:
        raise Unsupported("ddprun can restore only data parallelism under the Trainer")


def _describe(trainer: Any) -> Training:
    args = trainer.args
    settings = {name: each for name, each in vars(args).items() if name not in _OF_ATTEMPT}
    return Training(
        kind="Trainer",
        model=trainer.model,
        world_size=args.world_size,
        ranks_per_batch=1,
        may_be_sharded=getattr(trainer, "is_distributed_loading_by_transformers", False),
        callbacks=trainer.callback_handler.callbacks,
        about={
            _identity.DATA: (trainer.train_dataset, trainer.eval_dataset),
            _identity.FOLDER: args.output_dir,
            "settings": {name: each for name, each in settings.items() if name[0] != "_"},
        },
    )


class _Unindexed:
    """Hides from a position all that Accelerate's loader only pretends to have."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)


class Adapter:
    def __init__(self, run: Run, trainer: Any, module: ModuleType) -> None:
        self._run, self._trainer, self._data = run, trainer, Data()
        self._stored: dict[str, Any] | None = None  # until its epoch has begun
        self._source: Any = None  # the loader whose position is kept
        self._fetches_ahead = False
        self._epoch = self._last_step = self._batches = 0
        self._steps_per_epoch = self._length = 0  # the length is in batches
        self._began, self._earlier_seconds = time.time(), 0.0
        self._signatures = {
            name: inspect.signature(getattr(module.Trainer, name)) for name in _PARAMETERS
        }
        for name, used in _PARAMETERS.items():
            if lacking := used - self._signatures[name].parameters.keys():
                raise TypeError(f"Trainer.{name} takes no {min(lacking)}")

        patches = run.patches
        patches.callback(self._data.close)
        for name, around in zip(_PARAMETERS, (self._begin, self._run_epoch, self._finish)):
            patches.wrap(trainer, name, self._by_name(name, around))
        patches.wrap(trainer, "_maybe_log_save_evaluate", self._end_step)
        # The position and the generators are restored by then.
        patches.wrap(trainer, "get_resumed_dataloader", self._unless_saving(lambda first: first))
        patches.wrap(trainer, "_load_rng_state", self._unless_saving(lambda _: None))

    def _by_name(self, name: str, around: Method) -> Method:
        def call(original: Method, *arguments: Any, **options: Any) -> Any:
            names = list(self._signatures[name].parameters)[1:]
            given = dict(zip(names, arguments)) | options
            by_place = names[: len(arguments)]

            def proceed() -> Any:
                rest = {key: each for key, each in given.items() if key not in by_place}
                return original(*(given[key] for key in by_place), **rest)

            return around(proceed, given)

        return call

    def _unless_saving(self, instead: Method) -> Method:
        def call(original: Method, first: Any, *arguments: Any, **options: Any) -> Any:
            return (
                original(first, *arguments, **options) if self._source is None else instead(first)
            )

        return call

    def _begin(self, proceed: Method, given: dict[str, Any]) -> Any:
        start, trainer, run = proceed(), self._trainer, self._run
        with run.guard():
            if given["resume_from_checkpoint"] is not None:
                run.leave_to("resume_from_checkpoint")
                return start
            _check(trainer, given["trial"])
            self._steps_per_epoch = given["num_update_steps_per_epoch"]
        if not run.has_given_up:
            self._stored = run.begin(lambda: _describe(trainer))
        if not self._stored:
            return start
        # Callbacks and eval_on_start see these before the epoch begins.
        with run.restoring():
            run.load_weights(self._stored)
            self._load_progress(self._stored["ddprun"])
            return self._stored["ddprun"]["epoch"], 0

    def _load_progress(self, own: dict[str, Any]) -> None:
        progress, state = own["progress"], self._trainer.state
        vars(state).update(progress, log_history=list(progress["log_history"]))
        # A better one may have replaced it after the snapshot.
        if state.best_model_checkpoint and not os.path.isdir(state.best_model_checkpoint):
            state.best_model_checkpoint = None
        self._earlier_seconds = own["seconds"]

    def _run_epoch(self, proceed: Method, given: dict[str, Any]) -> Any:
        trainer, run = self._trainer, self._run
        # Once begun, it goes on: lasting loader processes belong to the position.
        if not (run.is_saving or self._data.is_in_use):
            return proceed()
        self._epoch, self._batches, self._length = given["epoch"], 0, given["steps_in_epoch"]
        loader = given["train_dataloader"]
        given["train_dataloader"] = self._follow(loader)
        ignores_skip = trainer.args.ignore_data_skip
        if stored := self._stored:
            with run.restoring():
                self._restore(stored)
                given["steps_trained_in_current_epoch"] = self._move_on(loader, stored["ddprun"])
                run.finish_restoring(stored, trainer.model_wrapped)
            given["resume_from_checkpoint"] = "ddprun's snapshot"
            self._stored = stored = None
            trainer.args.ignore_data_skip = False
        self._last_step = trainer.state.global_step
        run.watch(trainer.model_wrapped)
        try:
            return proceed()
        finally:
            trainer.args.ignore_data_skip = ignores_skip
            self._data.taken_up.clear()
            if self._fetches_ahead:
                del vars(self._source)["__iter__"]

    def _follow(self, loader: Any) -> Any:
        """Beneath Accelerate's loader if it can, where batches can be skipped without loading."""
        inner = getattr(loader, "base_dataloader", None)
        self._fetches_ahead = type(loader).__name__ == "DataLoaderShard" and _loaders.is_indexed(
            inner
        )
        if self._fetches_ahead:
            self._source = inner
            # Accelerate calls it by name.
            vars(inner)["__iter__"] = lambda: self._marking(self._data.iterate(inner))
            return loader
        if inner is None or getattr(loader, "use_stateful_dataloader", False):
            self._source = loader
        elif getattr(self._source, "loader", None) is not loader:
            self._source = _Unindexed(loader)
        return StandIn(loader, lambda: self._data.iterate(self._source))

    def _marking(self, batches: Iterator[Any]) -> Iterator[Any]:
        while True:
            self._data.mark()
            try:
                yield next(batches)
            except StopIteration:
                return

    def _restore(self, stored: dict[str, Any]) -> None:
        trainer, own = self._trainer, stored["ddprun"]
        self._run.check_optimizers([trainer.optimizer])
        trainer.optimizer.load_state_dict(stored["optimizer"])
        trainer.lr_scheduler.load_state_dict(stored["scheduler"])
        if stored["scaler"] and trainer.accelerator.scaler:
            trainer.accelerator.scaler.load_state_dict(stored["scaler"])
        self._load_progress(own)
        vars(trainer).update(own["counters"])
        trainer._tr_loss = trainer._tr_loss.to(trainer.args.device)
        for key, each in self._stateful_callbacks().items():
            for name, value in own["callbacks"].get(key, {}).items():
                setattr(each, name, value)
        for key in own["lasting_loaders"]:
            iter(trainer.get_eval_dataloader(None if key == "eval" else key).base_dataloader)

    def _move_on(self, loader: Any, own: dict[str, Any]) -> int:
        """Returns how many of the epoch's batches the Trainer is to count as done."""
        trainer, state, saved = self._trainer, self._trainer.state, own["data"]
        per_step = trainer.args.gradient_accumulation_steps
        has_ended = saved["has_ended"] or own["stops_epoch"]
        if trainer.args.ignore_data_skip and not has_ended:
            say("ignore_data_skip is set, so the epoch starts again from its first batch")
        else:
            for each in (loader, _inner_batch_sampler(loader)):
                if hasattr(each, "set_epoch"):
                    each.set_epoch(self._epoch)
            (self._batches,) = self._data.take_up(
                [self._source], saved, self._run.is_resized, per_step
            )
            if self._fetches_ahead:
                # With the generators as they were at the time.
                rest = self._data.taken_up[0]
                self._data.taken_up[0] = itertools.chain(list(itertools.islice(rest, 1)), rest)
        whole = self._steps_per_epoch * per_step
        if trainer.args.max_steps < 0 and self._steps_per_epoch != own["steps_per_epoch"]:
            self._rescale((whole if has_ended else self._batches) // per_step)
        control = trainer.control
        control.should_training_stop = own["stops_early"] or state.global_step >= state.max_steps
        control.should_epoch_stop = own["stops_epoch"]
        return int(whole if has_ended or control.should_training_stop else self._batches)

    def _rescale(self, steps_in_this_epoch: int) -> None:
        """A run of so many epochs has another number of steps now, and its schedule too."""
        trainer, scheduler = self._trainer, self._trainer.lr_scheduler
        step = self._epoch * self._steps_per_epoch + steps_in_this_epoch
        shift, trainer.state.global_step = step - trainer.state.global_step, step
        trainer._globalstep_last_logged += shift
        trainer._initial_global_step += shift
        if trainer._created_lr_scheduler and hasattr(scheduler, "lr_lambdas"):
            scheduler.last_epoch = step
            groups = zip(trainer.optimizer.param_groups, scheduler.base_lrs, scheduler.lr_lambdas)
            for group, base, factor in groups:
                group["lr"] = base * factor(step)
            scheduler._last_lr = [group["lr"] for group in trainer.optimizer.param_groups]

    def _end_step(self, original: Method, *arguments: Any, **options: Any) -> Any:
        """The Trainer calls it after each step, and again at an epoch's end."""
        result, trainer = original(*arguments, **options), self._trainer
        if trainer.state.global_step != self._last_step:
            self._last_step = trainer.state.global_step
            self._batches += trainer.args.gradient_accumulation_steps
            self._run.commit([trainer.optimizer], self._collect)
        return result

    def _stateful_callbacks(self) -> dict[tuple[str, int], Any]:
        found: dict[tuple[str, int], Any] = {}
        for each in self._trainer.callback_handler.callbacks:
            if "ExportableState" in (kind.__name__ for kind in type(each).__mro__):
                name = type(each).__name__
                found[name, sum(other == name for other, _ in found)] = each
        return found

    def _collect(self, _: dict[str, Any]) -> dict[str, Any]:
        trainer, state, control = self._trainer, self._trainer.state, self._trainer.control
        callbacks = self._stateful_callbacks().items()
        evaluators = getattr(trainer, "_eval_dataloaders", {}).items()
        own = {
            "epoch": self._epoch,
            "steps_per_epoch": self._steps_per_epoch,
            "data": self._data.save(self._batches >= self._length),
            "progress": {name: getattr(state, name) for name in _PROGRESS},
            "counters": {name: getattr(trainer, name) for name in _COUNTERS},
            "seconds": self._earlier_seconds + time.time() - self._began,
            "callbacks": {key: each.state().get("attributes", {}) for key, each in callbacks},
            "stops_early": control.should_training_stop and state.global_step < state.max_steps,
            "stops_epoch": control.should_epoch_stop,
            "lasting_loaders": [key for key, each in evaluators if has_lasting_processes(each)],
        }
        scaler = trainer.accelerator.scaler
        return {
            "optimizer": trainer.optimizer.state_dict(),
            "scheduler": trainer.lr_scheduler.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
            "ddprun": own,
        }

    def _finish(self, proceed: Method, given: dict[str, Any]) -> Any:
        """The closing figures count the steps of earlier attempts, so they count their time too."""
        if self._earlier_seconds:
            given["start_time"] -= self._earlier_seconds
        return proceed()


def _inner_batch_sampler(loader: Any) -> Any:
    return getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)
