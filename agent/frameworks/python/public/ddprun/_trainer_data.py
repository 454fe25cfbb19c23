"""Where a trainer is in its training data."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterator, Sequence
from typing import Any

from . import _loaders, _position


class _Epoch:
    """A sampler's epoch as state. Accelerate's counts on by itself when a pass reaches its end."""

    def __init__(self, part: Any) -> None:
        self._part = part

    def state_dict(self) -> dict[str, int]:
        return {"epoch": self._part.epoch}

    def load_state_dict(self, stored: dict[str, int]) -> None:
        self._part.epoch = stored["epoch"]


class _Position(_position.Position):
    batches_per_step = 1

    def _parts_of(self, loader: Any) -> list[Any]:
        parts = _loaders.parts_of(loader)[2:]
        return [_Epoch(each) for each in parts if "epoch" in getattr(each, "__dict__", ())]

    def _resize(self, current: _loaders.Pass, count: int) -> None:
        count -= count % self.batches_per_step
        kinds = {type(each).__name__ for each in _loaders.parts_of(current.loader)}
        # Accelerate deals out the batches of one order, as a DistributedSampler does its samples.
        if isinstance(current, _loaders.IndexedPass) and "SeedableRandomSampler" in kinds:
            self._note_start(current.loader)
            current.begin(count)
        else:
            super()._resize(current, count)


class Data:
    """A position for each of the loaders that a trainer draws from at once."""

    def __init__(self) -> None:
        self._positions: dict[int, _Position] = collections.defaultdict(_Position)
        self._loaders: dict[int, Any] = {}
        self._marked: list[dict[str, Any]] | None = None
        self.taken_up: dict[int, Iterator[Any]] = {}  # what `iterate` gives next

    @property
    def is_in_use(self) -> bool:
        return bool(self._loaders)

    def iterate(self, loader: Any, at: int = 0) -> Iterator[Any]:
        """In place of `iter(loader)`."""
        if at in self.taken_up:
            return self.taken_up.pop(at)
        self._loaders[at] = loader
        return self._positions[at].open(loader)

    def mark(self) -> None:
        """Call it before fetching ahead, since a resumed trainer must fetch that batch again."""
        self._marked = copy.deepcopy(self._now())

    def _now(self) -> list[dict[str, Any]]:
        return [each.save() for _, each in sorted(self._positions.items())]

    def save(self, has_ended: bool) -> dict[str, Any]:
        if not self._loaders:
            raise LookupError("the trainer does not iterate its loader as expected")
        return {"positions": self._marked or self._now(), "has_ended": has_ended}

    def take_up(
        self, loaders: Sequence[Any], saved: dict[str, Any], is_resized: bool, per_step: int
    ) -> list[int]:
        """Returns the number of batches that each loader has behind it."""
        if len(loaders) != len(saved["positions"]):
            raise ValueError(f"it is of {len(saved['positions'])} training loaders")
        counts = []
        for at, (loader, position) in enumerate(zip(loaders, saved["positions"])):
            if saved["has_ended"] and (is_resized or not _outlasts_a_pass(loader)):
                _position._set_generators(loader, position["loader_generators"])
                self.taken_up[at] = iter(())
                counts.append(position["pass"]["count"])
                continue
            self._loaders[at], own = loader, self._positions[at]
            own.batches_per_step = per_step
            own.load(position)
            self.taken_up[at] = current = own.open(loader)
            counts.append(current.count)
        return counts

    def close(self) -> None:
        """Lets the loader processes go."""
        for each in self._positions.values():
            each.close()
        self._positions.clear()
        self.taken_up.clear()


def _outlasts_a_pass(loader: Any) -> bool:
    return getattr(loader, "persistent_workers", False) or hasattr(loader, "state_dict")


class StandIn:
    """A loader in all but how it is iterated."""

    def __init__(self, loader: Any, iterate: Any) -> None:
        self._loader, self._iterate = loader, iterate

    def __iter__(self) -> Iterator[Any]:
        return self._iterate()  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return len(self._loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def has_lasting_processes(loader: Any) -> bool:
    """Such a loader draws a seed from the trainer's generator in its first pass only."""
    return getattr(loader, "_iterator", None) is not None
