"""What the script's source tells of its trainings."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import os
import re
import sys
import sysconfig
import time
import traceback
import warnings
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from ._state import State

_MAKES_STATE = re.compile(
    r"^[^#\n]*\bddprun\.State\(|^\s*from ddprun import [^#\n]*\bState\b", re.M
)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_MAPS = ("map", "starmap", "filter", "reduce")
_CALLS_ONCE = ("fire",)  # though from a loop


class Call(NamedTuple):
    """A line, named so that edits elsewhere in its file change nothing."""

    text: str
    repeat: int  # of equal lines before it


def _lines_of(path: str) -> list[str]:
    return [each.strip() for each in linecache.getlines(path)]


@functools.cache
def _is_scripts(path: str) -> bool:
    here = os.path.dirname(__file__)
    others = (sysconfig.get_path("stdlib") + os.sep, here + os.sep, "<")
    folders = {"site-packages", "dist-packages", "_ddprun_hook"}
    return not path.startswith(others) and folders.isdisjoint(path.split(os.sep))


def is_scripts_class(kind: type) -> bool:
    """Or one derived from such, as FSDP2 makes them."""
    modules = (sys.modules.get(each.__module__) for each in kind.__mro__)
    return any(_is_scripts(getattr(each, "__file__", None) or "<") for each in modules)


def _script_frames() -> list[traceback.FrameSummary]:
    return [each for each in traceback.extract_stack() if _is_scripts(each.filename)]


def _parse(path: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse("".join(linecache.getlines(path)))


def _holds(outer: CodeType, code: CodeType) -> bool:
    inner = (each for each in outer.co_consts if isinstance(each, CodeType))
    return outer == code or any(_holds(each, code) for each in inner)


def _start_time() -> float:
    with open("/proc/self/stat", "rb") as file:
        ticks = int(file.read().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def is_edited() -> bool:
    """Whether the source is no longer that of the running code, and so tells nothing."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        path = frame.f_code.co_filename
        # By the time too, since import hooks rewrite code.
        if _is_scripts(path) and os.path.exists(path) and os.path.getmtime(path) > _start_time():
            try:
                if not _holds(compile(_parse(path), path, "exec", dont_inherit=True), frame.f_code):
                    return True
            except SyntaxError:
                return True
    return False


def _names_in(node: ast.AST) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name)]


def _variables_of(node: ast.AST, line: int, values: dict[str, Any]) -> list[ast.Name] | None:
    """Those that tell one turn of a loop from the next, or None if it is no loop."""
    if isinstance(node, (ast.For, ast.AsyncFor)):
        return _names_in(node.target)
    if isinstance(node, _COMPREHENSIONS):
        return [name for each in node.generators for name in _names_in(each.target)]
    if isinstance(node, ast.While):
        return _names_in(node.test) + [
            each
            for each in _names_in(node)
            if isinstance(each.ctx, ast.Store)
            and each.lineno < line
            and isinstance(values.get(each.id), (int, str))
        ]
    return [] if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _MAPS else None


def _loops_in(frame: FrameType) -> dict[str, Any] | None:
    line, values = frame.f_lineno, frame.f_globals | dict(frame.f_locals)
    loops = [
        names
        for node in ast.walk(_parse(frame.f_code.co_filename))
        if isinstance(node, (ast.stmt, ast.expr))
        and node.lineno <= line <= (node.end_lineno or 0)
        and (names := _variables_of(node, line, values)) is not None
    ]
    return {each.id: values.get(each.id) for names in loops for each in names} if loops else None


def loop_variables() -> dict[str, Any] | None:
    """Of the loops that have led here, or None if there is none.

    A loop may be a library's, so the arguments of the script's functions within it count too.
    """
    found: dict[str, Any] | None = None
    for frame, _ in reversed(list(traceback.walk_stack(sys._getframe(1)))):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        path = frame.f_code.co_filename
        if package in (__package__, *_CALLS_ONCE) or "_ddprun_hook" in path.split(os.sep):
            continue
        is_scripts, more = _is_scripts(path), _loops_in(frame)
        if found is not None and is_scripts:
            given = inspect.getargvalues(frame)
            names = [*given.args, given.varargs, given.keywords]
            more = {name: given.locals.get(name) for name in names if name} | (more or {})
        if more is not None:
            found = found or {}
            for name, value in more.items() if is_scripts else ():
                found.setdefault(name, []).append(value)
    return found


class Callers:
    """The script's lines that have led here, from the outermost."""

    def __init__(self) -> None:
        self._files: list[list[str]] = []
        self.calls: list[Call] = []
        for frame in () if is_edited() else _script_frames():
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
