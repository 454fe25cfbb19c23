"""Connects pdb to a terminal that the agent lends, wherever the user is."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import signal
import socket
import sys
import termios
import threading
import traceback

from . import Harmless, frame_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any

_HEADER_BYTES = 8
_STREAMS = (0, 1, 2)

# One thread of a process is debugged at a time.
_turn = threading.RLock()
_current: Session | None = None


class Session:
    """Lasts from a stop until `continue`. While the program is stepped through, its output goes to
    the same terminal as the debugger's, and so keeps its order."""

    def __init__(self, agent: str, rank: int, frame: FrameType, is_post_mortem: bool) -> None:
        self._is_main = threading.current_thread() is threading.main_thread()
        self._undo = contextlib.ExitStack()
        self._socket = self._undo.enter_context(socket.socket(socket.AF_UNIX))
        self._socket.settimeout(None)
        self._socket.connect("\0" + agent[1:])
        _flush()
        request = {
            "rank": rank,
            "pid": os.getpid(),
            "place": ascii(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")[1:-1],
            "is_post_mortem": is_post_mortem,
            "takes_interrupt": self._is_main,
            "framework_timeout": _group_timeout(),
        }
        self._socket.sendall(frame_of("breakpoint", json.dumps(request)))

    def await_terminal(self) -> bool:
        """False if nobody came."""
        path = ""
        with contextlib.suppress(OSError, ValueError), self._socket.makefile("rb") as answers:
            size = int.from_bytes(answers.read(_HEADER_BYTES)[4:], "big")
            path = json.loads(answers.read(size))["body"]["path"]
        if path:
            self._take_streams(os.open(path, os.O_RDWR | os.O_NOCTTY))
        return bool(path)

    def _take_streams(self, terminal: int) -> None:
        for stream in _STREAMS:
            saved = os.dup(stream)
            self._undo.callback(os.close, saved)
            self._undo.callback(os.dup2, saved, stream)
            os.dup2(terminal, stream)
        os.close(terminal)
        self._undo.callback(_flush)
        # The program's own handler would take Ctrl-C for a request to save and exit.
        if self._is_main and (handler := signal.signal(signal.SIGINT, signal.default_int_handler)):
            self._undo.callback(signal.signal, signal.SIGINT, handler)

    def close(self) -> None:
        self._undo.close()


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with Harmless():
            stream.flush()  # type: ignore[union-attr]


def _group_timeout() -> int | None:
    """In microseconds. A wait that has begun cannot be given more time."""
    with Harmless():
        from .groups import all_backends

        backends = [backend for group, backend in all_backends() if len(group.ranks) > 1]
        return min(int(each.options._timeout.total_seconds() * 1e6) for each in backends)
    return None


def _has_piped_commands() -> bool:
    with Harmless():
        waiting = fcntl.ioctl(0, termios.FIONREAD, bytes(4))
        return not os.isatty(0) and any(waiting)
    return False


def _interact(interaction: Any, debugger: Any, *arguments: Any) -> None:
    """Line editing needs Python's own streams, which a logger may have wrapped."""
    streams = sys.stdin, sys.stdout, sys.stderr, debugger.stdout
    # multiprocessing closes Python's own stdin in its children.
    with open(0, closefd=False) as keyboard:
        sys.stdin, sys.stdout, sys.stderr = keyboard, sys.__stdout__, sys.__stderr__
        debugger.stdout = sys.stdout
        try:
            interaction(debugger, *arguments)
        finally:
            sys.stdin, sys.stdout, sys.stderr, debugger.stdout = streams


def _end_session() -> None:
    global _current
    if _current is not None:
        _current.close()
    _current = None


def _leave_parents_session() -> None:
    global _turn
    _turn = threading.RLock()
    with Harmless():
        _end_session()


def _ends_thread(frame: FrameType) -> bool:
    return frame.f_back is None and "__return__" in frame.f_locals


def install(pdb: Any, agent: str, rank: int) -> None:
    """Every way into pdb passes through `interaction`, torch.distributed.breakpoint's too."""
    interaction, set_continue = pdb.Pdb.interaction, pdb.Pdb.set_continue
    is_scripted = False

    def interact(self: Any, frame: FrameType | None, *rest: Any) -> None:
        global _current
        nonlocal is_scripted
        is_scripted = is_scripted or _has_piped_commands()
        # A remote debugger brings streams of its own.
        if is_scripted or not self.use_rawinput:
            interaction(self, frame, *rest)
            return
        with _turn:
            self.nosigint, self.ddprun_continues = True, False
            if _current is None:
                _current = Session(agent, rank, frame or sys._getframe(1), is_post_mortem=False)
                if not _current.await_terminal():
                    _end_session()
                    self.set_continue()
                    return
            try:
                _interact(interaction, self, frame, *rest)
            finally:
                is_over = self.ddprun_continues or getattr(self, "quitting", False)
                if is_over or frame is None or _ends_thread(frame):
                    _end_session()

    def note_continue(self: Any) -> None:
        self.ddprun_continues = True
        set_continue(self)

    pdb.Pdb.interaction, pdb.Pdb.set_continue = interact, note_continue
    os.register_at_fork(
        before=lambda: _flush() if _current else None, after_in_child=_leave_parents_session
    )


def offer_post_mortem(agent: str, rank: int, trace: TracebackType) -> Session:
    frames = [frame for frame, _ in traceback.walk_tb(trace)]
    return Session(agent, rank, frames[-1], is_post_mortem=True)


def post_mortem(session: Session, error: BaseException) -> None:
    """Waits for the verdict, and opens the debugger if that names this rank."""
    global _current
    with _turn, contextlib.closing(session):
        if session.await_terminal():
            import pdb

            _current = session
            traceback.print_exception(type(error), error, error.__traceback__, file=sys.__stderr__)
            pdb.post_mortem(error.__traceback__)
