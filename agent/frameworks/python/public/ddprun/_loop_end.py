"""A stop waits for the next commit, which will not come once the loop has ended."""

from __future__ import annotations

import threading
import time

from ._loops import Commit, Place
from ._snapshots import Snapshots


class LoopEnd:
    """Tells the agent of that end.

    Its thread outlives the program, so it must hold none of the program's objects. They lead to its
    globals, which Python would then not finalize: a file left open would lose its last lines.
    """

    def __init__(self, snapshots: Snapshots, creation: list[Place]) -> None:
        self._snapshots, self._creation = snapshots, creation
        self.last_commit: tuple[int, list[Place]] | None = None  # its thread and stack

    def note_commit(self, stack: list[Place]) -> None:
        is_first, self.last_commit = not self.last_commit, (threading.get_ident(), stack)
        if is_first:
            threading.Thread(target=self._watch, name="ddprun-stop", daemon=True).start()

    def _watch(self) -> None:
        while not self._snapshots.is_stopping:
            time.sleep(0.25)
        while self._snapshots.is_stopping and (last := self.last_commit):
            commit = Commit(last[1], self._creation)
            can_tell, looks = commit.can_tell_the_end(), 0
            # `finish` or another loop may be just ahead.
            while self.last_commit is last and self._snapshots.is_stopping:
                looks = looks + 1 if can_tell and commit.is_left_by(last[0]) else 0
                if looks > 10 and self._snapshots.leave():
                    return
                time.sleep(0.05)
