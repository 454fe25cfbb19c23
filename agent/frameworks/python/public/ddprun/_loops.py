"""Finds the program's training loop in its source, from where it commits."""

from __future__ import annotations

import ast
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import NamedTuple

_SUSPENDS = 0x20 | 0x80 | 0x200  # the flags of generators and coroutines


class Place(NamedTuple):
    code: CodeType
    line: int

    def name(self) -> tuple[str, str]:
        """It stays the same if other lines are edited."""
        return self.code.co_name, linecache.getline(self.code.co_filename, self.line).strip()

    def __str__(self) -> str:
        return f"{self.code.co_filename}:{self.line}"


def stack_of(frame: FrameType | None) -> list[Place]:
    """The outermost first."""
    places = []
    while frame:
        places.append(Place(frame.f_code, frame.f_lineno or 0))
        frame = frame.f_back
    return places[::-1]


class Loop(NamedTuple):
    code: CodeType
    node: ast.For | ast.While

    def has(self, place: Place) -> bool:
        return place.code is self.code and _covers([self.node], place.line)

    def has_in_header(self, place: Place) -> bool:
        return self.has(place) and place.line < self.node.body[0].lineno


def _covers(statements: list[ast.stmt], line: int) -> bool:
    return statements[0].lineno <= line <= (statements[-1].end_lineno or 0)


def _nodes_of(code: CodeType) -> Iterator[ast.AST]:
    """Those of its whole file; none if that has no source."""
    try:
        return ast.walk(ast.parse("".join(linecache.getlines(code.co_filename))))
    except (SyntaxError, ValueError):
        return iter(())


class Commit:
    """A call of `commit`. Frames that also led to the State's creation are not the program's."""

    def __init__(self, stack: list[Place], creation: list[Place]) -> None:
        shared = next((at for at, pair in enumerate(zip(stack, creation)) if pair[0] != pair[1]), 0)
        self._stack = stack[shared:]
        self.loops = [  # around the call, the outermost first
            Loop(place.code, node)
            for place in self._stack
            for node in _nodes_of(place.code)
            if isinstance(node, (ast.For, ast.While))
            and node.lineno >= place.code.co_firstlineno
            and _covers([node], place.line)
        ]

    def is_on_the_way(self, place: Place) -> bool:
        """Whether every run comes by that place before its loop, whatever branches it takes."""
        for outer in self._stack if self.loops else ():
            if outer.code is place.code and place.line <= outer.line:
                if self.loops[0].has(place) and not self.loops[0].has_in_header(place):
                    return False
                blocks = (
                    getattr(node, field, None)
                    for node in _nodes_of(place.code)
                    for field in ("body", "orelse", "finalbody")
                )
                return all(
                    _covers(block, outer.line)
                    for block in blocks
                    if isinstance(block, list) and block and _covers(block, place.line)
                )
            if outer.code is self.loops[0].code:
                break
        return False

    def can_tell_the_end(self) -> bool:
        """Not if the loop may be off the stack for a time, or another that commits may follow."""
        if not self.loops or self.loops[0].code.co_flags & _SUSPENDS:
            return False
        code, loop = self.loops[0]
        return not any(
            isinstance(node, ast.Attribute)
            and node.attr == "commit"
            and node.lineno > (loop.end_lineno or 0)
            for node in _nodes_of(code)
        )

    def is_left_by(self, thread: int) -> bool:
        return not any(map(self.loops[0].has, stack_of(sys._current_frames().get(thread))))
