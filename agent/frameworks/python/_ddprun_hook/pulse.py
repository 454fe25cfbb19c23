"""Tells cheaply whether a PyTorch worker has moved, and whether it waits."""

from __future__ import annotations

import time

from . import recorder, starts
from .calls import call_in
from .describe import frames_of
from .groups import all_groups

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .cuda import Probe
    from .groups import Group

    Status = tuple[int, int, int]  # the last operation that was entered, started and completed

# A close look at a GPU's queue takes at most this share of a rank that stands still.
_MOST_OF_THE_TIME = 0.02
_SPIN_SECONDS = 0.04


class _Change:
    """Notices when a value differs from the last. None stands for one that was not read."""

    def __init__(self) -> None:
        self.value: object = None

    def __call__(self, value: object) -> bool:
        previous, self.value = self.value, value
        return previous is not None and value is not None and previous != value


class Pulse:
    """Answers the agent's frequent polls."""

    def __init__(self, thread: int) -> None:
        self.is_spinning = False  # on one instruction, as in CUDA's waits
        self.call = ""
        self._thread = thread
        self._moves = 0
        self._moved_at = 0.0
        self._probe: Probe | None = None
        self._place: object = None
        self._counts: list[int] = []
        self._statuses = _Change()
        self._queue = _Change()
        self._next_queue_look = 0.0
        self._spot: tuple[object, float, float] = (None, 0.0, 0.0)
        self._has_transfers = False

    def take(self, looks_closely: bool = False) -> dict[str, object]:
        frames = frames_of(self._thread)
        call, spot = call_in(frames), [(id(frame), frame.f_lasti) for frame in frames]
        # Frames keep the program's tensors alive.
        del frames
        self.call = call
        groups = all_groups()
        if not groups and not call:
            return {}
        has_gpus = any(group.on_gpu for group in groups)
        counts = [group.count for group in groups]
        # A group's first collective adds to a table that the recorder reads without its lock.
        is_settled = [bool(count) for count in counts] == [bool(count) for count in self._counts]
        self._counts = counts
        statuses = _statuses(groups) if is_settled else []
        # A call can wait, or work for long, before it raises any count.
        place = (counts, call, _launches() if has_gpus else 0)
        has_moved = self._statuses(statuses or None) or place != self._place
        self._place = place

        is_waiting: bool | None = bool(call) or any(
            entered != done for entered, _, done in statuses
        )
        may_be_waiting = bool(is_waiting) or not statuses
        if has_gpus:
            from . import cuda

            # Sends and replays hide from the counters, so equal ones prove nothing.
            may_be_waiting = True
            self._watch_for_spinning(spot)
            device = cuda.busy_device()
            is_waiting = self._waits_on_gpu(call, groups, statuses, device is not None)
            if has_moved:
                self._queue(None)
            elif device is not None or self._queue.value or _launches():
                has_moved = self._has_queue_moved(groups, looks_closely)
            if has_moved or device is None or self._queue.value:
                self._probe = None
            elif self._probe is None or not self._probe.is_ahead():
                self._probe = cuda.Probe(device)
        if has_moved:
            self._moves, self._moved_at = self._moves + 1, time.monotonic()
        pulse: dict[str, object] = {"moves": self._moves, "may_be_waiting": may_be_waiting}
        pulse["collectives"] = max(counts, default=0)
        if statuses and is_waiting is not None:
            pulse["is_waiting"] = is_waiting
        return pulse

    def is_gpu_stuck(self) -> bool:
        """Whether its queue has not drained for most of the time that it has stood still."""
        now = time.monotonic()
        if self._probe is None or now - self._probe.made_at < max(1, (now - self._moved_at) / 2):
            return False
        return self._probe.is_ahead()

    def _watch_for_spinning(self, here: object) -> None:
        spot, seen_at, used = self._spot
        now = time.monotonic()
        if now - seen_at >= _SPIN_SECONDS:
            self._spot = (here, now, time.clock_gettime(time.pthread_getcpuclockid(self._thread)))
            self.is_spinning = here == spot and self._spot[2] > used

    def _waits_on_gpu(
        self, call: str, groups: list[Group], statuses: list[Status], is_busy: bool
    ) -> bool | None:
        """None in a pipeline or a loop of replays, where waits cannot be compared."""
        watched = list(starts.groups.values())
        most_collectives = max(group.count for group in all_groups() or groups)
        if any(each.has_transfers for each in watched) or (
            any(each.is_recorded for each in watched)
            and any(entered > most_collectives for entered, _, _ in statuses)
        ):
            self._has_transfers = True
        if self._has_transfers or _launches():
            return None
        if not is_busy:
            return bool(call)
        # A GPU that is itself slow has not reached the collective that its host has entered.
        if newest := [each.newest for each in watched if each.newest is not None]:
            return not any(mark.is_ahead() for mark in newest)
        if any(each.is_recorded for each in watched):
            return any(started > done for _, started, done in statuses)
        return bool(call) or any(entered != done for entered, _, done in statuses)

    def _has_queue_moved(self, groups: list[Group], at_any_cost: bool) -> bool:
        """A GPU can work through a long queue while its host stands still."""
        from . import graphs

        replays = graphs.unfinished_replays()
        began = time.monotonic()
        if began < self._next_queue_look and not at_any_cost:
            return False
        queue: list[object] = [(each, each.running_since) for each in replays[:1]]
        for name in sorted({group.recorder for group in groups if group.on_gpu}):
            queue += [
                (each.entry.get("record_id"), each.is_queued)
                for each in recorder.Record(name).operations
                if each.is_unfinished
            ]
        self._next_queue_look = began + (time.monotonic() - began) / _MOST_OF_THE_TIME
        return self._queue(queue) or any(each.is_in_time() for each in replays[:1])


def _launches() -> int:
    from . import graphs

    return graphs.launches


def _statuses(groups: list[Group]) -> list[Status]:
    return [
        (
            int(status["last_enqueued_collective"]),
            int(status.get("last_started_collective", -1)),
            int(status["last_completed_collective"]),
        )
        for name in sorted({group.recorder for group in groups if group.count or group.on_gpu})
        for status in recorder.dump(name, in_full=False).get("pg_status", {}).values()
    ]
