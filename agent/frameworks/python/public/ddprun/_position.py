"""Where a rank is in its data, and how it gets back there."""

from __future__ import annotations

import contextlib
import copy
import datetime
import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from . import _generators, _loaders
from ._snapshots import say

_AGREEMENT_TIME = datetime.timedelta(minutes=30)

_agreements = itertools.count()  # a trainer may take up several loaders


class Position:
    """`objects` are those that the snapshot restores, of which a loader's sampler may be one."""

    def __init__(self, objects: Iterable[Any] = ()) -> None:
        self._objects = list(objects)
        self._pass: _loaders.Pass | None = None
        self._is_open = False
        self._start: dict[str, Any] = {}  # what the open pass depends on, as it began
        self._before = _generators.capture()  # as the pass before it ended
        self._pending: dict[str, Any] | None = None

    def save(self, from_first_batch: bool = False) -> dict[str, Any]:
        """With the random generators. A pass that has given out nothing counts only if asked."""
        if self._pending and "pass" in self._pending:
            return self._pending
        saved: dict[str, Any] = {"generators": _generators.capture(), "ranks": _world()[1]}
        if self._is_open and self._pass and (self._pass.count or from_first_batch):
            saved |= {"pass": self._pass.save(), "start": self._start, "before": self._before}
        if self._pass:
            saved["loader_generators"] = _generators_of(self._pass.loader)
            saved["lasting"] = self._pass.lasting_generators()
        return (self._pending or {}) | saved

    def load(self, saved: dict[str, Any]) -> None:
        """The loader's part takes effect in the next `open`."""
        self._pending = saved if saved.keys() & {"pass", "loader_generators"} else None
        # A new rank keeps its own, or two ranks would draw alike.
        if _world()[0] < saved["ranks"]:
            # The program may draw the epoch's order before it comes to `batches`.
            _generators.restore(saved.get("before", saved["generators"]))
        self._before = _generators.capture()

    def open(self, loader: Iterable[Any]) -> _loaders.Pass:
        """Like `iter(loader)`, it draws seeds at once. The pass stays open until `close`."""
        if self._pass is None or self._pass.loader is not loader:
            self._pass = _pass_over(loader, self._objects)
        current, (saved, self._pending) = self._pass, (self._pending or {}, None)
        if "pass" in saved:
            self._take_up(current, saved)
        else:
            _set_generators(loader, saved.get("loader_generators", []))
            self._begin(
                current, saved.get("lasting") if saved.get("ranks") == _world()[1] else None
            )
        self._is_open = True
        return current

    def close(self) -> None:
        self._is_open = False
        self._before = _generators.capture()
        if self._pass:
            self._pass.end()

    def _note_start(self, loader: Any) -> None:
        self._start = {
            "generators": _generators.capture(),
            "loader_generators": _generators_of(loader),
            "objects": [copy.deepcopy(each.state_dict()) for each in self._parts_of(loader)],
        }

    def _parts_of(self, loader: Any) -> list[Any]:
        parts = _loaders.parts_of(loader)[1:]
        return [each for each in self._objects if any(each is part for part in parts)]

    def _begin(self, current: _loaders.Pass, lasting: dict[int, bytes] | None = None) -> None:
        self._note_start(current.loader)
        if lasting and isinstance(current, _loaders.IndexedPass):
            current.begin(0, lasting, draws_seed=False)
        else:
            current.begin()

    def has_drawn_otherwise(self) -> bool:
        """Whether the program drew other numbers than before, on its way to the saved pass."""
        if (
            not self._pending
            or "pass" not in self._pending
            or self._pending["ranks"] != _world()[1]
        ):
            return False
        now, known = _generators.capture(), (self._before, self._pending["start"]["generators"])
        return not any(_generators.are_alike(now, each) for each in known)

    def _take_up(self, current: _loaders.Pass, saved: dict[str, Any]) -> None:
        loader, start, (rank, ranks) = current.loader, saved["start"], _world()

        def rewind() -> None:
            if rank < saved["ranks"]:
                _generators.restore(start["generators"])
            _set_generators(loader, start["loader_generators"])
            for each, state in zip(self._parts_of(loader), start["objects"]):
                each.load_state_dict(copy.deepcopy(state))

        if ranks != saved["ranks"]:
            rewind()
            self._resize(current, saved["pass"]["count"] * saved["ranks"] // ranks)
        else:
            with sys.modules[__package__].phase("resuming the loader"):
                is_restored = saved["pass"]["kind"] == type(current).__name__ and current.take_up(
                    saved["pass"], rewind
                )
                is_restored = _do_all_agree(is_restored)
            self._start = start
            if not is_restored:
                self._start_over(current)
        if rank < saved["ranks"]:
            _generators.restore(saved["generators"])

    def _resize(self, current: _loaders.Pass, count: int) -> None:
        """A DistributedSampler deals out one order, so the ranks can skip what any has had."""
        sampler = getattr(current.loader, "sampler", None)
        if (
            isinstance(current, _loaders.IndexedPass)
            and type(sampler).__name__ == "DistributedSampler"
        ):
            self._note_start(current.loader)
            current.begin(count)
        else:
            say(
                "this loader's position does not carry over to another number of ranks, so the "
                "epoch starts again from its first batch"
            )
            self._begin(current)

    def _start_over(self, current: _loaders.Pass) -> None:
        is_spent = isinstance(current.loader, Iterator)
        say(
            "warning: the loader gives other batches than before, so the epoch "
            + ("goes on with those" if is_spent else "starts again from its first batch")
            + "; seed its order by the epoch, or give it state_dict and load_state_dict"
        )
        if not is_spent:
            self._begin(current)


def _pass_over(loader: Any, objects: list[Any]) -> _loaders.Pass:
    if _loaders.is_indexed(loader):
        indexed = _loaders.IndexedPass(loader)
        indexed.may_skip = not any(each is loader.dataset for each in objects)
        return indexed
    if hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict"):
        return _loaders.StatefulPass(loader)
    return _loaders.Pass(loader)


def _world() -> tuple[int, int]:
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _own_generators(loader: Any) -> list[Any]:
    found = [getattr(each, "generator", None) for each in _loaders.parts_of(loader)]
    return [each for each in found if hasattr(each, "get_state") and hasattr(each, "manual_seed")]


def _generators_of(loader: Any) -> list[bytes]:
    return [_generators.to_bytes(each.get_state()) for each in _own_generators(loader)]


def _set_generators(loader: Any, states: list[bytes]) -> None:
    for each, state in zip(_own_generators(loader), states):
        each.set_state(_generators.to_tensor(state))


def _do_all_agree(is_restored: bool) -> bool:
    """Ranks that went on from different batches would wait for each other at the epoch's end."""
    distributed = sys.modules.get("torch.distributed")
    if not (distributed and distributed.is_available() and distributed.is_initialized()):
        return is_restored
    store = distributed.distributed_c10d._get_default_store()
    key = f"ddprun/loaders/{next(_agreements)}"
    store.add(f"{key}/lost", int(not is_restored))
    if store.add(f"{key}/done", 1) == distributed.get_world_size():
        store.set(f"{key}/ready", "")
    with contextlib.suppress(RuntimeError):
        store.wait([f"{key}/ready"], _AGREEMENT_TIME)
    return bool(store.add(f"{key}/lost", 0) == 0)
