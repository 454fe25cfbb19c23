"""Tells the ddprun agent how a Python worker ends, and answers its questions.

Every worker pays for this file at start-up, so it imports only built-in modules. Whatever is
needed to describe an exception or PyTorch's progress is in files that are loaded only then.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import atexit
import faulthandler
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import NoReturn

    from .progress import Pulse

_FORK_WARNING = r"This process .* is multi-threaded, use of fork"
# How often to look for an uncaught exception that another excepthook kept to itself.
_POLL_SECONDS = 1.0
_THREAD_START_SECONDS = 10.0
_STACK_SIGNAL = _signal.SIGRTMAX - 3
_HEADER_BYTES = 8


class _Exit:
    """A call of sys.exit with a failure. It keeps no frame whose variables it would keep alive."""

    def __init__(self, status: object, caller: "FrameType") -> None:
        from . import describe

        while caller.f_back is not None:
            caller = caller.f_back
        self._outermost, self._instruction = caller, caller.f_lasti
        self.handled = sys.exc_info()[1] is not None
        self.error = describe.exit_call(status, sys.exc_info()[1])

    def is_held_up(self, main_thread: int) -> bool:
        """Whether it has ended the program, and Python now waits for other threads."""
        from . import describe

        return self._outermost.f_lasti == self._instruction and describe.joins_threads(main_thread)


class _Hook:
    def __init__(self, address: str) -> None:
        self._pid = os.getpid()
        self._main_thread = _thread.get_ident()
        self._lock = _thread.RLock()
        self._has_failed = False
        self._is_ending = False
        self._pulse: Pulse | None = None
        self._position_of_failure = ""
        self._crash_fd = -1
        self._exit: _Exit | None = None
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM)
        self._socket.settimeout(_POLL_SECONDS)
        try:
            self._socket.connect("\0" + address[1:])
        except OSError:
            self._socket.close()
            raise
        self._inode = os.fstat(self._socket.fileno()).st_ino

    def introduce(self, rank: int, stack_signal: int) -> None:
        abilities = (
            f'"answers_questions": true, "tells_progress": true, "stack_signal": {stack_signal}'
        )
        self._send("hello", f'{{"rank": {rank}, {abilities}}}')
        self._previous_excepthook = sys.excepthook
        sys.excepthook = self._on_exception
        self._watch_sys_exit()
        atexit.register(self._on_exit)
        os.register_at_fork(
            before=self._before_fork,
            after_in_parent=self._after_fork,
            after_in_child=self._after_fork_in_child,
        )

    def record_crashes(self, path: str) -> None:
        if path and not faulthandler.is_enabled():
            self._crash_fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            faulthandler.enable(self._crash_fd)

    def start_answering(self) -> None:
        """A thread can answer while the main one is blocked in C, which a signal handler cannot."""
        starting = _thread.allocate_lock()
        starting.acquire()
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
        try:
            _thread.start_new_thread(self._answer_questions, (starting,))
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        # Older Pythons crash if a thread first runs after they have shut down (CPython gh-108987).
        starting.acquire(timeout=_THREAD_START_SECONDS)

    def _watch_sys_exit(self) -> None:
        """Nothing else shows which error a program had caught when it chose to exit."""
        real_exit = sys.exit

        def exit(status: "str | int | None" = None, /) -> "NoReturn":
            with _Harmless():
                if os.getpid() == self._pid and _thread.get_ident() == self._main_thread:
                    has_failed = status is not None and status != 0
                    self._exit = _Exit(status, sys._getframe(1)) if has_failed else None
            real_exit(status)

        exit.__module__, exit.__qualname__, exit.__doc__ = "sys", "exit", real_exit.__doc__
        sys.exit = exit

    def _is_connected(self) -> bool:
        # A program may close every descriptor, and open something else under our number.
        return os.getpid() == self._pid and os.fstat(self._socket.fileno()).st_ino == self._inode

    def _send(self, kind: str, body: str = "{}") -> None:
        payload = f'{{"version": 1, "type": "{kind}", "body": {body}}}'.encode()
        with self._lock:
            if self._is_connected():
                frame = b"DDPR" + len(payload).to_bytes(4, "big") + payload
                self._socket.sendall(frame, _socket.MSG_NOSIGNAL)

    def _report_if_failed(self) -> bool:
        error = getattr(sys, "last_value", None)
        if error is None or os.getpid() != self._pid:
            return False
        with self._lock:
            from . import describe

            if not self._has_failed and describe.is_fatal(error, self._main_thread):
                self._has_failed = True
                # Where it gave up shows what it was waiting for, and whether the others were.
                was_waiting = _has_ended_a_wait(error)
                self._send("failing", describe.failing(error, was_waiting))
                if was_waiting:
                    self._position_of_failure = self._position(with_stack=False)
                    self._send("position", self._position_of_failure)
            return self._has_failed

    def _on_exception(
        self, kind: "type[BaseException]", error: BaseException, trace: "TracebackType | None"
    ) -> None:
        self._previous_excepthook(kind, error, trace)
        with _Harmless():
            self._report_if_failed()

    def _on_exit(self) -> None:
        # A thread that is inside PyTorch when Python shuts down would abort the process.
        with self._lock:
            self._is_ending = True
        with _Harmless():
            if os.getpid() == self._pid and not self._report_if_failed():
                if self._exit is not None and self._exit.handled:
                    self._send("answer", f'{{"in_flight": {self._exit.error}, "caught": true}}')
                self._send("leaving")
        self._let_go_of_socket()

    def _let_go_of_socket(self) -> None:
        # The descriptor stays open to the end, with no ResourceWarning and no risk of closing one
        # that is no longer ours.
        self._socket.detach()

    def _answer_questions(self, starting: _thread.LockType) -> None:
        starting.release()
        unread = b""
        with _Harmless():
            while self._is_connected():
                try:
                    received = self._socket.recv(4096)
                    if not received:
                        return
                    unread += received
                except _socket.timeout:
                    pass
                while len(unread) >= (end := _HEADER_BYTES + int.from_bytes(unread[4:8], "big")):
                    message, unread = unread[:end], unread[end:]
                    self._take(message)
                self._report_if_failed()
                self._report_if_held_up()

    def _take(self, message: bytes) -> None:
        """The agent's messages have no contents, so their types need no parser."""
        if b'"poll"' in message:
            self._tell_pulse()
        elif b'"look"' in message:
            with self._lock:
                position = self._position_of_failure or self._position(with_stack=True)
                self._tell_pulse()
                self._send("position", position)
        elif not self._report_if_failed():
            self._answer()

    def _tell_pulse(self) -> None:
        pulse: dict[str, object] = {}
        with self._lock, _Harmless():
            if _uses_torch() and not self._is_ending:
                from .progress import Pulse

                self._pulse = self._pulse or Pulse(self._main_thread)
                pulse = self._pulse.take()
        fields = (f'"{name}": {str(value).lower()}' for name, value in pulse.items())
        self._send("pulse", f"{{{', '.join(fields)}}}")

    def _position(self, with_stack: bool) -> str:
        with self._lock, _Harmless():
            if not self._is_ending:
                import json

                from . import progress

                return json.dumps(progress.position(self._main_thread, with_stack))
        return "{}"

    def _report_if_held_up(self) -> None:
        with self._lock:
            if not self._has_failed and self._exit and self._exit.is_held_up(self._main_thread):
                self._has_failed = True
                self._send("failing", f'{{"error": {self._exit.error}}}')

    def _answer(self) -> None:
        with self._lock:
            from . import describe

            error = describe.exception_in_flight(self._main_thread)
            if isinstance(error, SystemExit) and error.code and error.__context__:
                description = describe.exit_call(error.code, error.__context__)
                self._send("answer", f'{{"in_flight": {description}}}')
                return
            if isinstance(error, SystemExit):
                self._send("leaving")
                error = None
            self._send("answer", "{}" if error is None else describe.answer(error))

    def _before_fork(self) -> None:
        # Holding the lock means that our thread is idle and holds none that the child could need.
        self._lock.acquire()
        with _Harmless():
            if sys.hexversion >= 0x030C0000 and os.getpid() == self._pid:
                _hide_fork_warning(_thread._count() <= 1)

    def _after_fork(self) -> None:
        self._lock.release()

    def _after_fork_in_child(self) -> None:
        self._lock = _thread.RLock()
        with _Harmless():
            if self._socket.fileno() >= 0 and os.fstat(self._socket.fileno()).st_ino == self._inode:
                self._socket.close()
            self._let_go_of_socket()
            if self._crash_fd >= 0:
                # A child's crash is not the worker's.
                nowhere = os.open(os.devnull, os.O_WRONLY)
                os.dup2(nowhere, self._crash_fd, inheritable=False)
                os.close(nowhere)
                self._crash_fd = -1


class _Harmless:
    """Swallows the hook's own errors. contextlib would take longer to import than this file."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: "type[BaseException] | None", *_: object) -> bool:
        return kind is not None and issubclass(kind, Exception)


def _uses_torch() -> bool:
    return "torch.distributed.distributed_c10d" in sys.modules


def _has_ended_a_wait(error: BaseException) -> bool:
    """With Gloo, the first rank to time out cuts off the others that wait."""
    with _Harmless():
        text = str(error).lower()
        return _uses_torch() and ("timed out" in text or "gloo/transport" in text)
    return False


def _dump_stack_on_signal(path: str) -> int:
    """For when the GIL is held, and no thread can answer. Returns the signal, or 0."""
    with _Harmless():
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
        faulthandler.register(_STACK_SIGNAL, os.open(path, flags, 0o600), all_threads=False)
        return int(_STACK_SIGNAL)
    return 0


def _hide_fork_warning(hide: bool) -> None:
    """Python 3.12 warns of fork() beside any thread. Ours alone is no reason for that."""
    import warnings

    for entry in list(warnings.filters):
        if getattr(entry[1], "pattern", None) == _FORK_WARNING:
            warnings.filters.remove(entry)  # type: ignore[attr-defined]
    if hide:
        warnings.filterwarnings("ignore", _FORK_WARNING, DeprecationWarning)


def install() -> None:
    rank = int(os.environ["RANK"])
    crash_file = os.environ.get("DDPRUN_CRASH_FILE", "")
    hook = _Hook(os.environ["DDPRUN_AGENT_SOCKET"])
    hook.introduce(rank, _dump_stack_on_signal(crash_file + ".stack") if crash_file else 0)
    hook.start_answering()
    hook.record_crashes(crash_file)
    if "SLURM_STEP_ID" in os.environ:
        from . import slurm

        slurm.install()
