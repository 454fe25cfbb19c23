"""What the script's source tells of its trainings."""

from __future__ import annotations

import linecache
import os
import re
import sys
import sysconfig
import traceback
from types import ModuleType
from typing import NamedTuple

from ._state import State

_MAKES_STATE = re.compile(
    r"^[^#\n]*\bddprun\.State\(|^\s*from ddprun import [^#\n]*\bState\b", re.M
)


class Call(NamedTuple):
    """A line, named so that edits elsewhere in its file change nothing."""

    text: str
    repeat: int  # of equal lines before it


def _lines_of(path: str) -> list[str]:
    return [each.strip() for each in linecache.getlines(path)]


def _script_frames() -> list[traceback.FrameSummary]:
    here = os.path.dirname(__file__)
    others = (sysconfig.get_path("stdlib") + os.sep, here + os.sep, "<")
    folders = {"site-packages", "dist-packages", "_ddprun_hook"}
    return [
        each
        for each in traceback.extract_stack()
        if not each.filename.startswith(others) and folders.isdisjoint(each.filename.split(os.sep))
    ]


class Callers:
    """The script's lines that have led here, from the outermost."""

    def __init__(self) -> None:
        self._files: list[list[str]] = []
        self.calls: list[Call] = []
        for frame in _script_frames():
            lines = _lines_of(frame.filename)
            if above := lines[: frame.lineno]:
                self._files.append(lines)
                self.calls.append(Call(above[-1], above.count(above[-1]) - 1))

    def bypassed(self, earlier: list[Call]) -> str | None:
        """A line of `earlier` that the script still has, but did not take this time."""
        for lines, ours, theirs in zip(self._files, self.calls, earlier):
            if ours != theirs:
                return theirs.text if lines.count(theirs.text) > theirs.repeat else None
        return None


def uses_state() -> bool:
    """A rank has one connection, and a State that the script makes later must find it free."""
    package = sys.modules[__package__]
    for name, module in list(sys.modules.items()):
        if type(module) is not ModuleType or name.partition(".")[0] == __package__:
            continue
        names = vars(module)
        if name == "__main__" or names.get("ddprun") is package or names.get("State") is State:
            if _MAKES_STATE.search("".join(linecache.getlines(names.get("__file__") or ""))):
                return True
    return False
