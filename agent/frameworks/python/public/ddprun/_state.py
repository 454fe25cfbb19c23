"""The three lines that make a script resume where it failed."""

from __future__ import annotations

import os
import weakref
from collections.abc import Generator, Iterable, Iterator

from ._generators import is_generator

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    from ._tracking import Tracking

    Batch = TypeVar("Batch")


class State:
    """Training state that outlasts failures: these objects, and the global random generators.

    Each is a generator, or has `state_dict` and `load_state_dict`. They are restored here and now,
    if the job has a snapshot. Every rank creates one State.
    """

    def __init__(self, **objects: Any) -> None:
        for name, each in objects.items():
            if name == "ddprun":
                raise ValueError("ddprun.State keeps that name for itself; choose another")
            has_state = hasattr(each, "state_dict") and hasattr(each, "load_state_dict")
            if not has_state and not is_generator(each):
                raise TypeError(
                    f"ddprun.State cannot save {name}: {type(each).__name__} lacks state_dict or "
                    "load_state_dict; put it in an object that has both"
                )
        self.step = 0  # commits so far
        self.epoch = 0  # passes of `batches` that have ended
        self.batch = 0  # the latest batch's place in its epoch, from 0
        self._pass: weakref.ref[Generator[Any, None, None]] | None = None
        self._tracking: Tracking | None = None
        if address := os.environ.get("DDPRUN_SNAPSHOT_SOCKET"):
            from . import _tracking

            self._tracking = _tracking.Tracking(address, objects)
            self.step, self.epoch = self._tracking.step, self._tracking.epoch

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """What is left of this epoch. When it ends or is left, `epoch` grows by one."""
        if self._pass and (earlier := self._pass()):
            earlier.close()
        batches = self._each_of(loader)
        self._pass = weakref.ref(batches)
        return batches

    def _each_of(self, loader: Iterable[Batch]) -> Generator[Batch, None, None]:
        tracking = self._tracking
        numbered = tracking.batches(loader, lambda: self.epoch) if tracking else enumerate(loader)
        try:
            for self.batch, batch in numbered:  # noqa: B020
                yield batch
        finally:
            del numbered
            self.epoch += 1

    def commit(self) -> None:
        """Ends a step: `step` grows by one, and a snapshot is taken if one is due."""
        self.step += 1
        if self._tracking:
            self._tracking.commit(self.step, self.epoch)
