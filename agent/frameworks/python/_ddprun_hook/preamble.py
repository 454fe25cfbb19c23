"""Finds what a program has run so far that could change how its next import goes.

A seed, a logging set-up or a patched module leaves no trace that could be compared. So the source
is read, and all but a few kinds of statement count against a warm start.
"""

from __future__ import annotations

import ast
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from types import FrameType

# They only compute, or change what imports.conditions compares.
_HARMLESS_CALLS = {
    *("print", "int", "float", "str", "bool", "len", "list", "dict", "set", "tuple", "range"),
    *("min", "max", "sorted", "Path", "pathlib.Path", "time.time", "time.monotonic"),
    *("time.perf_counter", "logging.getLogger", "os.getenv", "os.getcwd", "os.getpid", "os.chdir"),
    *("os.sched_setaffinity", "sys.path.insert", "sys.path.append", "sys.path.extend"),
}
_HARMLESS_PREFIXES = ("os.path.", "os.environ.")
_HARMLESS_METHODS = (".resolve", ".absolute", ".split", ".strip", ".lower", ".format")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LIBRARY = os.path.dirname(os.__file__)


def is_package(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


def is_installed(path: str) -> bool:
    return path.startswith((_LIBRARY, "<")) or is_package(path)


def file_of(module: object) -> str:
    """Some modules act on any attribute that is asked of them."""
    try:
        return str(object.__getattribute__(module, "__dict__").get("__file__") or "")
    except AttributeError:
        return ""


def doubts(at_start: set[str]) -> list[tuple[str, str]]:
    """Modules, each with what it has done. The text completes "the program ...", up to "before"."""
    running: dict[str, list[int]] = {}
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        running.setdefault(str(frame.f_globals.get("__name__")), []).append(frame.f_lineno)
        frame = frame.f_back

    found = []
    for name, module in list(sys.modules.items()):
        file, top = file_of(module), name.partition(".")[0]
        if name != "__main__" and (name in at_start or top in (__package__, "ddprun") or not file):
            continue
        if name == "__main__" or not is_installed(file):
            if line := _first_doubtful_line(file, running.get(name, [sys.maxsize])):
                found.append((name, f"runs line {line} of {os.path.basename(file) or 'its text'}"))
        elif is_package(file) and name == top:
            found.append((name, f"imports {name}, which is not in --preload,"))
    return found


def _statements(file: str) -> list[ast.stmt] | None:
    try:
        with open(file, "rb") as source:
            return ast.parse(source.read()).body
    except (OSError, SyntaxError, ValueError):
        return None


def leading_imports(file: str) -> list[str]:
    """The packages that a script imports before it does anything else."""
    names = []
    for node in _statements(file) or []:
        if isinstance(node, ast.Import):
            names += [each.name for each in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            break
    return [name.partition(".")[0] for name in names]


def _first_doubtful_line(file: str, current_lines: list[int]) -> int | None:
    if (body := _statements(file)) is None:
        return 1
    return min((each for line in current_lines for each in _doubtful(body, line)), default=None)


def _doubtful(statements: Iterable[ast.AST], current: int) -> Iterator[int]:
    """The lines of those statements above the current line that are not known to be harmless."""
    for node in statements:
        first, last = getattr(node, "lineno", 0), getattr(node, "end_lineno", 0)
        if first > current:
            return
        is_current = last >= current
        children = list(ast.iter_child_nodes(node))
        inner = [each for each in children if isinstance(each, (ast.stmt, ast.ExceptHandler))]
        if isinstance(node, _DEFINITIONS):
            yield from _doubtful(inner if is_current else [], current)
        elif is_current or not _is_main_guard(node):
            own_parts = [each for each in children if each not in inner]
            if (inner or not is_current) and not all(map(_is_harmless, own_parts)):
                yield first
            yield from _doubtful(inner, current)


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'"


def _is_harmless(part: ast.AST) -> bool:
    for node in ast.walk(part):
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func)
            is_known = name.startswith(_HARMLESS_PREFIXES) or name.endswith(_HARMLESS_METHODS)
            if not is_known and name not in _HARMLESS_CALLS:
                return False
        elif isinstance(node, (ast.Attribute, ast.Subscript)):
            if not isinstance(node.ctx, ast.Load) and ast.unparse(node.value) != "os.environ":
                return False
    return True
