"""Tells how far a PyTorch worker has come in its collectives.

Everything that it reads is private to PyTorch, and may be missing. It never imports PyTorch.
"""

from __future__ import annotations

import sys

from .describe import frames_of, valid_in_json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

    Entry = dict[str, Any]

_C10D = "torch.distributed.distributed_c10d"
_MOST_FRAMES = 8
_INNERMOST_FRAMES = 2
_RECENT = 8
_SAME_SIZE_EVERYWHERE = ("all_reduce", "broadcast", "reduce", "_all_gather_base")
_INITIALISING = "init_process_group"
# Functions that a rank can be in without waiting for any other.
_LOCAL = ("get_", "is_", "destroy_", "<module>")
_UNNUMBERED = ("send", "recv", "send_object_list", "recv_object_list", "new_group")
_TYPE_NAMES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Int": "int32",
    "Long": "int64",
    "Byte": "uint8",
}


class _Group:
    """One back end of a process group. It keeps no reference that would keep the group alive."""

    def __init__(self, name: str, ranks: list[int], backend: Any, kind: str) -> None:
        self.name = name
        self.first_rank = min(ranks)
        self.size = len(ranks)
        self.on_gpu = kind == "nccl"
        # Gloo's sends and receives count too.
        self.count: int = backend._get_sequence_number_for_group()


def _groups() -> list[_Group]:
    c10d = sys.modules.get(_C10D)
    found = []
    for group, name in list(getattr(c10d, "_pg_names", {}).items()):
        try:
            ranks = list(c10d._pg_group_ranks[group])  # type: ignore[union-attr]
            found += [_Group(str(name), ranks, *each) for each in _backends(group)]
        except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
            continue
    return found


def _backends(group: Any) -> list[tuple[Any, str]]:
    devices = getattr(group, "_device_types", None)
    backends = [group] if devices is None else [group._get_backend(each) for each in devices]
    by_kind = {
        "nccl" if "nccl" in type(backend).__name__.lower() else "gloo": backend
        for backend in backends
    }
    return [(backend, kind) for kind, backend in by_kind.items()]


def _recorder(on_gpu: bool) -> Callable[..., bytes] | None:
    module = sys.modules.get("torch._C._distributed_c10d")
    return getattr(module, "_dump_nccl_trace_json" if on_gpu else "_dump_fr_trace_json", None)


def _dump(on_gpu: bool, in_full: bool) -> Entry:
    """The flight recorder's counters take a tenth of a millisecond; all of it takes sixty."""
    import json

    recorder = _recorder(on_gpu)
    dump: Entry = json.loads(recorder(includeCollectives=in_full)) if recorder else {}
    return dump


def _call(frames: list[FrameType]) -> str:
    for frame in frames:
        name = frame.f_code.co_name
        if frame.f_globals.get("__name__") == _C10D and not name.startswith("_"):
            return "" if name.startswith(_LOCAL) else name
    return ""


class Pulse:
    """Answers the agent's frequent polls."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._moves = 0
        self._place: object = None
        self._counts: list[int] = []
        self._statuses: list[tuple[str, str]] = []

    def take(self) -> dict[str, object]:
        call = _call(frames_of(self._thread))
        groups = _groups()
        if not groups and not call:
            return {}
        counts = [group.count for group in groups]
        # A group's first collective adds to a table that the recorder reads without its lock.
        is_settled = [bool(count) for count in counts] == [bool(count) for count in self._counts]
        statuses = _statuses(groups) if is_settled else []
        # A call can wait, or work for long, before it raises any count.
        place = (counts, call)
        if place != self._place or (statuses != self._statuses and self._statuses):
            self._moves += 1
        self._place, self._counts, self._statuses = place, counts, statuses

        is_waiting = bool(call) or any(entered != done for entered, done in statuses)
        pulse: dict[str, object] = {
            "moves": self._moves,
            "may_be_waiting": is_waiting or not statuses,
        }
        if statuses:
            pulse["is_waiting"] = is_waiting
        return pulse


def _statuses(groups: list[_Group]) -> list[tuple[str, str]]:
    return [
        (status["last_enqueued_collective"], status["last_completed_collective"])
        for on_gpu in sorted({group.on_gpu for group in groups if group.count})
        for status in _dump(on_gpu, in_full=False).get("pg_status", {}).values()
    ]


def position(thread: int, with_stack: bool = True) -> dict[str, object]:
    frames = frames_of(thread)
    call = _call(frames)
    groups = _groups()
    recorded = {kind: _entries(kind) for kind in {group.on_gpu for group in groups}}
    is_in_backward = any(frame.f_code.co_name == "backward" for frame in frames)

    accounts = []
    for group in groups:
        if recorded[group.on_gpu]:
            entries = recorded[group.on_gpu].get(group.name, [])
            if any(entry["is_p2p"] and _is_unfinished(entry) for entry in entries):
                call = call or "send or recv"
            # Gloo's own count is too high by its sends, and is needed only for what is forgotten.
            is_whole = any(
                each[0].get("record_id") == 0 for each in recorded[group.on_gpu].values()
            )
            progress = _recorded_progress(entries, 0 if is_whole else group.count)
        else:
            may_wait = (group.on_gpu or bool(call) or is_in_backward) and call not in _UNNUMBERED
            progress = {"entered": group.count, "unfinished": group.count if may_wait else 0}
            progress["is_guess"] = True
        identity = {"name": group.name, "first_rank": group.first_rank, "size": group.size}
        # A group with both back ends has two separate counts.
        if not group.on_gpu and True in recorded:
            identity["name"] = f"{group.name} (gloo)"
        accounts.append({**identity, "on_gpu": group.on_gpu, **progress})
    return {
        "call": call,
        "is_initialising": call == _INITIALISING,
        "groups": accounts,
        "stack": _stack(frames) if with_stack else [],
    }


def _entries(on_gpu: bool) -> dict[str, list[Entry]]:
    """By group. Empty if the recorder is missing or switched off."""
    by_group: dict[str, list[Entry]] = {}
    for entry in _dump(on_gpu, in_full=True).get("entries", []):
        if entry.keys() >= {"process_group", "collective_seq_id", "retired", "is_p2p"}:
            entries = by_group.setdefault(entry["process_group"][0], [])
            # A group that was destroyed may have passed its name on.
            if entries and entries[-1].get("pg_id") != entry.get("pg_id"):
                entries.clear()
            entries.append(entry)
    return by_group


def _is_unfinished(entry: Entry) -> bool:
    return not entry["retired"] and entry.get("state") != "completed"


def _recorded_progress(entries: list[Entry], count_if_none: int) -> dict[str, object]:
    # The parts of a coalesced collective share its number.
    numbered = {entry["collective_seq_id"]: entry for entry in entries if not entry["is_p2p"]}
    entered = max(numbered, default=count_if_none)
    unfinished = min((n for n, entry in numbered.items() if _is_unfinished(entry)), default=0)
    last = unfinished or entered
    recent = [_collective(numbered[n]) for n in range(last - _RECENT, last + 1) if n in numbered]
    return {"entered": entered, "unfinished": unfinished, "recent": recent}


def _collective(entry: Entry) -> dict[str, object]:
    name = entry.get("profiling_name", "collective").split(":")[-1]
    size = ""
    if name in _SAME_SIZE_EVERYWHERE and entry.get("input_sizes") and entry.get("input_dtypes"):
        count = 1
        for length in entry["input_sizes"][0]:
            count *= length
        kind = entry["input_dtypes"][0]
        size = f"{count} x {_TYPE_NAMES.get(kind, kind.lower())}"
    name = "barrier" if "barrier" in name else name.lstrip("_")
    return {"number": entry["collective_seq_id"], "name": name, "size": size}


def _stack(frames: list[FrameType]) -> list[str]:
    """The program's own frames say more than a library's, of which only the last are kept."""

    def is_library(frame: FrameType) -> bool:
        path = frame.f_code.co_filename
        return "-packages/" in path or "/lib/python3" in path or path.startswith("<frozen")

    outer, inner = frames[:-_INNERMOST_FRAMES], frames[-_INNERMOST_FRAMES:]
    own = [frame for frame in outer if not is_library(frame)] or outer
    lines = [
        f'File "{frame.f_code.co_filename}", line {frame.f_lineno}, in {frame.f_code.co_name}'
        for frame in (own + inner)[-_MOST_FRAMES:]
    ]
    return [valid_in_json(line) for line in lines]
