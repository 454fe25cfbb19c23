"""Random numbers that a program draws between creating its State and entering its loop.

If the generators were restored at once, those lines would draw other numbers than at first, and
shift all later ones. So they start as they did at first, and are restored where the loop begins:
at the last line on the way there that reads `state.step` or `state.epoch`. That line is only known
at the first commit, which shows where the loop is.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

from . import _generators
from ._loops import Commit, Place
from ._snapshots import say


class Prelude:
    """`record` is from the snapshot, and `restore` sets the generators as that has them."""

    def __init__(self, record: dict[str, Any], restore: Callable[[], None] | None = None) -> None:
        self.record = dict(record)
        self._is_resumed = restore is not None
        self._restore = restore
        self._thread = threading.get_ident()
        compiler = getattr(sys.modules.get("torch"), "compiler", None)
        self.is_compiling: Callable[[], bool] = getattr(compiler, "is_compiling", lambda: False)
        if "line" in record:
            _generators.restore(record["generators"])
            self._watch()
        else:
            self._restore_now()

    def _watch(self) -> None:
        self._start = _generators.capture()
        self._reads: dict[Place, bytes] = {}

    def _restore_now(self) -> None:
        restore, self._restore = self._restore, None
        if restore:
            restore()
        self._watch()

    def on_read(self, place: Place) -> None:
        if threading.get_ident() != self._thread:
            return
        if self._restore and place.name() == self.record["line"]:
            self._restore_now()
        if place not in self._reads:
            self._reads[place] = _generators.capture()

    def on_batches(self) -> None:
        """From here on the position in the data looks after the generators, and warns."""
        if self._restore:
            self._restore_now()

    def on_commit(self, find_commit: Callable[[], Commit], has_batches: bool) -> None:
        """For the first one. The source is read only if numbers were drawn."""
        problem = None
        if self._restore:
            problem = f"the loop began without the line `{self.record.pop('line')[1]}`"
            self._restore_now()
        if not all(_generators.are_alike(each, self._start) for each in self._reads.values()):
            problem = self._learn(find_commit(), has_batches) or problem
        if problem and self._is_resumed and not has_batches:
            say(
                f"warning: this resume draws other random numbers than an unbroken run: {problem}; "
                "draw them above ddprun.State, or from a generator of their own"
            )

    def _learn(self, commit: Commit, has_batches: bool) -> str | None:
        problem, at_loop = None, self._start
        if places := [each for each in self._reads if commit.is_on_the_way(each)]:
            at_loop = self._reads[places[-1]]
        if not _generators.are_alike(at_loop, self._start):
            problem = f"some were drawn between ddprun.State and {places[-1]}"
            self.record.setdefault("generators", self._start)
            self.record["line"] = places[-1].name()
        for place, generators in self._reads.items():
            is_inner = any(each.has_in_header(place) for each in commit.loops[1:])
            if is_inner and not has_batches and not _generators.are_alike(generators, at_loop):
                problem = f"some are drawn again on the way to the inner loop at {place}"
        return problem
