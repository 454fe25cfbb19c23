"""What the adapters of trainers share: which training gets the snapshots, and how it gives up."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

from . import _callers, _generators, _identity
from ._attributes import Attributes
from ._buckets import BucketOrder, _ddp_class
from ._layout import Layout
from ._objects import check_model
from ._patches import Patches
from ._position import _do_all_agree
from ._restoring import Misfit
from ._sharding import Sharding
from ._snapshots import Snapshots, say
from ._tracking import _Opaque

_ADDRESS = "DDPRUN_SNAPSHOT_SOCKET"

# Gives a trainer's state. It is handed the model's, so that both can refer to the same tensors.
Collect = Callable[[dict[str, Any]], dict[str, Any]]

_has_trained = False
_say_once = functools.cache(say)


class Unsupported(Exception):
    """A training that could not be resumed rightly, and why."""


class Training(NamedTuple):
    kind: str
    model: Any
    world_size: int
    ranks_per_batch: int
    may_be_sharded: bool
    callbacks: list[Any]
    about: dict[str, Any]  # its data, output folder and settings, for _identity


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
                run.look_for_loops()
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
        self._sharding: Sharding | None = None
        self._loop_variables: dict[str, Any] | None = None
        self._is_edited = False
        self._library = library
        self._snapshots: Snapshots | None = None
        self._step = 0
        self._own: dict[str, Any] = {}  # of the snapshot to resume from
        self._buckets: BucketOrder | None = None
        self._attributes: Attributes | None = None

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

    def look_for_loops(self) -> None:
        """Call it outside the trainer, whose own loops do not count."""
        self._is_edited = _callers.is_edited()
        self._loop_variables = None if self._is_edited else _callers.loop_variables()

    def leave_to(self, setting: str) -> None:
        say(f"the script's own {setting} wins, so snapshots are neither used nor taken")

    def begin(self, describe: Callable[[], Training]) -> dict[str, Any] | None:
        """Connects to the agent. Returns the adapter's part of the snapshot, if there is one."""
        with self.guard():
            self._training = training = describe()
            self._model, self._callers = training.model, _callers.Callers()
            self._sharding = sharding = Sharding(training.model, training.ranks_per_batch)
            _check(training, sharding)
            self._marks = _identity.marks_of(training.model, training.about, self._loop_variables)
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
        is_new_rank = snapshots.rank >= snapshots.earlier_world_size
        live = self._model.state_dict()
        # The model must stay as it is, until the snapshot is known to be this training's.
        stored: dict[str, Any] = snapshots.restore({"model": live})
        with self.restoring():
            own = stored.get("ddprun", {})
            if (theirs := own.get("trainer", "ddprun.State")) != training.kind:
                raise Misfit(f"{theirs} wrote it, and not {training.kind}")
            run = own["run"].value
            why = None if is_new_rank else self._why_another(run)
            if not _do_all_agree(why is None):
                why = why or "the snapshot is of another training on some ranks"
                say(f"warning: this training starts from its beginning after all: {why}")
                return None
            self.is_resized = snapshots.earlier_world_size != snapshots.world_size
            self.is_new_rank, self._own = is_new_rank, run
            check_model("model", self._model, live, stored["model"])
            if lacking := live.keys() - stored["model"].keys():
                raise Misfit(f"it is of another model, and lacks model.{min(lacking)}")
            shared = run.get("ranks_per_batch", 1)
            sharding.check(live, stored["model"], shared, self.is_resized)
            return stored | {"ddprun": own["adapter"].value}

    def _why_another(self, run: dict[str, Any]) -> str | None:
        if line := self._callers.bypassed(run["calls"]):
            return f"the snapshot is that of `{line}`"
        if self._is_edited and run.get("may_be_in_loop"):
            return "the script was edited after it began, so its trainings cannot be told apart"
        is_in_loop = self._loop_variables is not None
        if names := _identity.differences(self._marks, run.get("marks", {}), is_in_loop):
            place = "in this loop " if is_in_loop else ""
            return f"the snapshot is of a training {place}that differs in: {', '.join(names)}"
        return None

    def load_weights(self, stored: dict[str, Any]) -> None:
        """`begin` has compared the names. A model may leave frozen weights out of its state."""
        self._model.load_state_dict(stored["model"], strict=False)

    def watch(self, wrapped: Any) -> None:
        """Call it before the first step, with the model as the trainer runs it."""
        self._wrapped = wrapped
        with self.guard():
            if self._snapshots and self._sharding and not self._buckets:
                replicated = [] if self._sharding.is_used else [self._model]
                self._buckets = BucketOrder(replicated, self._own.get("order"))
                self._follow_attributes()

    def _follow_attributes(self) -> Attributes:
        if self._attributes is None:
            owners = dict(self._model.named_modules())
            for each in self._training.callbacks:
                name = f"{type(each).__name__} "
                owners[f"{name}{sum(other.startswith(name) for other in owners)}"] = each
            self._attributes = Attributes(owners)
        return self._attributes

    def check_optimizers(self, optimizers: Iterable[Any]) -> None:
        if (ours := _kinds_of(optimizers)) != self._own["optimizers"]:
            raise Misfit(f"it is of the optimiser {self._own['optimizers']}, not of {ours}")

    def finish_restoring(self, stored: dict[str, Any], wrapped: Any) -> None:
        """Call it last, so that nothing else draws random numbers before the next step."""
        # DDP has since given every rank the buffers of rank 0.
        self.load_weights(stored)
        self._follow_attributes().load(self._own.get("attributes", {}))
        # Lightning's adapter kept them in earlier snapshots.
        if (frozen := self._own.get("frozen", stored["ddprun"].get("frozen"))) is not None:
            for name, each in self._model.named_parameters():
                each.requires_grad_(name not in frozen)
        if self._own["syncs_buffers"] is not None and (ddp := _ddp_in(wrapped)) is not None:
            ddp.require_forward_param_sync = self._own["syncs_buffers"]
        if not self.is_new_rank:
            _generators.restore(self._own["generators"])

    def commit(self, optimizers: Iterable[Any], collect: Collect) -> None:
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

        # Also where this rank alone has given up.
        if self._sharding:
            self._sharding.reshard()
        if self._snapshots and self._buckets and self._attributes:
            self._step += 1
            self._buckets.settle()
            self._snapshots.commit(self._step, lay_out)

    def _lay_out(self, optimizers: list[Any], collect: Collect, generators: bytes) -> Layout:
        assert self._buckets and self._attributes
        with _ban_on_collectives():
            weights = self._model.state_dict()
            tree = collect(weights)
        parameters = self._model.named_parameters()
        run = {
            "calls": self._callers.calls,
            "marks": self._marks,
            "may_be_in_loop": self._is_edited or self._loop_variables is not None,
            "ranks_per_batch": self._training.ranks_per_batch,
            "attributes": self._attributes.save(),
            "frozen": {name for name, each in parameters if not each.requires_grad},
            "generators": generators,
            "optimizers": _kinds_of(optimizers),
            "order": self._buckets.order,
            "syncs_buffers": getattr(_ddp_in(self._wrapped), "require_forward_param_sync", None),
        }
        kind = self._training.kind
        own = {"trainer": kind, "run": _Opaque(run), "adapter": _Opaque(tree["ddprun"])}
        # The model comes first, since shards are restored on the mesh of the first like them.
        tree = {"model": weights} | tree | {"ddprun": own}
        return Layout(tree, [self._model], [getattr(each, "optim", each) for each in optimizers])


def _check(training: Training, sharding: Sharding) -> None:
    if training.world_size != (ranks := int(os.environ["WORLD_SIZE"])):
        raise Unsupported(f"it runs on {training.world_size} of the job's {ranks} ranks")
    if sharding.is_used and not training.may_be_sharded:
        raise Unsupported("its model is sharded in a way that the trainer does not know of")


def _kinds_of(optimizers: Iterable[Any]) -> str:
    """An optimiser would take another's state without a word."""
    return ", ".join(_kind_of(getattr(each, "optimizer", each)) for each in optimizers)


def _kind_of(optimizer: Any) -> str:
    name = type(optimizer).__name__
    return f"{name} of {_kind_of(optimizer.optim)}" if name == "ZeroRedundancyOptimizer" else name


def _ddp_in(wrapped: Any) -> Any:
    wrapped = getattr(wrapped, "_orig_mod", wrapped)
    return wrapped if isinstance(wrapped, _ddp_class()) else None


def _is_first_to_give_up() -> bool:
    """Any one rank may fail to save, and that ends the snapshots of all."""
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        store = sys.modules["torch"].distributed.distributed_c10d._get_default_store()
        return bool(store.add("ddprun/trainer/given_up", 1) == 1)
    return os.environ.get("RANK") == "0"
