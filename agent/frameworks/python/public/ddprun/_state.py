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
        self._step = self._epoch = 0
        self._is_finished = False
        self.batch = 0  # the latest batch's place in its epoch, from 0
        self._pass: weakref.ref[Generator[Any, None, None]] | None = None
        self._tracking: Tracking | None = None
        if address := os.environ.get("DDPRUN_SNAPSHOT_SOCKET"):
            from . import _tracking

            self._tracking = _tracking.Tracking(address, objects)
            self._step, self._epoch = self._tracking.step, self._tracking.epoch

    @property
    def step(self) -> int:
        """Commits so far."""
        if self._tracking:
            self._tracking.note_read()
        return self._step

    @step.setter
    def step(self, value: int) -> None:
        self._step = value

    @property
    def epoch(self) -> int:
        """Passes of `batches` that have ended."""
        if self._tracking:
            self._tracking.note_read()
        return self._epoch

    @epoch.setter
    def epoch(self, value: int) -> None:
        self._epoch = value

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """What is left of this epoch. When it ends or is left, `epoch` grows by one."""
        self._end_pass()
        batches = self._each_of(loader)
        self._pass = weakref.ref(batches)
        return batches

    def _end_pass(self) -> None:
        if self._pass and (earlier := self._pass()):
            earlier.close()

    def _each_of(self, loader: Iterable[Batch]) -> Generator[Batch, None, None]:
        tracking = self._tracking
        numbered = tracking.batches(loader, lambda: self._epoch) if tracking else enumerate(loader)
        try:
            for self.batch, batch in numbered:  # noqa: B020
                yield batch
        finally:
            del numbered
            self._epoch += 1

    def commit(self) -> None:
        """Ends a step: `step` grows by one, and a snapshot is taken if one is due."""
        if self._is_finished:
            raise RuntimeError("state.commit() came after state.finish(), which must come last")
        self._step += 1
        if self._tracking:
            self._tracking.commit(self._step, self._epoch)

    def finish(self) -> None:
        """Ends training, just below the loop: takes a last snapshot, and waits until it is kept."""
        self._end_pass()
        if self._tracking and not self._is_finished:
            self._tracking.finish(self._step, self._epoch)
        self._is_finished = True
