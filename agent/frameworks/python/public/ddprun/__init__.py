"""What a training script can tell ddprun. Without the launcher, these calls do nothing."""

from __future__ import annotations

import contextlib
import math
import re
import time
from collections.abc import Iterator

from ._state import State

__all__ = ["State", "phase"]

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}

# The hook reads these two: each open phase's name and deadline, and when one last ended.
_open: list[tuple[str, float]] = []
_ended_at = -math.inf


def _seconds(timeout: float | str | None) -> float:
    if timeout is None:
        return math.inf
    found = re.fullmatch(r"\s*(\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*([smhd]?)\s*", str(timeout))
    if not found or float(found[1]) == 0:
        raise ValueError(
            f'a phase\'s timeout is seconds, or like "90s", "10m" or "2h": {timeout!r}'
        )
    return float(found[1]) * _UNITS[found[2]]


@contextlib.contextmanager
def phase(name: str, timeout: float | str | None = None) -> Iterator[None]:
    """Marks work that is slow on purpose, such as an evaluation that other ranks wait for.

    It does not count as a stall until `timeout` has passed; without one, never.
    """
    global _ended_at
    entry = (str(name), time.monotonic() + _seconds(timeout))
    _open.append(entry)
    try:
        yield
    finally:
        _ended_at = time.monotonic()
        _open.remove(entry)
