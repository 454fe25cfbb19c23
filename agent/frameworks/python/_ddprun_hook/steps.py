"""Times a program's steps, by those of its optimisers."""

from __future__ import annotations

import collections
import sys
import time

from .unobtrusive import OWN_ERRORS, hide_from_compiler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_RECENT = 16
_MOST_OPTIMISERS = 8

# By optimiser, when its latest steps ended.
_ends: dict[int, collections.deque[float]] = {}


def install(optimizers: Any, on_first_step: Callable[[], None]) -> None:
    def count(optimizer: object, *_: object) -> None:
        # A compiled step would be compiled again whenever what it reads here has changed.
        if sys.modules["torch"].compiler.is_compiling():
            return
        with OWN_ERRORS:
            if id(optimizer) not in _ends:
                if not _ends:
                    on_first_step()
                if len(_ends) == _MOST_OPTIMISERS:
                    del _ends[next(iter(_ends))]
                _ends[id(optimizer)] = collections.deque(maxlen=_RECENT)
            _ends[id(optimizer)].append(time.monotonic())

    hide_from_compiler(count)
    # Older releases cannot say whether they are compiling.
    if hasattr(getattr(sys.modules["torch"], "compiler", None), "is_compiling"):
        optimizers.register_optimizer_step_post_hook(count)


def step_time() -> float | None:
    """Of the optimiser that stepped last. A step that is overdue counts for as long as it is."""
    ends = max(
        (list(each) for each in list(_ends.values()) if len(each) > 1), default=None, key=max
    )
    if ends is None:
        return None
    return max((ends[-1] - ends[0]) / (len(ends) - 1), time.monotonic() - ends[-1])
