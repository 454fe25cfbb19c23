"""Finds a worker's exception and puts it into a message for the agent."""

from __future__ import annotations

import os
import sys
import time

from . import Harmless

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_MOST_LINES = 60
_LONGEST_LINE = 1000
_LONGEST_CHAIN = 8
_MOST_MEMBERS = 3
_MOST_ORIGIN_LINES = 8
_INTERRUPTED = 130


def is_fatal(error: BaseException, main_thread: int) -> bool:
    """Whether sys.last_value ends the program. Test runners and consoles set it too."""
    trace = error.__traceback__
    reached_top = trace is None or (
        trace.tb_frame.f_back is None
        and trace.tb_frame.f_code.co_name in ("<module>", "_run_module_as_main")
    )
    in_debugger = any(frame.f_globals.get("__name__") == "cmd" for frame in frames_of(main_thread))
    return reached_top and not in_debugger and not sys.flags.inspect and not hasattr(sys, "ps1")


def is_probe(error: BaseException) -> bool:
    """Whether a wrapper only wanted to know if this would fail, as in `python -c "import apex"`."""
    is_unheard = os.path.realpath("/proc/self/fd/2") == os.devnull
    return sys.argv[:1] == ["-c"] and (is_unheard or isinstance(error, ImportError))


def exception_in_flight(thread: int) -> BaseException | None:
    """The exception that the thread is unwinding or handling."""
    if sys.version_info >= (3, 10):
        current = sys._current_exceptions().get(thread)
        error = current[1] if isinstance(current, tuple) else current
    else:
        error = _search_heap(thread)
    return None if isinstance(error, (GeneratorExit, StopIteration)) else error


def answer(error: BaseException) -> str:
    import json

    return json.dumps({"in_flight": description(error), "caught": is_caught(error)})


def exit_call(status: object, handled: BaseException | None) -> str:
    """sys.exit(status), explained by the exception that was being handled if there was one."""
    import json

    code = (status % 256 or 1) if isinstance(status, int) else 1
    cause = description(handled or SystemExit(status))
    return json.dumps({**cause, "exit_code": code, "is_exit": True})


def joins_threads(thread: int) -> bool:
    return [frame.f_code.co_name for frame in frames_of(thread)[:1]] == ["_shutdown"]


def frames_of(thread: int) -> list[FrameType]:
    """Outermost first."""
    frames = []
    frame = sys._current_frames().get(thread)
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def valid_in_json(text: str) -> str:
    """Lone surrogates, which file names can hold, are not."""
    return text.encode("utf-8", "replace").decode()


def _search_heap(thread: int) -> BaseException | None:
    """Python 3.9 cannot be asked; the exception has got as far as a frame that is still running."""
    import gc

    depths = {id(frame): depth for depth, frame in enumerate(reversed(frames_of(thread)))}
    found = [
        (depths[id(each.__traceback__.tb_frame)], -len(_chain(each)), id(each), each)
        for each in gc.get_objects()
        if issubclass(type(each), BaseException)
        and each.__traceback__ is not None
        and id(each.__traceback__.tb_frame) in depths
    ]
    return min(found)[-1] if found else None


def is_caught(error: BaseException) -> bool:
    """Whether it has reached an `except` clause with no `raise`, and not `finally` or `with`."""
    import ast
    import linecache

    if error.__traceback__ is None:
        return True
    frame = error.__traceback__.tb_frame
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except (SyntaxError, ValueError):
        return True
    raised_at = error.__traceback__.tb_lineno
    return any(
        node.lineno <= frame.f_lineno <= (node.end_lineno or node.lineno)
        and not node.lineno <= raised_at <= (node.end_lineno or node.lineno)
        and not any(isinstance(inner, ast.Raise) for inner in ast.walk(node))
        for node in ast.walk(tree)
        if isinstance(node, ast.ExceptHandler)
    )


def _chain(error: BaseException) -> list[BaseException]:
    """The exceptions that led to this one, oldest first."""
    chain: list[BaseException] = []
    while len(chain) < _LONGEST_CHAIN and (earlier := error.__cause__ or error.__context__):
        chain.insert(0, earlier)
        error = earlier
    return chain


def _clean(text: str) -> str:
    return valid_in_json(text[:_LONGEST_LINE])


def _summary(error: BaseException) -> str:
    import traceback

    lines = traceback.format_exception_only(type(error), error)
    # A SyntaxError begins with indented lines of source.
    return _clean("".join(line for line in lines if not line.startswith(" ")).strip())


def _origins(error: BaseException, depth: int = 0) -> list[str]:
    """What a traceback shows above the error or inside it, in two lines for each."""
    import traceback

    def brief(other: BaseException, title: str) -> list[str]:
        place = "".join(traceback.format_tb(other.__traceback__)[-1:]).splitlines()[:1]
        return [f"{title}: {_summary(other).splitlines()[0]}", *place]

    def held_by(group: BaseException) -> list[str]:
        members = getattr(group, "exceptions", ())
        shown = members[:_MOST_MEMBERS] if isinstance(members, tuple) and depth < 3 else ()
        return [
            line
            for each in shown
            for line in brief(each, "which holds") + _origins(each, depth + 1)
        ]

    lines = held_by(error)
    if error.__cause__ or not error.__suppress_context__:
        chain = _chain(error)[::-1]
        for earlier in chain[:2] + chain[2:][-1:]:
            lines += brief(earlier, "caused by") + held_by(earlier)
    return lines


def _checkpoint_failure(error: Any) -> dict[str, object]:
    """torch.distributed.checkpoint gathers every rank's error, and raises them all everywhere."""
    rank = int(os.environ.get("RANK", -1))
    first = rank if rank in error.failures else min(error.failures)
    inner, stack = error.failures[first]
    lines = [*"".join(stack.format()).splitlines(), _summary(inner)]
    if first == rank:
        return {"summary": _summary(inner), "lines": [_clean(line) for line in lines]}
    return {"summary": f"rank {first}'s checkpoint failed: {_summary(inner)}", "blame": "lost_peer"}


def description(error: BaseException) -> dict[str, object]:
    import traceback

    if type(error).__name__ == "CheckpointException" and getattr(error, "failures", None):
        return _checkpoint_failure(error)
    parts = traceback.format_tb(error.__traceback__)
    parts += traceback.format_exception_only(type(error), error)
    lines = "".join(parts).splitlines()
    if len(lines) > _MOST_LINES:
        lines = lines[: _MOST_LINES // 2] + lines[-_MOST_LINES // 2 :]
    found: dict[str, object] = {
        "summary": _summary(error),
        "lines": [_clean(line) for line in lines + _origins(error)[:_MOST_ORIGIN_LINES]],
        "earlier": [_summary(earlier) for earlier in _chain(error)],
    }
    if isinstance(error, KeyboardInterrupt):
        found["exit_code"] = _INTERRUPTED
    if isinstance(error, ModuleNotFoundError):
        found["advice"] = _clean(
            f"install it for {sys.executable}, or choose another interpreter with PYTHON_EXEC"
        )
    return found


def is_only_child() -> bool:
    """Whether the parent sleeps and runs nothing else, as the shell in `python x & wait` does."""
    parent = f"/proc/{os.getppid()}/task/{os.getppid()}"
    with Harmless():
        # On a busy machine the shell may not have come to its next command yet.
        for _ in range(100):
            with open(f"{parent}/stat") as stat, open(f"{parent}/children") as children:
                if stat.read().rpartition(")")[2].split()[0] == "S":
                    return children.read().split() == [str(os.getpid())]
            time.sleep(0.002)
    return False
