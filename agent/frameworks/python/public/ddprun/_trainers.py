"""What the adapters of trainers share: which training gets the snapshots, and how it gives up."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

from . import _callers, _generators
from ._buckets import BucketOrder, _ddp_class
from ._layout import Layout, is_sharded
from ._objects import check_model
from ._patches import Patches
from ._restoring import Misfit
from ._snapshots import Snapshots, say
from ._tracking import _Opaque

_ADDRESS = "DDPRUN_SNAPSHOT_SOCKET"

_has_trained = False
_say_once = functools.cache(say)


class Unsupported(Exception):
    """A training that could not be resumed rightly, and why."""


@contextlib.contextmanager
def saving(adapter_name: str, trainer: Any, module: ModuleType) -> Iterator[None]:
    """Surrounds a call of `train` or `fit`. `module` is the one that defines the trainer."""
    global _has_trained
    run = Run(module.__name__.partition(".")[0])
    with run.patches:
        with run.guard():
            adapter = importlib.import_module(f"{__package__}.{adapter_name}")
            if adapter.is_trial(trainer):
                pass
            elif _has_trained:
                _say_once("only a script's first training gets snapshots; later ones start anew")
            elif _ADDRESS in os.environ and not _callers.uses_state():
                _has_trained = True
                adapter.Adapter(run, trainer, module)
        if run.has_given_up:
            run.patches.close()
        yield


@functools.cache
def _ban_on_collectives() -> Any:
    """Ranks decide on a snapshot each for itself, so a collective in it could hang the job."""
    base: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Ban(base):  # type: ignore[misc]
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if "c10d" in getattr(func, "namespace", ""):
                raise Unsupported(f"saving its state takes a collective ({func.__name__})")
            return func(*args, **(kwargs or {}))

    return Ban()


class Run:
    """One training's snapshots. It counts its own steps, since the agent expects no gaps."""

    def __init__(self, library: str) -> None:
        self.patches = Patches()
        self.has_given_up = False
        self.is_resized = self.is_new_rank = False
        self._library = library
        self._snapshots: Snapshots | None = None
        self._step = 0
        self._own: dict[str, Any] = {}  # of the snapshot to resume from
        self._buckets: BucketOrder | None = None

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """For work whose failure must cost the snapshots, and not the training."""
        try:
            yield
        except Unsupported as error:
            self._give_up(str(error))
        except Exception as error:
            self._give_up(f"{type(error).__name__}: {error}, with {self._release()}")

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        """Training cannot go on from a state that is restored in part."""
        try:
            yield
        except (Misfit, AttributeError, KeyError, TypeError, ValueError) as error:
            assert self._snapshots
            why = f"{type(error).__name__}: {error}, with {self._release()}"
            self._snapshots.refuse(str(error) if isinstance(error, Misfit) else why)

    def _release(self) -> str:
        return f"{self._library} {getattr(sys.modules[self._library], '__version__', '')}".strip()

    def _give_up(self, why: str) -> None:
        if not self.has_given_up and _is_first_to_give_up():
            text = f"ddprun: warning: this training gets no snapshots: {why}\n"
            print(text, end="", file=sys.stderr, flush=True)
        self.has_given_up = True
        self._close()

    def _close(self) -> None:
        snapshots, self._snapshots = self._snapshots, None
        if snapshots:
            with contextlib.suppress(OSError):
                snapshots.close()
        if self._buckets:
            self._buckets.settle()

    @property
    def is_saving(self) -> bool:
        return self._snapshots is not None

    def leave_to(self, setting: str) -> None:
        say(f"the script's own {setting} wins, so snapshots are neither used nor taken")

    def begin(self, kind: str, model: Any, world_size: int) -> dict[str, Any] | None:
        """Connects to the agent. Returns the adapter's part of the snapshot, if there is one."""
        self._kind, self._model, self._callers = kind, model, _callers.Callers()
        with self.guard():
            _check(model, world_size)
            try:
                self._snapshots = Snapshots(os.environ[_ADDRESS])
            except RuntimeError as error:
                raise Unsupported(str(error)) from None
            self.patches.callback(self._close)
            # A State that nothing foretold then does nothing, where the agent would refuse it.
            del os.environ[_ADDRESS]
        snapshots = self._snapshots
        if not snapshots or snapshots.step is None:
            return None
        self._step = snapshots.step
        self.is_resized = snapshots.earlier_world_size != snapshots.world_size
        self.is_new_rank = snapshots.rank >= snapshots.earlier_world_size
        live = model.state_dict()
        stored: dict[str, Any] = snapshots.restore({"model": live})
        with self.restoring():
            own = stored.get("ddprun", {})
            if (theirs := own.get("trainer", "ddprun.State")) != kind:
                raise Misfit(f"{theirs} wrote it, and not {kind}")
            if line := self._callers.bypassed(own["run"].value["calls"]):
                self._give_up(f"it is not resumed either, as the snapshot is that of `{line}`")
                return None
            check_model("model", model, live, stored["model"])
            self._own = own["run"].value
            return stored | {"ddprun": own["adapter"].value}

    def watch(self, wrapped: Any) -> None:
        """Call it before the first step, with the model as the trainer runs it."""
        self._wrapped = wrapped
        with self.guard():
            if self._snapshots and not self._buckets:
                self._buckets = BucketOrder([self._model], self._own.get("order"))

    def check_optimizers(self, optimizers: Iterable[Any]) -> None:
        if (ours := _kinds_of(optimizers)) != self._own["optimizers"]:
            raise Misfit(f"it is of the optimiser {self._own['optimizers']}, not of {ours}")

    def finish_restoring(self, stored: dict[str, Any], wrapped: Any) -> None:
        """Call it last, so that nothing else draws random numbers before the next step."""
        # DDP has since given every rank the buffers of rank 0.
        self._model.load_state_dict(stored["model"])
        if self._own["syncs_buffers"] is not None and (ddp := _ddp_in(wrapped)) is not None:
            ddp.require_forward_param_sync = self._own["syncs_buffers"]
        if not self.is_new_rank:
            _generators.restore(self._own["generators"])

    def commit(self, optimizers: Iterable[Any], collect: Callable[[], dict[str, Any]]) -> None:
        """Ends a step. What `collect` gives under "ddprun" stays out of users' sight on disk."""

        def lay_out() -> Layout | None:
            generators = _generators.capture()
            try:
                with self.guard():
                    return self._lay_out(list(optimizers), collect, generators)
                return None
            finally:
                # The script's hooks may have drawn numbers.
                _generators.restore(generators)

        if self._snapshots and self._buckets:
            self._step += 1
            self._buckets.settle()
            self._snapshots.commit(self._step, lay_out)

    def _lay_out(
        self, optimizers: list[Any], collect: Callable[[], dict[str, Any]], generators: bytes
    ) -> Layout:
        assert self._buckets
        with _ban_on_collectives():
            tree = collect()
        run = {
            "calls": self._callers.calls,
            "generators": generators,
            "optimizers": _kinds_of(optimizers),
            "order": self._buckets.order,
            "syncs_buffers": getattr(_ddp_in(self._wrapped), "require_forward_param_sync", None),
        }
        own = {"trainer": self._kind, "run": _Opaque(run), "adapter": _Opaque(tree["ddprun"])}
        tree |= {"model": self._model.state_dict(), "ddprun": own}
        return Layout(tree, [self._model], optimizers)


def _check(model: Any, world_size: int) -> None:
    if world_size != (ranks := int(os.environ["WORLD_SIZE"])):
        raise Unsupported(f"it runs on {world_size} of the job's {ranks} ranks")
    if any(map(is_sharded, model.parameters())):
        raise Unsupported("its model is sharded")


def _kinds_of(optimizers: Iterable[Any]) -> str:
    """An optimiser would take another's state without a word."""
    return ", ".join(type(getattr(each, "optimizer", each)).__name__ for each in optimizers)


def _ddp_in(wrapped: Any) -> Any:
    wrapped = getattr(wrapped, "_orig_mod", wrapped)
    return wrapped if isinstance(wrapped, _ddp_class()) else None


def _is_first_to_give_up() -> bool:
    """Any one rank may fail to save, and that ends the snapshots of all."""
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        store = sys.modules["torch"].distributed.distributed_c10d._get_default_store()
        return bool(store.add("ddprun/trainer/given_up", 1) == 1)
    return os.environ.get("RANK") == "0"
