"""What the script's own classes keep in plain attributes: counters, an annealed temperature, or an
epoch's outputs so far. No trainer saves these, and a resume without them would go wrong unseen."""

from __future__ import annotations

import collections
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from ._callers import is_scripts_class
from ._identity import digest

_CONTAINERS = (list, tuple, dict, collections.deque, collections.defaultdict, collections.Counter)
_CLOCKS = (time.time, time.monotonic)
_MOST_ITEMS, _MOST_BYTES = 4096, 1 << 24
_OF_LIGHTNING = "_metric_attributes"  # keyed by addresses

# By owner and name: the value, and whether it is still the object that training began with.
Saved = dict[tuple[str, str], tuple[Any, bool]]


def _is_tensor(value: object) -> bool:
    return type(value) is sys.modules["torch"].Tensor


def _is_numeric(value: Any) -> bool:
    if type(value).__module__ == "numpy":
        return getattr(getattr(value, "dtype", None), "kind", "O") in "biufc"
    return type(value) in (int, float) or _is_tensor(value)


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _is_data(value: Any, depth: int = 4) -> bool:
    if type(value) not in _CONTAINERS:
        return _is_numeric(value) or type(value) in (type(None), bool, str)
    if isinstance(value, dict):
        factory = getattr(value, "default_factory", None)
        if factory not in (None, list, int, float, dict) or not _is_data(list(value)):
            return False
    return depth > 0 and all(_is_data(each, depth - 1) for each in _items(value))


def _mark(value: Any, most: int = _MOST_ITEMS) -> object:
    """It changes with the value, and costs little at any size."""
    if _is_tensor(value):
        return id(value), value.is_inference() or value._version
    if type(value) in _CONTAINERS:
        items = _items(value) if len(value) <= most else ()
        return id(value), len(value), [_mark(each, most // (len(value) + 1)) for each in items]
    if type(value) in (int, float):
        return repr(value)
    if _is_numeric(value):
        return zlib.crc32(value.tobytes()) if value.nbytes <= _MOST_BYTES else digest(value)
    return id(value)


def _update(target: Any, value: Any) -> bool:
    """In place, since something else may refer to it."""
    # A hook may have restored it already.
    if target is value or type(target) is not type(value):
        return False
    if _is_tensor(target) and target.shape == value.shape and target.is_contiguous():
        with sys.modules["torch"].inference_mode(target.is_inference()):
            target.detach().copy_(value.detach())
    elif isinstance(target, (list, collections.deque, dict)):
        target.clear()
        target.update(value) if isinstance(target, dict) else target.extend(value)
    else:
        return False
    return True


class Attributes:
    """Only what has changed since the constructor is saved, so settings stay the script's.

    Flags and strings are not, as they may stand for a file or a hook that a new process lacks.
    """

    def __init__(self, owners: Mapping[str, Any]) -> None:
        self._owners = {name: each for name, each in owners.items() if is_scripts_class(type(each))}
        self._ignored = {*vars(sys.modules["torch"].nn.Module()), _OF_LIGHTNING}
        self._began = [clock() for clock in _CLOCKS]
        self._first = {key: (value, _mark(value)) for key, value in self._all()}
        self._restored: set[tuple[str, str]] = set()

    def _all(self) -> Iterator[tuple[tuple[str, str], Any]]:
        for label, owner in self._owners.items():
            unsaved = getattr(owner, "_non_persistent_buffers_set", ())
            found = vars(owner) | {name: getattr(owner, name, None) for name in unsaved}
            for name, value in found.items():
                is_kept = _is_numeric(value) or type(value) in _CONTAINERS
                if is_kept and name not in self._ignored:
                    yield (label, name), value

    def _is_a_time(self, value: object) -> bool:
        """A time limit must count from this attempt's start."""
        spans = zip(self._began, _CLOCKS)
        return type(value) is float and any(began <= value <= clock() for began, clock in spans)

    def save(self) -> Saved:
        saved: Saved = {}
        partial = set()
        for key, value in self._all():
            first, mark = self._first.get(key, (None, None))
            if (key in self._restored or _mark(value) != mark) and not self._is_a_time(value):
                if _is_data(value):
                    saved[key] = value, value is first
                elif type(value) is list:
                    partial.add(key[0])
        # Lists that grow side by side must stay as long as each other.
        return {
            key: each
            for key, each in saved.items()
            if key[0] not in partial or type(each[0]) is not list
        }

    def load(self, saved: Saved) -> None:
        for (label, name), (value, is_first) in saved.items():
            if (owner := self._owners.get(label)) is None:
                continue
            self._restored.add((label, name))
            if not (is_first and _update(getattr(owner, name, None), value)):
                setattr(owner, name, value)
