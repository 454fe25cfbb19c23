"""Takes and restores a rank's snapshots, of whatever tree of state it is given."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from . import _restoring, _sigterm
from ._copying import Copying
from ._layout import Layout
from ._link import BASE, HOLD, INTERVAL, RELEASED, STEP, STOP, Link

# Of training time. The rest of 2 % is for what the work in the background takes from it.
_BUDGET = 0.015


class Snapshots:
    """The constructor waits until the job's nodes have agreed on a snapshot to resume from."""

    def __init__(self, address: str) -> None:
        self.rank, self.world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._link = Link(address)
        start, self._page = self._link.greet(rank=self.rank, origin=_origin())
        if start["refusal"]:
            raise RuntimeError(f"ddprun.State: {start['refusal']}")
        # Both are of the snapshot to resume from; the step is None if there is none.
        self.step: int | None = start["step"]
        self.earlier_world_size: int = start["world_size"]
        if start["defers_sigterm"]:
            _sigterm.defer(self._page)
        self._finishing: threading.Thread | None = None
        self._costs: collections.deque[float] = collections.deque(maxlen=3)
        self._mark = (self.step or 0, time.perf_counter())  # from which steps are timed
        self._has_committed = False
        self._is_owed = False
        self._is_finishing = False
        # Of what the rank has done, by which the agents tell whether ranks commit alike.
        self.counts: list[int] = []

    def restore(self, live: object, in_place: Collection[str] = ()) -> Any:
        """The stored tree. `live` is the same tree as the program has it now.

        Parameters under the keys `in_place` are written straight into the live ones.
        """
        count = self.earlier_world_size
        middle = (self.rank + 0.5) * count / self.world_size - 0.5
        ranks = sorted(
            range(count), key=lambda each: (each != self.rank % count, abs(each - middle))
        )
        try:
            return _restoring.restore(self._read, ranks, live, in_place)
        except _restoring.Misfit as error:
            self.refuse(str(error))

    def _read(self, rank: int) -> _restoring.Piece:
        if parts := self._link.borrow("read", rank=rank):
            return [(buffer.memory, size) for buffer, size in parts]
        raise OSError(f"no node could deliver rank {rank}'s part of the snapshot")

    def refuse(self, why: str) -> NoReturn:
        """Ends the job, whatever restarts it has left. The agent's verdict tells why."""
        self._link.tell("refuse", why=why)
        self._wait_for_release()
        raise RuntimeError(f"cannot resume from the snapshot of step {self.step}: {why}")

    def commit(self, step: int, lay_out: Callable[[], Layout | None]) -> None:
        """Takes a snapshot if one is due. If `lay_out` gives None, the next step is tried."""
        page = self._page
        page[STEP] = step
        while page[STOP] == HOLD:
            time.sleep(0.001)
        is_last = 0 < page[STOP] <= step
        self._is_owed |= is_last or (page[STOP] == 0 and (step - page[BASE]) % page[INTERVAL] == 0)
        if self._is_owed and (is_last or page[STOP] == 0):
            self._take(step, lay_out, is_last)
        elif not self._has_committed:
            # A first step is slower than the rest.
            self._mark = (step, time.perf_counter())
        self._has_committed = True
        if is_last and not self._is_owed:
            self._wait_for_release()

    def pass_over(self, step: int) -> None:
        """That step has no state to resume from, so its snapshot is left to the next."""
        self.commit(step, lambda: None)

    def finish(self, step: int, lay_out: Callable[[], Layout | None]) -> None:
        """Takes the snapshot after the last step, and waits until the agent has it."""
        self._is_finishing = True
        self._page[STEP] = step
        self._take(step, lay_out, is_last=True)
        if self._finishing:
            self._finishing.join()
        self._link.ask("finish")

    @property
    def is_stopping(self) -> bool:
        return self._page[STOP] not in (0, RELEASED)

    def leave(self) -> bool:
        """Lets a stop go on without this rank, unless it is finishing. For any thread."""
        if not self._is_finishing:
            with contextlib.suppress(OSError):
                self._link.tell("leave")
        return not self._is_finishing

    def close(self) -> None:
        """No step will follow, so a stop need not wait for one."""
        if self._finishing:
            self._finishing.join()
        self._link.close()

    def _wait_for_release(self) -> None:
        while self._page[STOP] != RELEASED:
            time.sleep(0.002)
        # The signal is on its way, and no further step should begin before it.
        time.sleep(0.05)

    def _take(self, step: int, lay_out: Callable[[], Layout | None], is_last: bool) -> None:
        if self._finishing:
            if self._finishing.is_alive() and not is_last:
                self._is_owed = False
                return
            self._finishing.join()
        began = time.perf_counter()
        step_time = (began - self._mark[1]) / max(step - self._mark[0], 1)
        layout = lay_out()
        cost = time.perf_counter() - began
        if layout is None:
            return
        self._is_owed = False
        loan = self._link.borrow(
            "reserve", step=step, sizes=layout.sizes, counts=self.counts, is_last=self._is_finishing
        )
        buffers = [each for each, _ in loan]
        if not buffers:
            return
        for part in {each.part for each in layout.copies if each.tensor.is_cuda}:
            buffers[part].pin()
        # Mapping and pinning are left out of the cost, since buffers are used again.
        began = time.perf_counter()
        copying = Copying(layout, buffers)
        self._mark = (step, time.perf_counter())
        self._finishing = threading.Thread(
            target=self._finish,
            args=(copying, cost + self._mark[1] - began, step_time),
            name="ddprun-snapshot",
        )
        self._finishing.start()

    def _finish(self, copying: Copying, cost: float, step_time: float) -> None:
        if (on_gpu := copying.wait()) is None:
            return
        if name := copying.first_with_nan():
            self._link.tell("decline", why=f"{name} holds NaN")
            return
        self._costs.append(cost + on_gpu)
        interval = math.ceil(sorted(self._costs)[(len(self._costs) - 1) // 2] / _BUDGET / step_time)
        self._link.tell("commit", interval=interval, has_index=True)


def _origin() -> dict[str, object]:
    module = getattr(sys.modules["__main__"], "__spec__", None)
    return {
        "program": module.name if module else os.path.basename(sys.argv[0]),
        "arguments": [each for each in sys.argv[1:] if not each.startswith("--local")],
    }


def say(text: str) -> None:
    """Once for the job."""
    if os.environ.get("RANK") == "0":
        print(f"ddprun: {text}", file=sys.stderr, flush=True)
